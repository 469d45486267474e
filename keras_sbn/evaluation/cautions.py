"""Reasons to doubt a comparison."""

from collections.abc import Sequence

import keras
import numpy as np
from sklearn.metrics import mutual_info_score

from keras_sbn.evaluation.outcomes import ACCURACY, Outcomes, known_mean
from keras_sbn.evaluation.scorer import Scorer, Trial
from keras_sbn.evaluation.splitter import Plan, Split, unseen
from keras_sbn.evaluation.study_data import StudyData
from keras_sbn.evaluation.titles import printable

# Shares of the label's entropy. The four digit domains reach 1%, CIFAR-100's superclasses 63%.
_UNEVEN, _LEAK = 0.05, 0.3
_FEWEST_ROWS = 50
# Below this many contexts, two standard errors fall well short of a 95% interval.
_FEWEST_CONTEXTS = 8
# The share of a context's rows that would have to change class for its halves to have one mix.
_SORTED = 0.4


def about_data(data: StudyData, new_contexts: bool) -> list[str]:
    """What can be said before any training."""
    found = _about_classes(data, new_contexts) if data.is_classification else _about_values(data)
    sizes = data.counts().sum(axis=1)
    rare = [
        f"{name} ({size:.0f})"
        for name, size in zip(data.names, sizes, strict=True)
        if size < max(_FEWEST_ROWS, 0.1 * sizes.mean())
    ]
    if rare:
        remedy = "Only half of their rows are scored." if new_contexts else "Consider merging them."
        found.append(
            f"Very rare contexts, with their rows: {_listed(rare)}. Their statistics and scores "
            f"are noisy, and each counts as much in the mean as a large one. {remedy}"
        )
    return found


def _about_classes(data: StudyData, new_contexts: bool) -> list[str]:
    share = label_share(data.counts())
    if share < _UNEVEN:
        return []
    if share >= _LEAK and not new_contexts:
        return [
            f"The context gives away much of the label: {share:.0%} of its entropy. If it is "
            "derived from the label, it will not be there in use, and only the rows bn and "
            "sbn-unknown are honest."
        ]
    effect = (
        "Standardizing subtracts that signal, and adapting has to estimate each new mix."
        if new_contexts
        else "Plain SBN subtracts that signal, and per_context_affine can restore it."
    )
    return [
        f"The contexts differ in their label mix: they tell {share:.0%} of the label's entropy. "
        + effect
    ]


def _about_values(data: StudyData) -> list[str]:
    values = data.targets.reshape(len(data.y), -1)
    sizes = np.bincount(data.contexts)
    means = np.stack([np.bincount(data.contexts, column) / sizes for column in values.T], axis=1)
    total, within = values.var(axis=0).sum(), (values - means[data.contexts]).var(axis=0).sum()
    # Each context's mean uses up one degree of freedom.
    within *= (len(values) - 1) / max(1, len(values) - len(sizes))
    if within >= (1 - _LEAK) * total:
        return []
    return [
        f"{1 - within / total:.0%} of the target's variance lies between the contexts. Normalizing "
        "by context removes what the inputs say about a context's mean target."
    ]


