import tracemalloc

import numpy as np
import pytest
from scipy import ndimage

from keras_sbn.datasets.pixels import resize

pytestmark = pytest.mark.one_backend


@pytest.mark.parametrize("depth", [1, 3, 5])
def test_enlarging_is_bilinear(depth):
    images = np.random.default_rng(0).integers(0, 256, (2, 4, 5, depth), dtype=np.uint8)
    expected = ndimage.zoom(images / 1.0, (1, 3, 2, 1), order=1, mode="nearest", grid_mode=True)
    # Pillow rounds after each of its two passes.
    np.testing.assert_allclose(resize(images, (12, 10), depth), expected, atol=1.01)


def test_shrinking_averages_and_grey_is_the_luma():
    stripes = np.tile(np.uint8([[255, 0, 0], [0, 255, 0]]), (1, 8, 20, 1))
    luma = 255 * (0.299 + 0.587) / 2
    np.testing.assert_allclose(resize(stripes, (2, 5), 1), np.full((1, 2, 5, 1), luma), atol=1.5)


def test_memory_follows_the_result():
    tracemalloc.start()
    wide = resize(np.zeros((4, 8, 5000, 1), np.uint8), (8, 5000), 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * wide.nbytes


def test_other_channel_counts_are_not_converted():
    with pytest.raises(ValueError, match=r"grey and RGB.*\(4, 4, 5\)"):
        resize(np.zeros((2, 4, 4, 5), np.uint8), (4, 4), 3)
