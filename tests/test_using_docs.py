import re
import shlex
from pathlib import Path

import pytest
from smoke_runs import smoke_run
from toys import class_folders, picture, run_module

ROOT = Path(__file__).parents[1]
RUNS = {
    "photos": ["resnet50_imagenet", "--model", "resnet18"],
    "scenes": ["unet_brats"],
    "boxes": ["detection_coco"],
    "reviews": ["bert_glue"],
    "bert": ["bert_c4"],
    "gpt": ["gpt2_openwebtext"],
}


@pytest.mark.filterwarnings("ignore")
def test_each_command_and_snippet_of_the_guide_runs():
    Path("runs").mkdir()
    for name, how in RUNS.items():
        Path("runs", name).symlink_to(smoke_run(*how))
    Path("vivace-checkout").symlink_to(ROOT)
    Path("reviews.csv").write_text("id,review\n7,The owl sleeps.\n")
    class_folders("new-photos", each=1)
    picture("photo.jpg")
    for language, block in re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs/using.md").read_text(), re.DOTALL):
        if language == "python":
            exec(block, {"__name__": "snippet"})
        for command in block.splitlines() if language == "sh" else ():
            assert run_module(*shlex.split(command)) == 0, command
    written = ["answers.csv", "my-masks/cat/cat0.png", "small.pt2", "my-classifier/README.md", "gpt/tokenizer.json"]
    assert all(Path(name).is_file() for name in written)
    assert Path("labelled.csv").read_text().splitlines()[1].split(",")[3] == '"7"'
