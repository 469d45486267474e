"""Changes of image size and channel count in NumPy, so that arrays need no optional package."""

import numpy as np

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R BT.601, as in Pillow
_PIXELS_AT_ONCE = 2**22


def resize(images: np.ndarray, size: tuple[int, int], channels: int) -> np.ndarray:
    """Brings uint8 images to `size` (bilinear, antialiased) and to grey or RGB."""
    count, height, width, depth = images.shape
    if (height, width, depth) == (*size, channels):
        return images
    if depth != channels and {depth, channels} != {1, 3}:
        raise ValueError(
            f"Only grey and RGB images can be brought to {channels} channels. "
            f"Received: images of shape {images.shape[1:]}"
        )
    vertical, horizontal = _triangle_filter(height, size[0]), _triangle_filter(width, size[1])
    resized = np.empty((count, *size, channels), np.uint8)
    step = max(1, _PIXELS_AT_ONCE // (max(height, size[0]) * max(width, size[1])))
    for start in range(0, count, step):
        block = images[start : start + step].astype(np.float32)
        if depth > channels:
            block = block @ _LUMA
        planes = vertical @ block.transpose(0, 3, 1, 2) @ horizontal.T
        # One grey plane broadcasts to three.
        resized[start : start + step] = np.rint(planes).transpose(0, 2, 3, 1)
    return resized


def _triangle_filter(old: int, new: int) -> np.ndarray:
    """The `(new, old)` weights along one axis. They widen when shrinking, against aliasing."""
    scale = old / new
    distance = (np.arange(new)[:, None] + 0.5) * scale - (np.arange(old) + 0.5)
    weights = np.maximum(0, 1 - np.abs(distance) / max(scale, 1))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
