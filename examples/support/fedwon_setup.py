"""The presets, learning rates and data of `fedwon.py`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_sbn import datasets
from support import experiment

DIGITS = ("mnist", "svhn", "usps", "synth_digits", "mnist_m")
# The ten classes that FedBN's benchmark keeps.
DOMAINNET_CLASSES = (
    "bird", "feather", "headphones", "ice_cream", "teapot",
    "tiger", "whale", "windmill", "wine_glass", "zebra",
)  # fmt: skip


@dataclass(frozen=True)
class Preset:
    image_size: int
    filters: tuple[int, ...]  # three make the digits CNN, five AlexNet
    units: tuple[int, ...]
    rounds: int
    score_every: int
    train_rows: int | None  # a domain, like the next
    test_rows: int | None = None


_DIGITS = {
    "paper": Preset(28, (64, 64, 128), (2048, 512), 100, 10, 743),
    # Whole batches: 743 rows end each round on a batch of 7, which upsets the methods with BN.
    "cpu": Preset(16, (16, 32, 32), (256, 128), 32, 8, 736, 1500),
    "smoke": Preset(8, (4, 4, 4), (8,), 2, 1, 32, 16),
}
_PHOTOS = {
    "paper": Preset(192, (64, 192, 384, 256, 256), (4096, 4096), 100, 10, None),
    "cpu": Preset(64, (8, 24, 32, 24, 24), (64, 64), 24, 12, 64, 250),
    "smoke": Preset(16, (4, 4, 4, 4, 4), (8,), 2, 1, 8, 8),
}
PRESETS = {
    "digits": _DIGITS,
    "office": _PHOTOS,
    "domainnet": _PHOTOS,
    "cifar10": {
        "paper": replace(_DIGITS["paper"], image_size=32, train_rows=None),
        "cpu": Preset(16, (8, 16, 16), (128, 64), 16, 8, 6000, 2000),
        "smoke": replace(_DIGITS["smoke"], train_rows=128),
    },
}

# FedWon's threshold. The published one slows a short run down.
CLIPPING = {"paper": 0.1, "cpu": 0.64, "smoke": 0.64}

# The best rates under `--preset cpu --validate`, by data set and batch size, unless 0.01.
RATES: dict[tuple[str, int], dict[str, float]] = {
    ("digits", 32): {
        "standalone": 0.1, "fedavg": 0.3, "fedprox": 0.1, "fedavg-gn": 0.1, "fedavg-ln": 0.1,
        "silobn": 0.3, "fixbn": 0.01, "fedbn": 0.3, "fedwon": 0.1,
    },
    ("digits", 4): {"fedavg": 0.03, "fedwon": 0.1},
    ("office", 32): {
        "fedavg": 0.3, "fedavg-gn": 0.1, "fedavg-ln": 0.03, "fedbn": 0.3, "fedwon": 0.1,
    },
    ("office", 2): {"fedavg-gn": 0.003, "fedavg-ln": 0.003, "fedwon": 0.003},
    ("office", 1): {"fedavg-gn": 0.003, "fedwon": 0.003},
    ("cifar10", 32): {"fedavg": 0.3, "fedwon": 0.1},
}  # fmt: skip


def default_rate(dataset: str, batch_size: int, method: str) -> float:
    return RATES.get((dataset, batch_size), {}).get(method, 0.01)


def load(name: str, folder: Path | None, layout: str | None, preset: Preset) -> datasets.Dataset:
    """The data set, with its domains as contexts."""
    options: dict[str, Any] = {"image_size": preset.image_size, "channels": 3, "layout": layout}
    if name == "domainnet":
        options["layout"] = layout or "context/class"
        return experiment.load(name, folder, classes=DOMAINNET_CLASSES, **options)
    if name != "digits":
        name = "office_caltech10" if name == "office" else name
        return experiment.load(name, folder, **options)
    present = ["mnist", "svhn"]  # all that tensorflow-datasets has
    if folder is not None:
        present = [n for n in DIGITS if experiment.holds(folder, n)]
    if not present:
        return experiment.load(name, folder, **options)
    if missing := [n for n in DIGITS if n not in present]:
        print(f"Digit domains that were not found, and are left out: {', '.join(missing)}")
    spare = 2 * (preset.test_rows or 1000)  # for --validate
    return datasets.load_domains(
        present,
        folder,
        max_train=preset.train_rows and preset.train_rows + spare,
        max_test=preset.test_rows,
        **options,
    )


def cut(data: datasets.Dataset, preset: Preset, validate: bool) -> datasets.Dataset:
    """Keeps the preset's rows of each domain. `validate` puts other training rows in the place
    of the test rows: those beyond the preset's, or else the last fifth."""
    train, test = [], []
    for domain in range(len(data.context_names)):
        rows = np.flatnonzero(data.context_train == domain)
        count = min(preset.train_rows or len(rows), len(rows) * 4 // 5 if validate else len(rows))
        train.append(rows[:count])
        scored = rows[count:] if validate else np.flatnonzero(data.context_test == domain)
        test.append(scored[: preset.test_rows])
    source = "train" if validate else "test"
    fields = {}
    for field in ("x", "y", "context"):
        fields[f"{field}_train"] = getattr(data, f"{field}_train")[np.concatenate(train)]
        fields[f"{field}_test"] = getattr(data, f"{field}_{source}")[np.concatenate(test)]
    return replace(data, **fields)
