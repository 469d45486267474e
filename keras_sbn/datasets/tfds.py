"""The papers' data sets from tensorflow-datasets."""

import numpy as np

from keras_sbn.datasets.dataset import SPLITS, Listing
from keras_sbn.extras import import_extra

_TFDS_NAMES = {
    "cifar10": "cifar10",
    "cifar100": "cifar100",
    "mnist": "mnist",
    "svhn": "svhn_cropped",
}
_SUPERCLASS = "coarse_label"


def require_in_tfds(name: str) -> None:
    """Raises unless `list_tfds` knows `name`."""
    if name not in _TFDS_NAMES:
        raise ValueError(
            f"Without `data`, the name must be one of {list(_TFDS_NAMES)}, which come from "
            f"tensorflow-datasets. Received: {name!r}. For any other set pass `data`, a folder "
            f"that holds {name}.npz or the image folder {name}/."
        )


def list_tfds(name: str) -> Listing:
    """Reads both splits, which tensorflow-datasets downloads the first time."""
    tfds = import_extra("tensorflow_datasets", "datasets")
    # It does not declare these, and would miss them only after its download.
    for module in ("importlib_resources", "tensorflow"):
        import_extra(module, "datasets")

    streams, info = tfds.load(_TFDS_NAMES[name], split=[*SPLITS], batch_size=1024, with_info=True)
    splits = {}
    for split, stream in zip(SPLITS, streams, strict=True):
        batches = list(tfds.as_numpy(stream))
        splits[split] = {key: np.concatenate([b[key] for b in batches]) for key in batches[0]}
    return Listing(
        name,
        info.features["label"].names,
        info.features[_SUPERCLASS].names if _SUPERCLASS in info.features else [name],
        y={split: rows["label"] for split, rows in splits.items()},
        context={split: rows.get(_SUPERCLASS, 0 * rows["label"]) for split, rows in splits.items()},
        read=lambda rows: {split: splits[split]["image"][rows[split]] for split in SPLITS},
    )
