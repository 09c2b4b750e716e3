"""Wide 3x3 convolutions with fewer multiplications (Lavin and Gray 2016), for CPUs on which torch has no such kernel.

Tiles of the picture and the filters are evaluated as polynomials at a few points, multiplied there, and interpolated
back. Each of the three is a matrix product. A row of tiles is done at a time, so that it stays in the cache.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, 0.5, -2.0)  # and infinity. More would cost too many of fp32's digits.


class Axis(NamedTuple):
    """The transforms along one side of a picture."""

    inputs: Tensor  # (points, tiles, pixels)
    outputs: Tensor  # the same shape, and applied transposed
    filters: Tensor  # (points, 3)
    tile: int

    def rows(self) -> Iterator[tuple[slice, Tensor, slice, Tensor]]:
        """For each tile, the pixels that it reads and those that it writes, each with its transform."""
        for index in range(self.inputs.shape[1]):
            start, end = index * self.tile, (index + 1) * self.tile
            read, written = slice(max(0, start - 1), end + 1), slice(start, end)
            yield read, self.inputs[:, index, read], written, self.outputs[:, index, written]


def powers(points: int, degree: int) -> Tensor:
    finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64)
    return torch.cat([torch.vander(finite, degree, increasing=True), torch.eye(degree)[-1:]])


@functools.cache
def axis(pixels: int) -> Axis:
    tile = min(range(1, len(POINTS)), key=lambda tile: (tile + 2) * -(-pixels // tile))
    points, tiles = tile + 2, -(-pixels // tile)
    inputs, outputs = torch.zeros(2, points, tiles, tiles * tile + 2)
    for index in range(tiles):
        start = index * tile
        inputs[:, index, start : start + points] = powers(points, points).inverse().T
        outputs[:, index, start + 1 : start + 1 + tile] = powers(points, tile)
    # The padding is zero, so its columns can go.
    inputs, outputs = (each[..., 1 : pixels + 1].clone() for each in (inputs, outputs))
    return Axis(inputs, outputs, powers(points, 3).float(), tile)


def spread(rows: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """From (rows, width, N, C) to (pairs of points, tiles * N, C)."""
    partly = (down @ rows.flatten(1)).view(len(down), rows.shape[1], -1)
    whole = torch.bmm(across.flatten(0, 1).expand(len(down), -1, -1), partly)
    return whole.view(len(down) * len(across), -1, rows.shape[3])


def gather(products: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """The transpose of `spread`."""
    across = across.flatten(0, 1)
    partly = torch.bmm(across.T.expand(len(down), -1, -1), products.view(len(down), len(across), -1))
    return (down.T @ partly.flatten(1)).view(down.shape[1], across.shape[1], -1, products.shape[2])


def by_pixel(x: Tensor) -> Tensor:
    return x.permute(2, 3, 0, 1)


def pictures(like: Tensor, channels: int) -> Tensor:
    return torch.empty(len(like), channels, *like.shape[2:], memory_format=torch.channels_last)


class Convolution(torch.autograd.Function):
    """Takes pictures (N, C, H, W) and transformed filters (pairs of points, outputs, C)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor) -> Tensor:
        # The transformed input is over twice as large, so it is made again and not kept.
        ctx.save_for_backward(x, filters)
        y, across = pictures(x, filters.shape[1]), axis(x.shape[3])
        for read, inward, written, outward in axis(x.shape[2]).rows():
            tiles = spread(by_pixel(x)[read], inward, across.inputs)
            by_pixel(y)[written] = gather(tiles @ filters.mT, outward, across.outputs)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, filters), (dy,), (wants_x, wants_filters) = ctx.saved_tensors, gradients, ctx.needs_input_grad
        dx = pictures(x, x.shape[1]).zero_() if wants_x else None
        dfilters, across = torch.zeros_like(filters) if wants_filters else None, axis(x.shape[3])
        for read, inward, written, outward in axis(x.shape[2]).rows():
            tiles = spread(by_pixel(dy)[written], outward, across.outputs)
            if dx is not None:
                by_pixel(dx)[read].add_(gather(tiles @ filters, inward, across.inputs))
            if dfilters is not None:
                dfilters.baddbmm_(tiles.mT, spread(by_pixel(x)[read], inward, across.inputs))
        return dx, dfilters


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """What `F.conv2d(x, weight, bias, padding=1)` gives for 3x3 filters in fp32, to about one part in 100,000."""
    transform = torch.kron(axis(x.shape[2]).filters, axis(x.shape[3]).filters)
    y = Convolution.apply(x, (transform @ by_pixel(weight).reshape(9, -1)).view(-1, *weight.shape[:2]))
    return y if bias is None else y.add_(bias[:, None, None])


@functools.cache
def pays(shape: torch.Size, outputs: int) -> bool:
    """By counting multiplications, so that a run repeats. The constants price memory traffic as timed on AVX2."""
    samples, inputs, height, width = shape
    (points_down, tiles_down), (points_across, tiles_across) = (axis(side).inputs.shape[:2] for side in shape[2:])
    for_a_tile = inputs * outputs + (inputs + outputs) * (72 + width / 4)
    for_a_row = samples * tiles_across * for_a_tile + 8 * inputs * outputs
    work = points_down * points_across * (tiles_down * for_a_row + 16 * inputs * outputs) + 1e7
    # torch takes about as long for a picture of one pixel as for one of nine.
    return 1.1 * work < 9 * samples * max(9, height * width) * inputs * outputs


def fastest(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_plain = x.ndim == 4 and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_plain and pays(x.shape, len(weight)):
        return convolve(x, weight, bias)
    return type(layer)._conv_forward(layer, x, weight, bias)


def candidates(model: nn.Module, device: torch.device, precision: str, compiled: bool) -> list[nn.Conv2d]:
    # With AVX-512, torch's convolutions can have twice the rate of its matrix products, which leaves no gain.
    if (device.type, torch.backends.cpu.get_cpu_capability(), precision) != ("cpu", "AVX2", "fp32") or compiled:
        return []
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
        and type(layer)._conv_forward is nn.Conv2d._conv_forward
        and (layer.kernel_size, layer.groups, layer.padding_mode) == ((3, 3), 1, "zeros")
        and layer.stride == layer.padding == layer.dilation == (1, 1)
        and layer.in_channels * layer.out_channels >= 32 * 64
    ]


@contextmanager
def used_by(layers: Sequence[nn.Conv2d]) -> Iterator[None]:
    """Within this, the layers use `convolve` on the inputs for which it pays."""
    for layer in layers:
        vars(layer)["_conv_forward"] = functools.partial(fastest, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["_conv_forward"]
