"""The options that the loaders share, checked before anything is read or downloaded."""

from collections.abc import Sequence
from numbers import Real

from keras_sbn.arguments import check_count, check_integer, is_integer
from keras_sbn.datasets.dataset import check_names
from keras_sbn.datasets.folder_layout import Layout, parse_layout


class Options:
    """See `load` for the meanings."""

    size: tuple[int, int] | None
    channels: int | None
    classes: tuple[str, ...] | None
    limits: dict[str, int | None]
    test_fraction: float
    layout: Layout | None
    data_format: str | None
    bit_depth: int | None

    def __init__(
        self,
        image_size: int | tuple[int, int] | None = None,
        channels: int | None = None,
        classes: Sequence[str] | None = None,
        max_train: int | None = None,
        max_test: int | None = None,
        test_fraction: float = 0.2,
        layout: str | None = None,
        data_format: str | None = None,
        bit_depth: int | None = None,
    ) -> None:
        if channels is not None and not (is_integer(channels) and channels in (1, 3)):
            raise ValueError(f"`channels` must be 1 (grey) or 3 (RGB). Received: {channels!r}")
        if not isinstance(test_fraction, Real) or not 0 <= test_fraction < 1:
            raise ValueError(
                f"`test_fraction` must be at least 0 and below 1. Received: {test_fraction!r}"
            )
        if data_format not in (None, "channels_last", "channels_first"):
            raise ValueError(
                '`data_format` must be "channels_last", "channels_first" or None. '
                f"Received: {data_format!r}"
            )
        self.channels, self.test_fraction, self.data_format = channels, test_fraction, data_format
        self.size = None if image_size is None else _check_size(image_size)
        self.classes = None if classes is None else check_names("classes", classes)
        self.layout = None if layout is None else parse_layout(layout)
        self.bit_depth = None if bit_depth is None else check_integer("bit_depth", bit_depth, 1, 16)
        self.limits = {
            split: None if limit is None else check_count(f"max_{split}", limit)
            for split, limit in (("train", max_train), ("test", max_test))
        }


def _check_size(size: int | tuple[int, int]) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"`image_size` must be a side, or (height, width). Received: {size!r}")
    return check_count("image_size", sides[0]), check_count("image_size", sides[1])
