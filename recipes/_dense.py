"""What the segmentation and detection recipes share: how pretrained weights and the network follow each other."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from vivace.errors import check
from vivace.recipe import Builtin, Change, Info, Recipe
from vivace.run_folder import run_record

if TYPE_CHECKING:
    from torch import Tensor

    from vivace.serving.server import Server
    from vivace.source import Data
    from vivace.task import Task

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")


def torchvision_weights(resnet: str, version: int) -> str:
    """The hub's copy of torchvision's ImageNet weights. Only the deeper ResNets have a second version."""
    return f"timm/{resnet}.{'tv2' if version == 2 and resnet in RESNETS[2:] else 'tv'}_in1k"


@dataclass(frozen=True, kw_only=True)
class DenseRecipe(Recipe):
    drawn_on: Literal["upright", "stored"] | None = None
    """Whether labels were drawn on photos as their EXIF tag turns them. Needed only where sizes cannot tell."""

    # The settings that shape the network, which a run that starts from another one takes over.
    network_settings: ClassVar[Sequence[str]] = ()

    def has_own_weights(self) -> bool:
        """Whether the user named the pretrained weights, as opposed to the variant."""
        origin = self.origin
        pinned = origin and not origin.recorded and "pretrained" not in origin.given and origin.pinned["pretrained"]
        return self.pretrained not in (None, pinned)

    def earlier_run(self) -> dict[str, Any] | None:
        return run_record(self.pretrained) if self.pretrained else None

    def has_new_classes(self, info: Info) -> bool:
        """A head that has as many classes may still have other ones."""
        record = self.earlier_run()
        return record is not None and record["data"]["info"].get("classes") != info["classes"]

    def pretrained_backbone(self) -> str | None:
        """The classifier that the pretrained weights say they are."""
        from models import weights

        if record := self.earlier_run():
            return next((name for name in RESNETS if record["settings"].get("model") == name), None)
        return weights.config(self.pretrained or "").get("architecture")

    def adapt(self, source: str | Builtin | None) -> Iterator[Change]:
        earlier = (self.earlier_run() or {}).get("settings", {})
        if earlier.keys() >= set(self.network_settings):
            for name in self.network_settings:
                yield Change(name, earlier[name], "as in the pretrained run")


@dataclass(frozen=True, kw_only=True)
class SegmentationRecipe(DenseRecipe):
    resolution: tuple[int, int] = (512, 512)
    """The height and width that pictures are stretched to, and of a training crop."""
    ignore_label: int | None = None
    """The mask value that means unlabelled. By default 0 for ADE20K, and otherwise 255."""
    num_classes: int | None = None
    """The classes are the mask values below this. By default, the data says."""
    labels: tuple[int, ...] = ()
    """The mask value of each class, where they do not count up from 0."""
    ce_weight: float = 1.0
    """The weight of cross-entropy in the loss."""
    dice_weight: float = 0.0
    """The weight of the Dice loss."""
    plain_epochs: int = 0
    """The first epochs have no augmentation: nothing has been seen often enough to overfit."""

    score: ClassVar[Literal["miou", "dice"]] = "miou"

    def __post_init__(self) -> None:
        super().__post_init__()
        check(min(self.resolution) >= 8, "--resolution takes a height and a width, each at least 8.")
        check(min(self.ce_weight, self.dice_weight) >= 0, "--ce-weight and --dice-weight must not be below zero.")
        check(self.ce_weight or self.dice_weight, "One of --ce-weight and --dice-weight must be above zero.")
        check(self.num_classes is None or not self.labels, "Give --num-classes or --labels, not both.")
        check(self.num_classes is None or 2 <= self.num_classes <= 4096, "--num-classes must be from 2 to 4096.")
        check(all(0 <= value < 2**16 for value in self.labels), "--labels must be from 0 to 65535.")

    def label_values(self) -> Sequence[int] | None:
        return range(self.num_classes) if self.num_classes else self.labels or None

    def load_masks(self, folder: str, trained: Info | None) -> Data:
        from data import masks

        labels = (self.label_values(), self.ignore_label, self.drawn_on)
        return masks.load_masks(folder, self.resolution, *labels, trained, self.plain_epochs)

    def pretrained_state(self, info: Info) -> Mapping[str, Tensor]:
        from models import weights

        state, new = weights.read(self.pretrained or ""), self.has_new_classes(info)
        return {key: value for key, value in state.items() if not (new and key.startswith("classifier."))}

    def make_server(self, info: Info) -> Server:
        from recipes._serve_masks import MaskServer
        from recipes._serve_volumes import VolumeServer

        return (VolumeServer if info["kind"] == "volumes" else MaskServer)(self, info)

    def make_task(self, info: Info) -> Task:
        from vivace.tasks.segmentation import Segmentation

        return Segmentation(info["classes"], self.score, self.ce_weight, self.dice_weight)
