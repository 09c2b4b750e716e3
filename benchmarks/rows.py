"""The rows of the race: who runs against whom, on what, and for how long."""

from typing import NamedTuple


class Row(NamedTuple):
    title: str
    recipe: str
    data: str
    flags: str  # for all sides
    rival: str  # its variant and flags. With --methods, Composer trains it.
    lengths: tuple[str, str]  # the rival's
    trials: tuple[str, ...]  # what the rival tries at its shorter length. The best is raced.
    ours: dict[str, str]  # the longest run of each of our variants
    seeds: int = 1
    ablation_seconds: int = 15

    @property
    def is_composer(self) -> bool:
        return "--methods" in self.rival


def rates(*values: float) -> tuple[str, ...]:
    return tuple(f"--lr {value}" for value in values)


ROWS = {
    "cifar": Row(
        "CIFAR-10, ResNet-20",
        "resnet20_cifar10",
        "cifar10",
        "",
        "baseline --schedule cosine --warmup 0.1dur --weight-decay 1e-4 "
        "--methods channels_last label_smoothing progressive_resizing",
        ("2ep", "8ep"),
        ("--batch-size 64 --lr 0.1", "--batch-size 64 --lr 0.2", "--batch-size 64 --lr 0.2 --shift 2"),
        {"fast": "4.2ep", "speedrun": "2.8ep"},
        seeds=3,
        ablation_seconds=70,
    ),
    "gpt2": Row(
        "GPT-2 nano, python-docs",
        "gpt2_openwebtext",
        "python-docs",
        "--size nano",
        "baseline --betas 0.9 0.98 --methods gradient_clipping",
        ("1e6tok", "4e6tok"),
        (
            "--batch-size 8 --lr 0.003",
            "--batch-size 8 --lr 0.003 --methods alibi",
            "--batch-size 8 --lr 0.006 --methods alibi",
            "--batch-size 16 --lr 0.004 --methods alibi",
        ),
        {"fast": "2e6tok", "speedrun": "0.8e6tok"},
        seeds=3,
    ),
    "resnet50": Row(
        "ResNet-50, imagenette at 64 px",
        "resnet50_imagenet",
        "imagenette",
        "--image-size 64",
        "mild --methods channels_last blurpool ema label_smoothing progressive_resizing",
        ("2ep", "8ep"),
        (*(f"--batch-size 32 --lr {lr}" for lr in (0.003, 0.008, 0.03)), "--batch-size 64 --lr 0.03"),
        {"fast": "1.2ep"},
        ablation_seconds=20,
    ),
    "bert": Row(
        "BERT nano, python-docs",
        "bert_c4",
        "python-docs",
        "--size nano",
        "baseline --mask-rate 0.3 --methods gradient_clipping alibi gated_linear_units",
        ("1e6tok", "4e6tok"),
        ("--batch-size 16 --lr 0.002", *(f"--batch-size 8 --lr {lr}" for lr in (0.001, 0.002, 0.004, 0.008))),
        {"fast": "0.8e6tok", "speedrun": "0.2e6tok"},
    ),
    "vit": Row(
        "ViT at width 128, imagenette at 64 px",
        "vit_s16_imagenet",
        "imagenette",
        "--image-size 64 --patch-size 16 --width 128",
        "baseline",
        ("2ep", "8ep"),
        rates(0.0001, 0.0003, 0.001),
        {"fast": "8ep"},
    ),
    "efficientnet": Row(
        "EfficientNet-B0 at half width, imagenette at 64 px",
        "efficientnet_b0_imagenet",
        "imagenette",
        "--image-size 64 --width 16",
        "baseline",
        ("1.5ep", "6ep"),
        rates(0.0002, 0.0006, 0.002, 0.006),
        {"fast": "4ep"},
    ),
    "unet": Row(
        "UNet at width 16, hippocampus",
        "unet_brats",
        "hippocampus",
        "--width 16 --depth 4",
        "baseline",
        ("0.75ep", "3ep"),
        (*rates(0.001, 0.004, 0.016, 0.05), "--lr 0.05 --schedule linear"),
        {"fast": "1.2ep"},
    ),
    "deeplab": Row(
        "DeepLab on a pretrained ResNet-18, CamVid",
        "deeplabv3_ade20k",
        "camvid",
        "--ignore-label 11 --pretrained timm/resnet18.a1_in1k --stride 16 --width 128 --resolution 96 128",
        "baseline",
        ("1.5ep", "6ep"),
        rates(0.02, 0.06, 0.2, 0.6),
        {"fast": "2ep"},
    ),
}
