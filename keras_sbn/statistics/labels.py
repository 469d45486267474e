"""Checks labels, and reads classes from a model's targets, logits and probabilities."""

from typing import Any

import keras
import numpy as np
from keras import layers, tree

from keras_sbn.graph.inlining import Entry, inline
from keras_sbn.graph.steps import is_graph
from keras_sbn.runtime import internals
from keras_sbn.runtime.host import map_arrays, to_host

# Marks a row whose target is no class.
NO_CLASS = -1


def as_arrays(values: Any) -> Any:
    """Targets or weights as NumPy arrays. A list of numbers is one array, not many outputs."""
    is_flat = isinstance(values, list) and not any(getattr(v, "shape", ()) for v in values)
    return to_host(values) if is_flat else map_arrays(to_host, values)


def count_classes(outputs: Any) -> int:
    """The classes that such outputs could stand for. One output is a yes or no."""
    first, *others = tree.flatten(outputs)
    return 1 if others or len(first.shape) != 2 else max(first.shape[1], 2)


def read_classes(y: Any, outputs: Any) -> np.ndarray:
    """Each row's class, from integer, one-hot or smoothed targets; otherwise `NO_CLASS`."""
    y, classes = to_host(tree.flatten(y)[0]), count_classes(outputs)
    found = np.full(len(y), NO_CLASS)
    if classes == 1 or y.dtype.kind not in "buif":
        return found
    if y.shape[1:] in [(), (1,)]:
        return np.where(np.isin(y.ravel(), range(classes)), y.ravel(), found).astype(int)
    if y.shape[1:] == (classes,):
        are_shares = (y >= 0).all(axis=1) & (abs(y.sum(axis=1) - 1) < 1e-2)
        return np.where(are_shares, y.argmax(axis=1), found)
    return found


def check_labels(
    y: Any, classes: int, ignored: int | None = None, argument: str = "y"
) -> np.ndarray:
    """As `read_classes`, but raises on a target that is no class, unless it is `ignored`."""
    y = to_host(y)
    labels = read_classes(y, np.empty((0, classes)))
    bad = [row for row in np.flatnonzero(labels == NO_CLASS) if not np.all(y[row] == ignored)]
    if bad:
        raise ValueError(
            f"`{argument}` must hold labels from 0 to {classes - 1}, as integers or one-hot. "
            f"Received: {y[bad[0] : bad[0] + 1].tolist()[0]!r:.80} in row {bad[0]}"
        )
    return labels


def _check_dense_labels(y: np.ndarray, classes: int, ignored: int | None = None) -> None:
    """As `check_labels`, for a label at each step of a sequence or each pixel."""
    allowed = [*range(classes), *([] if ignored is None else [ignored])]
    if (bad := np.argwhere(~np.isin(y, allowed))).size:
        raise ValueError(
            f"`y` must hold labels from 0 to {classes - 1}, or the loss's `ignore_class`. "
            f"Received: {y.item(*bad[0])!r:.80} in row {bad[0, 0]}"
        )


def check_targets(y: Any, network: keras.Model, inputs: Any, loss: Any) -> None:
    """Raises on a label beyond the network's outputs, which compiled code lets pass."""
    if y is None:
        return
    outputs = network.output if is_graph(network) else network.compute_output_spec(inputs)
    flat, y = tree.flatten(outputs), as_arrays(y)
    keys = getattr(network, "output_names", ())
    if isinstance(outputs, dict):
        keys = [path[0] for path, _ in tree.flatten_with_path(outputs)]

    def part(given: Any, i: int) -> Any:
        """What belongs to output `i`, of the targets or the losses."""
        if len(flat) == 1 or not tree.is_nested(given):
            return tree.flatten(given)[0]
        if len(given) != len(flat):
            return None
        if isinstance(given, dict):
            return given.get(keys[i]) if len(keys) == len(flat) else None
        return None if isinstance(outputs, dict) else given[i]

    for i, output in enumerate(flat):
        labels, own_loss = part(y, i), part(loss, i)
        if not isinstance(labels, np.ndarray) or len(output.shape) < 2 or not output.shape[-1]:
            continue
        is_labelled = loss_kind(own_loss) == "labels"
        # Keras's losses keep their settings only in their configs.
        config = own_loss.get_config() if is_labelled and hasattr(own_loss, "get_config") else {}
        size, ignored = output.shape[-1], config.get("ignore_class")
        if len(output.shape) == 2:
            # Without a loss, one integer per row beside several outputs can only be a label.
            is_integer = labels.size == len(labels) and labels.dtype.kind != "f"
            if is_labelled or (loss is None and len(flat) == 1 and size > 1 and is_integer):
                check_labels(labels, size, ignored)
        elif is_labelled and config.get("axis", -1) == -1:
            _check_dense_labels(labels, size, ignored)


