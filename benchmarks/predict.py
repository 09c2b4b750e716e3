"""`vivace predict` on 1,000 photos beside loops over timm, with the same weights. Whole commands are timed.

python benchmarks/predict.py --run runs/photos --timm photos-timm --photos imagenet-photos

The run is an image classifier trained on this machine. Photos are repeated until there are enough, and neither side
reuses one.
"""

import argparse
import importlib.metadata
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

START = """
import json, sys
from pathlib import Path
import timm, torch
from PIL import Image

folder, photos, out = sys.argv[1:]
model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
paths, answers = sorted(Path(photos).iterdir()), []

def read(path):
    return transform(Image.open(path).convert("RGB"))
"""
END = """
names = model.pretrained_cfg["label_names"]
with open(out, "w") as file:
    for chances in torch.cat(answers):
        print(json.dumps({"label": names[chances.argmax()], "probability": chances.max().item()}), file=file)
"""
LOOPS = {
    "timm-one-by-one": """
with torch.inference_mode():
    for path in paths:
        answers.append(model(read(path)[None]).softmax(1))
""",
    "timm-batches-of-32": """
with torch.inference_mode():
    for batch in torch.utils.data.DataLoader(paths, 32, collate_fn=lambda part: torch.stack([read(p) for p in part])):
        answers.append(model(batch).softmax(1))
""",
    # Batches of 4 were as fast as these.
    "timm-channels-last": """
model.to(memory_format=torch.channels_last)
with torch.inference_mode():
    for batch in torch.utils.data.DataLoader(paths, 8, collate_fn=lambda part: torch.stack([read(p) for p in part])):
        answers.append(model(batch.contiguous(memory_format=torch.channels_last)).softmax(1))
""",
}


def timed(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.DEVNULL)
    return round(time.perf_counter() - start, 2)


def answers(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--timm", type=Path, required=True, help="the run, exported with --format timm")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path("runs/predict-benchmark"), help="for links and answers")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--contenders", nargs="+", choices=["vivace", *LOOPS], default=["vivace", *LOOPS])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/predict.json")
    args = parser.parse_args()

    photos, ours = args.work / f"photos-{args.count}", args.work / "vivace.jsonl"
    if not photos.exists():
        photos.mkdir(parents=True)
        for number, path in zip(range(args.count), itertools.cycle(sorted(args.photos.iterdir()))):
            (photos / f"{number:06}{path.suffix}").symlink_to(path.resolve())
    results = json.loads(args.out.read_text()) if args.out.exists() else {"seconds": {}, "same_label": {}}
    for name in args.contenders:
        out = args.work / f"{name}.jsonl"
        if name == "vivace":
            results["seconds"][name] = timed("-m", "vivace", "predict", args.run, photos, "--out", out)
        else:
            results["seconds"][name] = timed("-c", START + LOOPS[name] + END, args.timm, photos, out)
            pairs = zip(answers(ours), answers(out), strict=True)
            results["same_label"][name] = sum(a["label"] == b["label"] for a, b in pairs) / args.count
        results |= {
            "network": json.loads((args.timm / "config.json").read_text())["architecture"],
            "photos": args.count,
            "versions": {package: importlib.metadata.version(package) for package in ("torch", "timm")},
            "hardware": json.loads((args.run / "recipe.json").read_text())["hardware"] | {"cores": os.cpu_count()},
        }
        args.out.write_text(json.dumps(results, indent=1) + "\n")
        print(name, results["seconds"][name], "s", flush=True)


if __name__ == "__main__":
    main()
