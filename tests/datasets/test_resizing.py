import numpy as np
import pytest

from keras_sbn.datasets import resizing
from keras_sbn.datasets.resizing import resize


@pytest.mark.parametrize("size", [(28, 28), (5, 7), (16, 40), (1, 1)])
@pytest.mark.parametrize(("depth", "channels"), [(1, 1), (1, 3), (3, 1), (3, 3)])
def test_agrees_with_pillow(size, depth, channels, monkeypatch):
    pillow = pytest.importorskip("PIL.Image")
    monkeypatch.setattr(resizing, "_PIXELS_AT_ONCE", 1000)
    images = np.random.default_rng(0).integers(0, 256, (5, 16, 20, depth), dtype=np.uint8)
    expected = [
        pillow.fromarray(image.squeeze())
        .convert("L" if channels == 1 else "RGB")
        .resize(size[::-1], pillow.Resampling.BILINEAR)
        for image in images
    ]
    expected = np.stack(expected).reshape(5, *size, channels)
    # Pillow rounds after each of its passes.
    np.testing.assert_allclose(resize(images, size, channels).astype(int), expected, atol=1)


def test_white_stays_white():
    assert (resize(np.full((1, 7, 9, 3), 255, np.uint8), (11, 4), 1) == 255).all()


def test_other_channel_counts_are_resized_but_not_converted():
    images = np.zeros((2, 4, 4, 5), np.uint8)
    assert resize(images, (2, 2), 5).shape == (2, 2, 2, 5)
    with pytest.raises(ValueError, match=r"grey and RGB.*\(4, 4, 5\)"):
        resize(images, (4, 4), 3)
