"""The embedded default: real handwritten digits under simulated capture conditions."""

import numpy as np
from sklearn.datasets import load_digits

from keras_sbn.arguments import check_integer
from keras_sbn.datasets.dataset import Dataset
from keras_sbn.datasets.pixels import resize

_SIDE = 16
_TRAINING_DIGITS = 1200
# Grey levels, from 0 to 1: of the background, of the ink, of the deviation of the sensor's noise,
# and of the deviation of the change in lighting from the centre to an edge.
_CONDITIONS = {
    "clean": (0.0, 1.0, 0.02, 0.0),
    "dim": (0.08, 0.22, 0.04, 0.0),
    "glare": (0.65, 0.9, 0.04, 0.1),
    "paper": (0.85, 0.35, 0.08, 0.05),
}


def load_simulated_digits(*, seed: int = 0) -> Dataset:
    """scikit-learn's 1,797 handwritten digits, each under four simulated capture conditions.

    The handwriting is real and the conditions are made up: "clean", "dim" (faint and noisy),
    "glare" (washed out, unevenly lit) and "paper" (dark ink on a grainy light ground). The first
    1,200 digits give the 4,800 training rows and the other 597 the 2,388 test rows, so no digit
    is in both. Images are 16x16 and grey. Nothing is downloaded.

    Args:
        seed: Seeds the noise, the lighting and the order of the rows.

    Example:
        ```python
        from keras_sbn import datasets

        digits = datasets.load_simulated_digits()
        assert digits.context_names == ("clean", "dim", "glare", "paper")
        ```
    """
    check_integer("seed", seed, 0)
    rng = np.random.default_rng(seed)
    digits = load_digits()
    scans = np.rint(digits.images[..., None] * (255 / 16)).astype(np.uint8)
    ink = resize(scans, (_SIDE, _SIDE), 1) / 255

    fields: dict = {"class_names": tuple("0123456789"), "context_names": tuple(_CONDITIONS)}
    for split, rows in (
        ("train", slice(_TRAINING_DIGITS)),
        ("test", slice(_TRAINING_DIGITS, None)),
    ):
        labels = digits.target[rows]
        images = [_capture(ink[rows], rng, *levels) for levels in _CONDITIONS.values()]
        order = rng.permutation(len(labels) * len(images))
        fields[f"x_{split}"] = np.concatenate(images)[order]
        fields[f"y_{split}"] = labels[order % len(labels)]
        fields[f"context_{split}"] = order // len(labels)
    return Dataset(**fields)


def _capture(
    ink: np.ndarray,
    rng: np.random.Generator,
    background: float,
    foreground: float,
    noise: float,
    unevenness: float,
) -> np.ndarray:
    ramp = np.linspace(-1, 1, _SIDE)
    down, across = rng.normal(0, unevenness, (2, len(ink), 1, 1, 1))
    lighting = down * ramp[:, None, None] + across * ramp[:, None]
    images = background + (foreground - background) * ink + lighting
    images += rng.normal(0, noise, ink.shape)
    return np.rint(255 * images.clip(0, 1)).astype(np.uint8)
