"""From an image file to uint8 pixels, upright and in RGB."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from data import jpeg
from data.orientation import orientation_of
from vivace.errors import VivaceError

# Pillow cannot read HEIC. It is listed so that such photos are refused by name, not passed over.
SUFFIXES = tuple(".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .heic .heif".split())  # noqa: SIM905
# Not every format that Pillow knows: for EPS it would start Ghostscript on the file.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def unreadable(path: str, reason: object) -> VivaceError:
    return VivaceError(f"{path} cannot be read as an image ({reason}). Save it as JPEG or PNG, or remove it.")


@contextmanager
def opened(path: str, content: bytes | None = None) -> Iterator[Image.Image]:
    """The file with only its header read. Whatever goes wrong in decoding it becomes an error that names it."""
    try:
        with Image.open(path if content is None else io.BytesIO(content), formats=FORMATS) as image:
            yield image
    except VivaceError:
        raise
    except UnidentifiedImageError as error:
        raise unreadable(path, "its format is not known") from error
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise unreadable(path, error) from error


def upright_size(image: Image.Image) -> tuple[int, int]:
    """Width and height once the EXIF orientation is applied."""
    # Pillow gives a TIFF's size upright already.
    is_turned = image.format != "TIFF" and orientation_of(image) >= 5
    return image.size[::-1] if is_turned else image.size


def pixels(image: Image.Image, scale: float = 1.0) -> Tensor:
    """uint8 (3, H, W). With a scale below 1, a JPEG decodes faster at a smaller size, never below that scale."""
    if scale <= 0.5:
        image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    image.load()  # which turns a TIFF by itself
    # Not ImageOps.exif_transpose, which also rewrites the EXIF data and fails on a camera's odd tags.
    if (turn := TURNS.get(orientation_of(image))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey to white.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    elif image.has_transparency_data:
        # As viewers show it. Dropping alpha would leave a black drawing on a black ground.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB"))).permute(2, 0, 1)


def inspect(path: str) -> tuple[int, tuple[int, int]]:
    """The orientation tag and the upright size of a file that is found to decode."""
    with opened(path) as image:
        facts = orientation_of(image), upright_size(image)
        pixels(image, scale=1 / 8)
    return facts


class Encoded:
    """A picture in memory whose size is known before it is decoded. `name` is for messages."""

    def __init__(self, content: bytes, name: str) -> None:
        self.content, self.name, self.header = content, name, jpeg.header(content)
        if self.header and not self.header.tagged:
            self.width, self.height = self.header[:2]
            return
        with opened(name, content) as image:
            self.width, self.height = upright_size(image)
            if orientation_of(image) != 1:
                self.header = None

    def pixels(self, scale: float = 1.0, bottom: int | None = None, rough: bool = False) -> np.ndarray:
        """(H, W, 3), as `pixels` gives it. The rows from `bottom` on, counted at full size, may be missing."""
        if self.header:
            shrink = shrinkage(self.width, self.height, scale)
            with suppress(ValueError):  # such as a rare subsampling
                return jpeg.top_rows(self.content, self.header, shrink, (bottom or self.height) // shrink + 1, rough)
        with opened(self.name, self.content) as image:
            return pixels(image, scale).permute(1, 2, 0).numpy()


def ppm(pixels: np.ndarray) -> bytes:
    """(H, W, 3) as an image file that costs nothing to encode."""
    return b"P6 %d %d 255\n" % (pixels.shape[1], pixels.shape[0]) + pixels.tobytes()


def shrinkage(width: int, height: int, scale: float) -> int:
    """By how much a JPEG is shrunk while it is decoded for that scale."""
    most = min(width // math.ceil(width * scale), height // math.ceil(height * scale))
    return 8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1


def resized(pixels: np.ndarray, height: int, width: int, mode: str = "bilinear") -> Tensor:
    """From (H, W, C) to (1, C, height, width). Antialiased, as Pillow resizes, and faster."""
    # Every stride must say channels-last, that of the batch too, or torch unpacks the channels and packs them again.
    batch = torch.from_numpy(np.ascontiguousarray(pixels).reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    return F.interpolate(batch, (height, width), mode=mode, antialias=True)


def resize(picture: Tensor, height: int, width: int, mode: str = "bilinear") -> Tensor:
    """The same for a picture (C, H, W)."""
    if picture.shape[1:] == (height, width):
        return picture
    return resized(picture.permute(1, 2, 0).numpy(), height, width, mode)[0]
