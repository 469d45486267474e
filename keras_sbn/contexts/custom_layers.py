"""Carries the context to SBN layers inside a `call` that knows nothing of it."""

import threading
from collections.abc import Mapping
from typing import Any

import keras
from keras import tree
from keras.layers import Layer

from keras_sbn.graph.edited import Edited
from keras_sbn.graph.finding import sublayers, uncompiled_methods
from keras_sbn.graph.inputs import input_shapes
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.ops import Tensor
from keras_sbn.runtime import internals

CONTEXT_NAME = "context"


# Not a `contextvars.ContextVar`, which `torch.compile` cannot trace.
class _Scope(threading.local):
    is_open = False
    context: Tensor | None = None
    # On torch, `keras.remat` calls a layer again in the backward pass, after the scope has closed.
    will_replay = False
    replayed: Tensor | None = None


_scope = _Scope()


@keras.saving.register_keras_serializable(package="keras_sbn")
class ScopedBatchNormalization(SupervisedBatchNormalization):
    """An SBN layer that is called on `x` alone, under the context of the `WithContext` above it."""

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(inputs, keras.KerasTensor):  # A graph must not keep this call's context.
            return Layer.__call__(self, inputs, *args, **kwargs)
        return super().__call__(self._paired(inputs), *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Tensor:
        # `TimeDistributed` comes straight here.
        return super().call(self._paired(inputs), training, mask)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        is_pair = hasattr(input_shape[0], "__len__")
        return super().compute_output_shape(input_shape if is_pair else [input_shape, None])

    def _paired(self, inputs: Any) -> Any:
        if isinstance(inputs, list | tuple):
            return inputs
        phase = internals.remat_phase()
        if phase == "again" and not _scope.is_open:
            return [inputs, _scope.replayed]
        if phase == "first":
            _scope.will_replay = True
        if not (_scope.is_open or internals.is_inferring_shapes() or internals.is_traced_alone()):
            raise ValueError(
                f"Layer '{self.name}' gets its context from the model that `convert` returned, "
                "but was called outside that model. Call the model, or the layer on `[x, context]`."
                " On TensorFlow, `keras.remat` must not enclose it within a custom `call`."
            )
        return [inputs, _scope.context]


@keras.saving.register_keras_serializable(package="keras_sbn")
class WithContext(Edited):
    """Calls `layer` on all its inputs but the last, which goes to the SBN layers inside.

    It takes `[x, context]`, `[a, b, context]`, or a dict with the key "context".
    """

    def __init__(self, layer: Layer, edits: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(layer, edits, **kwargs)
        # A compiled method would keep the context of its first call, which is not an argument.
        for part in [layer, *sublayers(layer)]:
            vars(part).update(uncompiled_methods(part))

    def call(
        self, inputs: Any, training: bool | None = None, options: Any = None, **kwargs: Any
    ) -> Any:
        outer = _scope.is_open, _scope.context
        context = self.split_extra(inputs)[1]
        _scope.is_open, _scope.context = True, context
        try:
            outputs = super().call(inputs, training, options, **kwargs)
        finally:
            _scope.is_open, _scope.context = outer
        if _scope.will_replay:
            _scope.will_replay = _scope.is_open
            # The backward pass reaches a call's outputs first, and finishes it before the next.
            for y in tree.flatten(outputs):
                if getattr(y, "requires_grad", False):
                    y.register_hook(lambda _: setattr(_scope, "replayed", context))
        return outputs

    def join_extra(self, x: Any, extra: Any) -> Any:
        return [x, extra]

    def split_extra(self, inputs: Any, default: Any = None) -> tuple[Any, Any]:
        return split_ids(inputs, CONTEXT_NAME, self.name)

    def build_like_its_layer(self) -> None:
        shapes = input_shapes(self.layer)
        if isinstance(shapes, dict) and CONTEXT_NAME not in shapes:
            self.build({**shapes, CONTEXT_NAME: (None,)})
        elif isinstance(shapes, list | tuple) and len(shapes) > 1 and tree.is_nested(shapes[0]):
            self.build([*shapes, (None,)])
        else:
            self.build(shapes and [shapes, (None,)])


def split_ids(inputs: Any, key: str, model: str) -> tuple[Any, Any]:
    """The `x` and the ids of `[x, ids]`, `[a, b, ids]` or a dict with `key` for the ids."""
    if isinstance(inputs, dict) and key in inputs:
        return {k: x for k, x in inputs.items() if k != key}, inputs[key]
    if isinstance(inputs, list | tuple) and len(inputs) > 1:
        return inputs[0] if len(inputs) == 2 else inputs[:-1], inputs[-1]
    raise ValueError(
        f"Model '{model}' must be called on `[x, context]`, or on a dict with the key '{key}', "
        "where `context` holds ids; a ContextModel's come from `model.encode(names)`. Received: "
        f"shapes {tree.map_structure(lambda x: str(getattr(x, 'shape', x))[:40], inputs)}"
    )


def scoped_layers(holder: Layer) -> list[ScopedBatchNormalization]:
    """The SBN layers in `holder` that wait for a `WithContext` around it."""
    parts = sublayers(holder)
    served = {
        x for part in [holder, *parts] if isinstance(part, WithContext) for x in sublayers(part)
    }
    return [x for x in parts if isinstance(x, ScopedBatchNormalization) and x not in served]