def loss_kind(loss: Any) -> str | None:
    """What one of Keras's losses is for: "labels", "yes or no", or "numbers". None if unclear."""
    if len(losses := tree.flatten(loss)) != 1 or losses[0] is None:
        return None
    loss = keras.losses.get(losses[0])
    name = getattr(loss, "__name__", type(loss).__name__).lower().replace("_", "")
    if name == "sparsecategoricalcrossentropy":
        return "labels"
    if name.startswith("binary"):
        return "yes or no"
    return "numbers" if name.startswith(("mean", "huber", "logcosh", "poisson")) else None


def look_like_logits(outputs: Any) -> bool:
    values = tree.flatten(outputs)[0]
    return bool(((values < 0) | (values > 1)).any())


def probabilities(outputs: Any, from_logits: bool) -> np.ndarray:
    """`(rows, classes)`, from logits, a softmax or one binary output. NaN stays in its row."""
    values = np.asarray(tree.flatten(outputs)[0], "float64")
    with np.errstate(all="ignore"):
        if values.shape[1] == 1:
            values = np.hstack([0 * values if from_logits else 1 - values, values])
        if from_logits:
            values = np.exp(values - values.max(axis=1, keepdims=True))
        values = values.clip(min=1e-30)
        return values / values.sum(axis=1, keepdims=True)


def log_scores(outputs: np.ndarray, logits: bool | None) -> np.ndarray:
    """Log-probabilities up to a constant per row. With `logits` None, the values decide."""
    if look_like_logits(outputs) if logits is None else logits:
        return outputs if outputs.shape[1] > 1 else np.hstack([np.zeros_like(outputs), outputs])
    return np.log(probabilities(outputs, from_logits=False))


def gives_logits(model: keras.Model, loss: Any) -> bool | None:
    """What the model's last layer and its `loss` say about its outputs, or None if they do not.

    The layer comes first: Keras accepts `from_logits=True` after a sigmoid or a softmax.
    """
    last = _last_operation(model) if is_graph(model) else None
    activation = getattr(last, "activation", None)
    squashing = keras.activations.sigmoid, keras.activations.softmax
    if activation in squashing or isinstance(last, layers.Softmax):
        return False
    if activation is not keras.activations.linear:
        return None
    # One linear output stands for a probability if the loss fits it to 0 and 1.
    loss = keras.losses.get(tree.flatten(loss)[0])
    takes_probabilities = loss_kind(loss) == "numbers" or loss is keras.losses.binary_crossentropy
    is_binary = model.outputs[0].shape[1:] in [(), (1,)]
    return not is_binary or getattr(loss, "from_logits", not takes_probabilities)


def _last_operation(model: keras.Model) -> keras.Operation | None:
    graph = inline(model)
    tensor = tree.flatten(graph.outputs)[0]
    for step in reversed(graph.steps):
        if any(output is tensor for output in step.outputs):
            if not _passes_on(step.operation):
                return step.operation
            tensor = step.inputs[0]
    return None


def _passes_on(operation: keras.Operation) -> bool:
    if isinstance(operation, layers.Activation):
        return operation.activation is keras.activations.linear
    plumbing = Entry, layers.Identity, layers.Flatten, layers.Reshape, layers.Dropout
    return isinstance(operation, plumbing) or internals.keeps_values(operation)
