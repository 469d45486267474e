"""The rewriter for surgery that adds or removes SBN layers, and so the context that they read."""

from typing import Any

from keras import tree
from keras.layers import Layer

from keras_sbn.contexts.custom_layers import CONTEXT_NAME, WithContext, scoped_layers
from keras_sbn.graph.edited import Edited
from keras_sbn.graph.rewriter import Rewriter
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization


class ContextRewriter(Rewriter):
    """Gives new SBN layers the draft's extra input, and takes the context from old ones."""

    extra_name = CONTEXT_NAME

    def adapt_input(self, old: Layer, new: Any, x: Any, mask: Any, extra: Any) -> tuple[Any, Any]:
        # `x` may also be shapes, of which those of a single tensor are integers.
        if isinstance(old, SupervisedBatchNormalization) and not isinstance(x[0], int | None):
            (x, extra), mask = x, tree.flatten(mask)[0]
        if isinstance(new, SupervisedBatchNormalization):
            return [x, extra], None if mask is None else [mask, None]
        return x, mask

    def enclose(self, holder: Layer, edits: dict[str, str], old: Layer) -> Layer:
        if scoped_layers(holder):
            return WithContext(holder, edits)
        return Edited(holder, edits) if edits else holder
