"""Image augmentation with separate draws for each sample, on channels-last float batches.

RandAugment picks a few operations and so must branch, or compute them all. Here every sample
goes through one warp and a few pointwise passes, and an operation that it did not draw gets the
parameters that change nothing.
"""

import math
from collections.abc import Iterator

from keras import ops

from keras_sbn.ops import Tensor, backend

NUM_DRAWS = 36  # the uniform numbers that `strong_view` needs for each sample

_GREY = (0.299, 0.587, 0.114)


def shift(images: Tensor, down: Tensor, right: Tensor) -> Tensor:
    """Moves each image by its own whole pixels, `(N,)`, and fills the gap by reflection."""
    count, height, width = _sizes(images)
    rows = _reflect(ops.arange(height, dtype="int32")[None, :, None] - down[:, None, None], height)
    columns = _reflect(ops.arange(width, dtype="int32") - right[:, None, None], width)
    return _pixels(images, ops.arange(count, dtype="int32")[:, None, None], rows, columns)


def strong_view(images: Tensor, uniform: Tensor, rates: dict[str, float]) -> Tensor:
    """Distorts images whose values lie in [0, 1], given `(N, NUM_DRAWS)` numbers from [0, 1).

    `rates` holds the chance of each operation, by the names used below.
    """
    draws = _Draws(uniform, rates)
    images = _warp(images, draws)
    images = _blur(images, draws)
    images = _recolor(images, draws)
    inverted = draws.chosen("invert")[..., None]
    images = inverted + (1 - 2 * inverted) * images
    return _cut_out(images, draws)


class _Draws:
    """Hands out each sample's random numbers, shaped `(N, 1, 1)`."""

    def __init__(self, uniform: Tensor, rates: dict[str, float]) -> None:
        self._columns: Iterator[Tensor] = (uniform[:, i, None, None] for i in range(NUM_DRAWS))
        self._rates = rates

    def between(self, low: float, high: float) -> Tensor:
        return low + (high - low) * next(self._columns)

    def chosen(self, operation: str) -> Tensor:
        """1 for the samples that get the operation, else 0."""
        column = next(self._columns)
        return backend.cast(column < self._rates[operation], ops.dtype(column))


def _sizes(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count, height, width, _ = ops.shape(images)
    return count, height, width


def _grid(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel's centre as a share of the side, from -0.5 to 0.5: `(H, 1)` and `(W,)`."""
    y, x = (
        (ops.arange(size, dtype="float32") + 0.5) / ops.cast(size, "float32") - 0.5
        for size in _sizes(images)[1:]
    )
    return y[:, None], x


def _reflect(index: Tensor, size: Tensor) -> Tensor:
    index = ops.abs(index)
    return ops.maximum(ops.minimum(index, 2 * (size - 1) - index), 0)


def _pixels(images: Tensor, samples: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    _, height, width = _sizes(images)
    table = ops.reshape(images, (-1, images.shape[-1]))
    index = (samples * height + rows) * width + columns
    return ops.reshape(backend.gather(table, ops.reshape(index, (-1,))), ops.shape(images))


def _warp(images: Tensor, draws: _Draws) -> Tensor:
    """Rotation, shear, zoom, shift and clutter, as one bilinear resampling."""
    count, height, width = _sizes(images)
    y, x = _grid(images)
    moved = draws.chosen("geometry")
    angle = moved * draws.between(-1, 1) * math.radians(15)
    shear = moved * draws.between(-0.25, 0.25)
    y = y * ops.exp(moved * draws.between(-0.3, 0.2))
    x = x * ops.exp(moved * draws.between(-0.2, 0.45)) + shear * y
    cos, sin = ops.cos(angle), ops.sin(angle)
    y, x = (
        cos * y + sin * x + moved * draws.between(-0.1, 0.1),
        cos * x - sin * y + moved * draws.between(-0.1, 0.1),
    )

    # Clutter: a central strip stays, and the strips of the batch's next images lie beside it.
    strip = draws.between(0.45, 0.8)
    side = draws.chosen("clutter") * ops.clip(ops.round(x / strip), -1, 1)
    x = x - side * strip
    own = ops.arange(count, dtype="int32")[:, None, None]
    samples = own + backend.cast(side, "int32")
    samples = backend.where((samples < 0) | (samples >= count), own, samples)

    y, x = ((at + 0.5) * ops.cast(size, "float32") - 0.5 for at, size in ((y, height), (x, width)))
    top, left = ops.floor(y), ops.floor(x)
    down, right = (y - top)[..., None], (x - left)[..., None]
    rows, columns = (
        [_reflect(backend.cast(first, "int32") + step, size) for step in (0, 1)]
        for first, size in ((top, height), (left, width))
    )
    corners = [[_pixels(images, samples, row, column) for column in columns] for row in rows]
    upper, lower = (_blend(first, second, right) for first, second in corners)
    return _blend(upper, lower, down)


def _blend(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
    return first + share * (second - first)


def _blur(images: Tensor, draws: _Draws) -> Tensor:
    """Towards the 3x3 mean, or a little away from it, which sharpens."""
    padded = ops.concatenate([images[:, :1], images, images[:, -1:]], axis=1)
    tall = padded[:, :-2] + images + padded[:, 2:]
    padded = ops.concatenate([tall[:, :, :1], tall, tall[:, :, -1:]], axis=2)
    mean = (padded[:, :, :-2] + tall + padded[:, :, 2:]) / 9
    return _blend(images, mean, (draws.chosen("blur") * draws.between(-0.4, 1.2))[..., None])


def _recolor(images: Tensor, draws: _Draws) -> Tensor:
    """Saturation, contrast, brightness, a tint and uneven lighting."""
    chosen = draws.chosen("color")[..., None]
    gain = draws.between(0.25, 1.25)[..., None]
    offset = draws.between(-0.2, 0.2)[..., None]
    if images.shape[-1] == len(_GREY):
        grey = ops.sum(images * ops.convert_to_tensor(_GREY), axis=-1, keepdims=True)
        images = _blend(images, grey, chosen * draws.between(-0.5, 1)[..., None])
        gain = gain * ops.stack([draws.between(0.6, 1.4) for _ in _GREY], axis=-1)
        offset = offset + ops.stack([draws.between(-0.1, 0.1) for _ in _GREY], axis=-1)
    y, x = _grid(images)
    contrast = ops.std(images, axis=(1, 2, 3), keepdims=True)
    light = (y * draws.between(-2, 2) + x * draws.between(-2, 2))[..., None] * contrast
    centred = images - ops.mean(images, axis=(1, 2), keepdims=True)
    return ops.clip(_blend(images, 0.5 + offset + gain * (centred + light), chosen), 0, 1)


def _cut_out(images: Tensor, draws: _Draws) -> Tensor:
    """Paints a rectangle in the image's mean colour."""
    half = draws.chosen("cutout") * draws.between(0.05, 0.2)
    y, x = (ops.abs(at - draws.between(-0.5, 0.5)) < half for at in _grid(images))
    return backend.where((y & x)[..., None], ops.mean(images, axis=(1, 2), keepdims=True), images)
