"""The quick way through an ordinary JPEG."""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

BASELINE, PROGRESSIVE, SCAN, METADATA = 0xC0, 0xC2, 0xDA, 0xE1
MOST_SEGMENTS = 64
MOST_PIXELS = 1 << 26  # beyond this, Pillow decides whether it is a decompression bomb
SMALLEST_SIDE = 16  # below this, the width does not tell the library which scale is meant


class Header(NamedTuple):
    width: int
    height: int
    height_at: int  # where the file states its height; zero if its rows do not come from top to bottom
    tagged: bool  # it has EXIF or XMP data, which may turn it


def header(content: bytes) -> Header | None:
    """None unless this is a whole 8-bit JPEG, in colour or grey."""
    if not (content.startswith(b"\xff\xd8") and content.endswith(b"\xff\xd9")):
        return None
    at, tagged, frame = 2, False, None
    for _ in range(MOST_SEGMENTS):
        if at + 10 > len(content) or content[at] != 0xFF:
            return None
        kind = content[at + 1]
        if kind == SCAN:
            return Header(*frame, tagged) if frame else None
        tagged |= kind == METADATA
        if kind in (BASELINE, PROGRESSIVE):
            bits, height, width, channels = struct.unpack_from(">BHHB", content, at + 4)
            if (
                bits != 8
                or channels not in (1, 3)
                or min(width, height) < SMALLEST_SIDE
                or width * height > MOST_PIXELS
            ):
                return None
            frame = width, height, (at + 5) * (kind == BASELINE)
        at += 2 + int.from_bytes(content[at + 2 : at + 4])
    return None


def top_rows(content: bytes, found: Header, shrink: int, rows: int, rough: bool) -> np.ndarray:
    """(H, W, 3) at 1/`shrink` scale, with at least the first `rows` rows of that right.

    They are Pillow's very pixels, unless `rough` allows libjpeg's faster transform and colour upsampling.

    Most of the time goes into entropy decoding, which can skip nothing but can stop: the library is told that the
    picture ends there. The margin is for the colour channels, which are smoothed with the row below.
    """
    height = (rows + 2) * shrink
    if found.height_at and height < found.height:
        view, at = memoryview(content), found.height_at
        content = b"".join((view[:at], height.to_bytes(2), view[at + 2 :]))
    width = -(-found.width // shrink) if shrink > 1 else 0
    # Not strict, since the rows left over count as stray bytes. Pillow passes over such warnings too.
    return simplejpeg.decode_jpeg(
        content, min_width=width, min_height=int(shrink > 1), fastdct=rough, fastupsample=rough, strict=False
    )
