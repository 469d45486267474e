"""The flags and the run loop that the experiment scripts share.

A script parses its flags, loads its data, and hands `run_all` the trials that it wants. Each
trial trains a model, and calls `score` and `trace` on the `Run` that it is given.
"""

import argparse
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_sbn import datasets
from support.results import Results, Run

# A control is a second way to score another method's model, so asking for it trains that method.
CONTROLS = {"bn+mask": "bn", "sbn-unknown": "sbn"}


class Trial(NamedTuple):
    """What to train under each seed. `setting` is K, a batch size or the like, or empty."""

    method: str
    setting: int | str
    train: Callable[[Run], None]


def run_all(
    args: argparse.Namespace,
    trials: Sequence[Trial],
    settings: Mapping[str, Any],
    unit: str = "epoch",
) -> None:
    """Trains each trial under each seed, unless `--out` holds it, and prints the table."""
    results = Results(args.out, settings, unit=unit)
    for seed in args.seeds:
        for method, setting, train in trials:
            run = Run(method, setting, seed)
            if results.should_train(run):
                keras.utils.clear_session()
                keras.utils.set_random_seed(seed)
                train(run)
                results.save(run)
    print(results.summary())


def load(name: str, folder: Path | None, *, layout: str | None, **options: Any) -> datasets.Dataset:
    """The named set. With `--layout`, a folder that lacks it is read as the user's own images."""
    if folder and layout and not holds(folder, name):
        return datasets.load_images(folder, layout=layout, **options)
    return datasets.load(name, folder, layout=layout, **options)


def holds(folder: Path, name: str) -> bool:
    return (folder / name).is_dir() or (folder / f"{name}.npz").is_file()


def settings_of(preset: Any, data: datasets.Dataset, *, contexts: bool = False) -> dict[str, Any]:
    """What runs must share to be in one table: the preset, the data and maybe its contexts."""
    fields = ("x", "y", "context") if contexts else ("x", "y")
    arrays = [getattr(data, f"{field}_{split}") for split in ("train", "test") for field in fields]
    return {**asdict(preset), "data": fingerprint(*arrays)}


def make_parser(
    description: str | None, methods: Sequence[str], default: Sequence[str] | None = None
) -> argparse.ArgumentParser:
    """The shared flags; a script may add its own. Without `default`, all `methods` are run."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = list(default or methods)
    parser.add_argument(
        "--data",
        type=_folder,
        metavar="PATH",
        help="a folder of .npz files, or of your own images with --layout "
        "(default: tensorflow-datasets)",
    )
    parser.add_argument(
        "--layout", help="what the levels of an image folder are, such as split/context/class"
    )
    parser.add_argument(
        "--preset",
        choices=("smoke", "cpu", "paper"),
        default="cpu",
        help="smoke takes seconds, cpu (the default) suits two cores, paper is as published",
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        choices=methods,
        default=default,
        metavar="METHOD",
        help=f"any of: {' '.join(methods)} (default: {' '.join(default)})",
    )
    parser.add_argument(
        "--seeds", nargs="+", type=_seed, default=[0], metavar="SEED", help="(default: 0)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("results") / Path(parser.prog).stem,
        metavar="DIR",
        help="where results go; runs that it already holds are skipped (default: %(default)s)",
    )
    return parser


def methods_to_train(methods: Iterable[str]) -> list[str]:
    """`methods` without repeats, each control replaced by the method that yields it."""
    return list(dict.fromkeys(CONTROLS.get(method, method) for method in methods))


def fingerprint(*arrays: np.ndarray) -> str:
    """Identifies data by its content."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.shape}{array.dtype}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:16]


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"must be a folder; received {text!r}")
    return Path(text)


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"must be an integer, 0 to 2**31 - 1; received {text!r}")
    return int(text)
