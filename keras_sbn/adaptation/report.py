"""What `adapt` and `update` found, and what weakens it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import softmax

from keras_sbn.adaptation.estimator import FEW_CLASSES, Estimate
from keras_sbn.adaptation.knowledge import Knowledge
from keras_sbn.contexts.names import Name

# The limits for warnings: rows, standard deviations, and a share of the lowest usual confidence.
FEW_ROWS, _HUGE_SHIFT, _UNSURE = 16, 10, 0.9


@dataclasses.dataclass(frozen=True)
class Report:
    """What `adapt` or `update` found for one context. Fields about classes are None without them.

    Attributes:
        context: The context's name.
        rows: The rows that the result rests on.
        class_mix: The share of each class among them.
        shift: How far the statistics are from the pooled ones, in pooled standard deviations: the
            root mean square over the channels of the layer that moved most.
        warnings: What weakens the result, and when to record the context again, as sentences.
        confidence: From 0 to 1, the mean top probability that the shared classifier gives the rows.
            The lower it is, the likelier the model is to be wrong in this context.
        usual_confidence: The lowest and the highest of the training contexts. The network has
            learnt those, so a new context is usually a little below.
        label_accuracy: The share of the labelled rows that are predicted right when each is left
            out in turn. Neighbouring rows are alike, so later ones will often score less.
    """

    context: Name
    rows: int
    class_mix: tuple[float, ...] | None
    shift: float
    warnings: tuple[str, ...]
    confidence: float | None = None
    usual_confidence: tuple[float, ...] | None = None
    label_accuracy: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON."""
        fields = dataclasses.asdict(self)
        return {key: list(x) if isinstance(x, tuple) else x for key, x in fields.items()}

    def __str__(self) -> str:
        text = f"Context {self.context!r}: {self.rows} rows, shift {self.shift:.2f}"
        if self.confidence is not None:
            text += f", confidence {self.confidence:.2f}"
        if self.label_accuracy is not None:
            text += f", label accuracy {self.label_accuracy:.0%}"
        if self.class_mix is not None:
            common = sorted(enumerate(self.class_mix), key=lambda pair: -pair[1])[:10]
            text += ", classes " + ", ".join(f"{c}: {share:.0%}" for c, share in sorted(common))
        return "\n".join([text, *(f"Warning: {warning}" for warning in self.warnings)])


def report_of(knowledge: Knowledge, name: Name, found: Estimate, labels: np.ndarray) -> Report:
    """`labels` are those of all the rows that the estimate was given."""
    passes, pooled = knowledge.passes, knowledge.passes.stored(knowledge.table.pooled)
    before, after = (np.sqrt(s[1] + passes.epsilon) for s in (pooled, found.statistics))
    moved = (found.statistics[0] - pooled[0]) ** 2 + (after - before) ** 2
    moved = np.divide(moved, before**2, out=np.zeros_like(moved), where=before > 0)
    shift = float(np.sqrt(passes.layer_means(moved).max(initial=0)))
    report = Report(name, len(found.kept), None, shift, ())
    if found.mix is not None and found.logits is not None and knowledge.reference is not None:
        known, accuracy = labels[found.kept], found.label_accuracy
        if accuracy is None and known.max() >= 0:  # The shared classifier has not seen them.
            accuracy = float(np.mean((found.logits.argmax(axis=1) == known)[known >= 0]))
        report = dataclasses.replace(
            report,
            class_mix=tuple(found.mix.tolist()),
            confidence=float(softmax(found.logits, axis=1).max(axis=1).mean()),
            usual_confidence=tuple(knowledge.reference.confidences.tolist()) or None,
            label_accuracy=accuracy,
        )
    return dataclasses.replace(report, warnings=tuple(_warnings(knowledge, report, found, labels)))


def _warnings(
    knowledge: Knowledge, report: Report, found: Estimate, labels: np.ndarray
) -> Iterator[str]:
    if left_out := len(labels) - report.rows:
        yield f"{left_out} rows lie far outside the rest, and were left out."
    if report.rows < FEW_ROWS:
        yield f"With only {report.rows} rows, the context adapts less than it might."
    if found.skew > FEW_CLASSES:
        yield "The rows seem to hold few of the classes. Record all of them to adapt further."
    if report.shift > _HUGE_SHIFT:
        yield (
            f"The rows lie {report.shift:.0f} standard deviations from the training data. Check "
            "their units and the sensor, and record them again if either was wrong."
        )
    accuracy, confidence, usual = report.label_accuracy, report.confidence, report.usual_confidence
    if accuracy is not None and accuracy <= 0.5 and (labels >= 0).sum() >= FEW_ROWS:
        yield (
            f"Only {accuracy:.0%} of the labelled rows are predicted right. Check the labels and "
            "how the sensor is worn, and record the context again."
        )
    if accuracy is None and confidence and usual and confidence < _UNSURE * usual[0]:
        yield (
            "The model is much less sure of these rows than of any training context's. Check how "
            "the sensor is worn, and record the context again, with labels if you can."
        )
    if knowledge.table.head is not None and found.head is None and labels.max() >= 0:
        yield (
            "The labels gave only the class mix, since the reference does not show how the classes "
            "spread. Call `set_reference` on training data with several rows per class and call."
        )