def about_splits(data: StudyData, plan: Plan, with_labels: bool = False) -> list[str]:
    """What the user's `cv` holds out. Every seed has the same splits."""
    splits, found = plan.splits[0], []
    if not plan.new_contexts:
        ids = np.unique(np.concatenate([data.contexts[s.test][unseen(data, s)] for s in splits]))
        if len(ids):
            found.append(
                "`cv` holds out some contexts whole and others in part. These are scored without "
                f"training or adapting on them: {_listed([data.names[k] for k in ids])}. Use "
                "`GroupKFold` to ask about new contexts, or shuffle to ask about known ones."
            )
        return found
    first = data.counts(np.concatenate([split.adapt for split in splits]))
    second = data.counts(np.concatenate([split.test for split in splits]))
    held_out = second.any(axis=1)
    if held_out.sum() < _FEWEST_CONTEXTS:
        found.append(
            f"The noise is estimated from only {held_out.sum()} held-out contexts, so it is itself "
            "uncertain. The next context may differ from all of them."
        )
    first, second = first[held_out], second[held_out]
    if with_labels:  # These rows are even by design, but a class may have none.
        first = second * (first > 0) + (first > 0)
    rows = first.sum(axis=1, keepdims=True)
    gaps = np.abs(first / rows - second / second.sum(axis=1, keepdims=True)).sum(axis=1) / 2
    by_chance = np.sqrt((first + second > 0).sum(axis=1) / (np.pi * rows[:, 0]))
    if (apart := gaps - by_chance > _SORTED).mean() >= 0.25:
        found.append(
            f"In {apart.sum()} of the {len(apart)} held-out contexts, the first half of the rows "
            "has other classes than the second, so adapting sees a skewed sample. If the rows are "
            "sorted by class and will not arrive that way in use, shuffle them first."
        )
    return found


def about_model(model: keras.Model, reinitialize: bool) -> list[str]:
    """What the model's earlier training may have left behind."""
    if reinitialize or not model.optimizer.iterations.numpy():
        return []
    return [
        "The copies start from trained weights. If those have seen these rows, the held-out "
        "scores are too high."
    ]


def about_scores(outcomes: Outcomes, trials: Sequence[Trial]) -> list[str]:
    """What could not be scored."""
    found = []
    broken = {m for t in trials for m, values in t.predictions.items() if np.isnan(values).any()}
    if broken:
        effect = (
            "count as wrong" if outcomes.score_name == ACCURACY else "their contexts have no score"
        )
        found.append(
            f"Some predictions of {', '.join(sorted(broken))} were NaN, and {effect}. Check `x` "
            "for NaN, and the learning rate."
        )
    if outcomes.complaint:
        lacking = np.any([np.isnan(outcomes.by_context(m)) for m in outcomes.scores], axis=0)
        names = [name for name, lacks in zip(outcomes.names, lacking, strict=True) if lacks]
        found.append(
            f"Some scores are undefined{f', in {_listed(names)}' if names else ''}, and are left "
            f"out of the means. The scorer said: {outcomes.complaint}"
        )
    return found


def about_guessing(
    outcomes: Outcomes, choice: str, scorer: Scorer, splits: Sequence[Split]
) -> list[str]:
    """Whether the chosen method beats a constant. If not, a gain may only be a step towards it."""
    data, guesses = scorer.data, []
    for split in splits:
        if data.is_classification:
            guess = np.log(data.counts(split.train).sum(axis=0) + 1)
        else:
            guess = data.targets[split.train].mean(axis=0)
        guesses.append(np.broadcast_to(guess, (len(split.test), *guess.shape)))
    rows = np.concatenate([split.test for split in splits])
    constant = scorer.by_context(rows, np.concatenate(guesses))
    lead = float(known_mean(outcomes.by_context(choice) - constant))
    if not lead <= 0:  # NaN too: some scores are undefined for a constant.
        return []
    answer = "commonest class" if data.is_classification else "mean target"
    return [
        f"Always answering with the training rows' {answer} scores {outcomes.amount(lead)} higher "
        f"than {choice} on the held-out contexts. The model itself is of no use on new contexts, "
        "so the differences between the methods mean little."
    ]


def label_share(counts: np.ndarray) -> float:
    """The mutual information of context and class, over the class's entropy."""
    information = mutual_info_score(None, None, contingency=counts)
    classes = mutual_info_score(None, None, contingency=np.diag(counts.sum(axis=0)))
    # Unrelated contexts and classes show about this much by chance (Miller and Madow).
    freedom = (counts.any(axis=1).sum() - 1) * (counts.any(axis=0).sum() - 1)
    return max(0.0, information - freedom / (2 * counts.sum())) / classes if classes > 0 else 0.0


def _listed(names: list[str]) -> str:
    shown = ", ".join(map(printable, names[:8]))
    return shown + (f" and {len(names) - 8} more" if len(names) > 8 else "")
