"""What each part of a `fast` recipe adds: python -m benchmarks.ablate [ROW...]

Each version trains for the same wall time, with one seed, and is scored on a split of the training data.
"""

import sys

from benchmarks import running, sources
from benchmarks.rows import ROWS
from vivace import lookup

# Beside the recipe's algorithms: its optimizer, and methods that it leaves out.
SMOOTHING = "--add label_smoothing"
# At 64 pixels the recipes resize nothing.
LARGER = ("--image-size 128", "--image-size 128 --remove progressive_resizing")
# Muon gains less in the first steps than it costs on a CPU.
LONGER = ("--duration 80s", "--duration 80s --optimizer adamw --lr 0.002")
OTHERS = {
    "cifar": ("--optimizer adamw --lr 0.01", "--plain-epochs 0", "--add mixup", "--add whitening"),
    "gpt2": ("--optimizer adamw --lr 0.004", "--add seq_length_warmup --seq-length-warmup.no-truncate"),
    "resnet50": ("--optimizer adamw --lr 0.002", SMOOTHING, *LARGER, *LONGER),
    "bert": ("--optimizer adamw --lr 0.002", "--mask-rate 0.15"),
    "vit": ("--optimizer adamw --lr 0.001", SMOOTHING),
    "efficientnet": ("--optimizer adamw --lr 0.005", SMOOTHING, "--add whitening"),
    "unet": ("--optimizer adamw --lr 0.01", "--plain-epochs 0", "--add progressive_resizing"),
    "deeplab": ("--head-lr-factor 1", "--plain-epochs 0", "--dice-weight 0", "--add progressive_resizing"),
}


def ablate(name: str) -> None:
    row, scores, losses = ROWS[name], {}, {}
    removals = [f"--remove {algorithm.name}" for algorithm in lookup.find(row.recipe, "fast").algorithms]
    folder = sources.WORK / name / "ablation"
    for change in ("", *removals, *OTHERS[name]):
        length = ["--duration", f"{row.ablation_seconds}s"] * ("--duration" not in change)
        flags = [*sources.tuning_flags(row.data, 0.25), *length, "--seed", "0"]
        result = running.train(row, f"fast {change}", flags, folder / running.folder_name(f"fast {change}"))
        scores[change], losses[change] = running.quality(result), result and result["metrics"]["loss"]
        if result and not change:
            about = {"seconds": row.ablation_seconds, "metric": result["monitor"]["metric"]}
    running.save("ablation", name, about | {"scores": scores, "losses": losses, **running.about(folder / "fast")})


if __name__ == "__main__":
    for name in sys.argv[1:] or ROWS:
        ablate(name)
