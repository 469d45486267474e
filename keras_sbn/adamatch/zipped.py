"""`tf.data.Dataset.zip(*sources, target)` as AdaMatch's batches, on any backend."""

from collections.abc import Sequence
from typing import Any


def count_sources(data: Any) -> int:
    """How many sets of `(x, y)` are zipped before the target. 0 if `data` is no such set."""
    spec = getattr(data, "element_spec", None)
    sources = spec[:-1] if isinstance(spec, tuple) else ()
    return len(sources) if all(isinstance(s, tuple) and len(s) == 2 for s in sources) else 0


def unzip(data: Any, contexts: Sequence[int], num_classes: int) -> Any:
    """Joins the sources' batches, each with its id. Labels of the target are dropped unread."""
    import tensorflow as tf

    def join(*parts: Any) -> tuple[dict[str, Any], Any]:
        *sources, target = parts
        unlabelled = target[0] if isinstance(target, tuple) else target
        shapes: list[Any] = [
            getattr(x, "shape", None) for x in (*(x for x, _ in sources), unlabelled)
        ]
        if not all(s is not None and shapes[0][1:].is_compatible_with(s[1:]) for s in shapes):
            raise ValueError(
                "Zip batches `(x, y)` of each source with batches `x` of the target, with rows of "
                f"one shape. Received: {data.element_spec}"
            )
        rows = [tf.cast(x, "float32") for x, _ in sources]
        ids = [tf.fill(tf.shape(x)[:1], id_) for x, id_ in zip(rows, contexts, strict=True)]
        labels = tf.concat([tf.cast(y, sources[0][1].dtype) for _, y in sources], 0)
        # Compiled code would let a label beyond the outputs pass.
        values = tf.cast(labels, "float32")
        rule = f"The sources' labels must be from 0 to {num_classes - 1}, or one-hot."
        tf.debugging.Assert(tf.reduce_all((values >= 0) & (values < num_classes)), [rule])
        batch = {
            "labelled": tf.concat(rows, 0),
            "context": tf.concat(ids, 0),
            "unlabelled": unlabelled,
        }
        return batch, labels

    return data.map(join)
