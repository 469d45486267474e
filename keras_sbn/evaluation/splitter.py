"""Which rows each model of a comparison trains on, adapts to and is scored on."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
from sklearn.model_selection import check_cv

from keras_sbn.evaluation.study_data import StudyData


class Split(NamedTuple):
    """Row numbers. `adapt` holds the rows given by contexts that are absent from `train`."""

    train: np.ndarray
    test: np.ndarray
    adapt: np.ndarray = np.zeros(0, int)


class Plan(NamedTuple):
    """The splits of each seed, and whether all of them hold out whole contexts."""

    splits: list[list[Split]]
    new_contexts: bool


def make_plan(
    data: StudyData, seeds: int, folds: int, cv: Any, labels_per_class: int | None = None
) -> Plan:
    """Without `cv` each seed has one split of its own. With it, each seed has all of its splits."""
    if cv is None:
        return Plan([[_stratified(data, seed, folds)] for seed in range(seeds)], False)
    splits = _read_splits(data, cv)
    new = all(unseen(data, split).all() for split in splits)
    if new:
        splits = [_halve(data, split, labels_per_class) for split in splits]
    # `validation_split` takes the last rows, which must not be one context or one class.
    shuffles = [np.random.default_rng(seed).permutation for seed in range(seeds)]
    return Plan([[s._replace(train=mix(s.train)) for s in splits] for mix in shuffles], new)


def unseen(data: StudyData, split: Split) -> np.ndarray:
    """For each test row, whether its context has no training row."""
    return ~np.isin(data.contexts[split.test], data.contexts[split.train])


def hold_out_again(data: StudyData, split: Split, labels_per_class: int | None) -> Split:
    """A split of the training rows alone, which holds out every third of their contexts.

    If there is only one, it is trained on as well.
    """
    ids = data.contexts[split.train]
    is_held_out = np.isin(ids, np.unique(ids)[::3])
    train = split.train if is_held_out.all() else split.train[~is_held_out]
    return _halve(data, Split(train, np.sort(split.train[is_held_out])), labels_per_class)


def _stratified(data: StudyData, seed: int, folds: int) -> Split:
    """Shuffled training rows, and held-out rows with the same contexts and classes.

    `folds` seeds in a row hold out different rows, so that no lucky split decides alone.
    """
    if folds > len(data.y):
        raise ValueError(f"`folds` must be at most the {len(data.y)} rows. Received: {folds}")
    deal, fold = divmod(seed, folds)
    shuffled = np.random.default_rng(deal).permutation(len(data.y))
    grouped = shuffled[np.lexsort((data.labels[shuffled], data.contexts[shuffled]))]
    held_out = grouped[fold::folds]
    return Split(shuffled[~np.isin(shuffled, held_out)], held_out)


def _read_splits(data: StudyData, cv: Any) -> list[Split]:
    if isinstance(cv, str | type) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise TypeError(
            "`cv` must be a scikit-learn splitter, or a list of (train, test) row numbers. "
            "`GroupKFold(3)` holds out whole contexts, and `KFold(3, shuffle=True)` holds out "
            f"rows of every context. Received: cv={cv!r}"
        )
    everything = np.arange(len(data.y))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        cv = list(check_cv(cv).split(keras.tree.flatten(data.x)[0], data.targets, data.groups))
    splits = []
    for number, (train, test) in enumerate(cv):
        if not len(train) or not len(test):
            raise ValueError(
                f"`cv` must give training rows and test rows, but its split {number} has "
                f"{len(train)} and {len(test)}."
            )
        split = Split(everything[train], np.unique(everything[test]))
        if len(shared := np.intersect1d(split.train, split.test)):
            raise ValueError(
                f"`cv` must keep test rows out of training, but its split {number} has row "
                f"{shared[0]} in both."
            )
        splits.append(split)
    if not splits:
        raise ValueError("`cv` gave no splits. If it is a generator, it may have been used up.")
    return splits


def _halve(data: StudyData, split: Split, labels_per_class: int | None) -> Split:
    """The first half of each held-out context's rows is to adapt to, and the rest to score.

    With `labels_per_class`, only the first so many rows of each class in that half are given.
    """
    ids = data.contexts[split.test]
    # A context with one row has nothing to adapt to, and is not scored.
    parts = [rows for k in np.unique(ids) if len(rows := split.test[ids == k]) > 1]
    if not parts:
        raise ValueError(
            "A held-out context needs at least two rows, one to adapt to and one to score, but "
            "`cv` has a split in which each has one. Does `contexts` name the rows themselves?"
        )
    first = np.concatenate([rows[: len(rows) // 2] for rows in parts])
    second = np.concatenate([rows[len(rows) // 2 :] for rows in parts])
    if labels_per_class is not None:
        cells = data.contexts[first] * data.num_classes + data.labels[first]
        kept = [np.flatnonzero(cells == cell)[:labels_per_class] for cell in np.unique(cells)]
        first = first[np.sort(np.concatenate(kept))]
    return Split(split.train, second, first)
