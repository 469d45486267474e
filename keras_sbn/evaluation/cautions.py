"""Reasons to doubt a comparison."""

import keras
import numpy as np

from keras_sbn.evaluation.task import Task

# Shares of the label's entropy. The four digit domains reach 1%, CIFAR-100's superclasses 63%.
_UNEVEN, _LEAK = 0.05, 0.3
_FEWEST_ROWS = 50


def about_data(task: Task) -> list[str]:
    """What can be said before any training."""
    counts, found = task.counts(), []
    share = label_share(counts)
    if share >= _LEAK:
        found.append(
            f"The context gives away much of the label: {share:.0%} of its entropy. If it is "
            "derived from the label, it will not be there in use, and only the rows bn and "
            "sbn-unknown are honest."
        )
    elif share >= _UNEVEN:
        found.append(
            f"The contexts differ in their label mix: they tell {share:.0%} of the label's "
            "entropy. Plain SBN subtracts that signal, and per_context_affine can restore it."
        )
    sizes = counts.sum(axis=1)
    rare = [
        f"{name} ({size:.0f})"
        for name, size in zip(task.names, sizes, strict=True)
        if size < max(_FEWEST_ROWS, 0.1 * sizes.mean())
    ]
    if rare:
        listed = ", ".join(rare[:8]) + (f" and {len(rare) - 8} more" if len(rare) > 8 else "")
        found.append(
            f"Very rare contexts, with their rows: {listed}. Their statistics and scores are "
            "noisy, and each counts as much in the mean as a large one. Consider merging them."
        )
    return found


def about_model(model: keras.Model, reinitialize: bool) -> list[str]:
    """What the model's earlier training may have left behind."""
    found = []
    if not reinitialize and model.optimizer.iterations.numpy():
        found.append(
            "The copies start from trained weights. If those have seen these rows, the held-out "
            "scores are too high."
        )
    # The callbacks that change the rate also log it.
    rates = getattr(getattr(model, "history", None), "history", {}).get("learning_rate")
    now = float(keras.ops.convert_to_numpy(model.optimizer.learning_rate)) if rates else 0
    if rates and model.optimizer.iterations.numpy() and not np.isclose(rates[0], now):
        found.append(
            f"A callback took the model's learning rate from {rates[0]:g} to {now:g}, and the "
            "copies start from the latter. Compile the model anew first."
        )
    return found


def about_training(task: Task, momentum: float, steps: int, batch_size: int) -> list[str]:
    """A context's statistics move only in the batches that hold it."""
    sizes = task.counts().sum(axis=1)
    updates = steps * (1 - (1 - sizes.min() / sizes.sum()) ** batch_size)
    if momentum**updates < 0.05:
        return []
    return [
        f"After {steps} steps at momentum={momentum:g}, the moving statistics of context "
        f"{task.names[sizes.argmin()]} still hold {momentum**updates:.0%} of their initial values, "
        "which blurs the comparison. Train for longer or lower the momentum."
    ]


def label_share(counts: np.ndarray) -> float:
    """The mutual information of context and class, over the class's entropy."""
    classes = _entropy(counts.sum(axis=0))
    information = classes + _entropy(counts.sum(axis=1)) - _entropy(counts)
    # Unrelated contexts and classes show about this much by chance (Miller and Madow).
    freedom = (counts.any(axis=1).sum() - 1) * (counts.any(axis=0).sum() - 1)
    return max(0.0, information - freedom / (2 * counts.sum())) / classes if classes > 0 else 0.0


def _entropy(counts: np.ndarray) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())
