"""Where an export's files go. They replace an earlier export's, and never anything else."""

import shutil
from pathlib import Path
from typing import Any, Literal, get_args

from vivace import files
from vivace.errors import check, unknown

Format = Literal["onnx", "torch", "timm", "transformers"]
FORMATS = get_args(Format)
SUFFIXES = {"onnx": ".onnx", "torch": ".pt2"}


def local(place: Path | str) -> Path:
    path = Path(place).expanduser()
    # As a Path, s3://bucket would be a folder named s3: on this disk.
    check(
        not str(path).partition("/")[0].endswith(":"),
        "Predictions and exports go to this disk. Give a path, not a URL.",
    )
    return path


class Destination:
    """A folder, named as the hub expects; or one graph, with its other files named after it."""

    def __init__(self, out: Path, format: str | None) -> None:
        suffix = "" if out.is_dir() else out.suffix.lower()
        self.format: Any = format or ("torch" if suffix == SUFFIXES["torch"] else "onnx")
        if self.format not in FORMATS:
            raise unknown("format", self.format, FORMATS)
        wanted = SUFFIXES.get(self.format)
        self.graph: str | None
        if wanted and suffix:
            check(
                suffix == wanted, f"For {self.format}, give --out a folder or a file that ends in {wanted}, not {out}."
            )
            self.folder, self.graph, self.prefix = out.parent, out.name, f"{out.name}."
            self.about, self.card = f"{out.name}.json", f"{out.name}.md"
            return
        self.folder, self.graph, self.prefix = out, wanted and f"model{wanted}", ""
        self.about, self.card = "preprocessing.json", "README.md"
        check(not out.is_file(), f"{out} is a file, and this export is a folder. Give another --out.")
        if out.is_dir() and any(entry.name[0] != "." for entry in out.iterdir()):
            check(
                (out / self.about).is_file() and files.read_json(out / self.about).get("export") == self.format,
                f"{out} holds other files than an earlier {self.format} export. Give --out a new or empty folder.",
            )

    def take(self, draft: Path) -> list[Path]:
        with files.writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        # The description goes first, since it marks the folder as an export's.
        names = sorted((path.name for path in draft.iterdir()), key=lambda name: (name != self.about, name))
        for name in names:
            with files.replacing(self.folder / name) as target:
                shutil.copyfile(draft / name, target)
        return [self.folder / name for name in sorted(names)]
