"""From BatchNormalization to SupervisedBatchNormalization."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, tree
from keras.layers import BatchNormalization, Layer, LayerNormalization

from keras_sbn.contexts.custom_layers import ScopedBatchNormalization, WithContext
from keras_sbn.contexts.rewriting import ContextRewriter
from keras_sbn.graph.copying import copy_model, custom_objects
from keras_sbn.graph.finding import (
    Kinds,
    check_not_overridden,
    describe,
    find_layers,
    may_grow,
    sublayers,
)
from keras_sbn.graph.inputs import input_specs, made_up
from keras_sbn.graph.opening import hidden_layers
from keras_sbn.graph.steps import Step, inputs_of, is_graph
from keras_sbn.graph.verifying import without_batch_axis
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from keras_sbn.runtime.host import assign, copy_weights
from keras_sbn.surgery.norm_config import shared_config
from keras_sbn.surgery.selection import Only, select

_REPLACEABLE = (BatchNormalization, LayerNormalization)
_KNOWN = ("keras", "keras_sbn")


def convert(
    model: keras.Model,
    num_contexts: int,
    assignment: Callable[[Any], KerasTensor] | KerasTensor | None = None,
    replace: Kinds = (BatchNormalization,),
    *,
    only: Only = None,
    **layer_args: Any,
) -> keras.Model:
    """Returns a copy of `model` with an SBN layer in the place of every BN layer.

    Every context starts as seen, with the BN's statistics, so the copy predicts as `model` does
    until it is trained or recalibrated. Layers inside custom layers and subclassed models are
    replaced too, and get their context with no change to any `call`.

    Args:
        model: A Functional, Sequential or subclassed model. It is left as it was.
        num_contexts: The number of contexts.
        assignment: What gives each row its context: a layer, model or function to call on the
            model's input, such as `KMeansAssignment(num_contexts)`, or a symbolic tensor
            computed from `model.input`. The copy holds the layers that you pass, unless they
            use weights of `model`. With None, the copy gains a last input, `context`.
        replace: The layer classes to replace. `LayerNormalization` may be among them; it has no
            statistics to hand on, so that copy must be trained. A subclass with its own `call`
            is replaced only if it is listed.
        only: Which layers of those classes to replace: their names or paths, the names of blocks
            that hold them, or a function that takes a layer and returns True. None is all.
        **layer_args: Arguments of `SupervisedBatchNormalization`, which override those taken
            from the BN. `prior_scaling` defaults to False, because True changes predictions.

    Returns:
        A new, uncompiled model that shares no weights with `model`.

    Raises:
        ValueError: If there is nothing to replace, or a layer cannot be reached or replaced.

    Example:
        ```python
        import keras
        import numpy as np

        import keras_sbn

        norms = [keras.layers.BatchNormalization(name=name) for name in ("early", "late")]
        model = keras.Sequential([keras.Input((4,)), *norms])
        converted = keras_sbn.convert(model, 3, only=["early"])
        converted.predict([np.ones((2, 4)), np.array([0, 2])], verbose=0)
        ```
    """
    kinds = _check_replace(replace)
    layers = find_layers(model, kinds)
    _check_complete(model, kinds)
    if not layers:
        names = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(
            f"Argument `model` must hold a layer to replace, but {describe(model)} has no {names}."
            " Argument `replace` chooses the classes."
        )
    if "name" in layer_args:
        raise ValueError(
            "Each new layer takes the name of the one it replaces, so `name` cannot be given. "
            f"Received: name={layer_args['name']!r}"
        )
    layers, hidden = select(model, layers, only), hidden_layers(model)
    _check_one_context(model, layers)
    if moved := without_batch_axis(model, layers):
        raise ValueError(
            f"SBN takes one context for each row, but the first axis of what {describe(moved[0])} "
            "is fed is not the batch axis: a transpose or a reshape has moved it. Leave that layer "
            "out with `only`, or put the batch axis first again."
        )
    replacements = {
        old: _replacement(old, kinds, old in hidden, num_contexts, layer_args) for old in layers
    }

    rewriter = ContextRewriter(replacements)
    if assignment is None and not is_graph(model):
        converted = rewriter.rewrite(model)
    else:
        draft = rewriter.edit(model)
        if assignment is not None:
            assign_contexts = _prepare_assignment(assignment, model, num_contexts)
            step = Step(assign_contexts, (draft.graph.inputs,), {}, [draft.extra])
            draft.graph.steps.insert(0, step)
        converted = rewriter.finish(draft)

    for old, new in replacements.items():
        if old.built:
            _seed(old, new)
        if "trainable" in layer_args:
            new.trainable = layer_args["trainable"]
    return converted


def _check_complete(model: keras.Model, kinds: Kinds) -> None:
    """A custom layer may make its norms in `build`, where they would be missed."""
    unbuilt = [
        describe(layer)
        for layer in [model, *sublayers(model)]
        if may_grow(layer) and type(layer).build.__module__.split(".")[0] not in _KNOWN
    ]
    if unbuilt and model.built:  # They may be unused, so see whether a call makes any norm.
        copy = copy_model(model)
        with contextlib.suppress(Exception):  # Made-up rows need not be valid.
            copy(made_up(input_specs(model), 2))
        if len(find_layers(copy, kinds)) == len(find_layers(model, kinds)):
            return
    if unbuilt:
        raise ValueError(
            f"These layers are not built, so any norm that their `build` makes cannot be reached: "
            f"{', '.join(unbuilt)}. Call the model on a batch first."
        )


def _check_one_context(model: keras.Model, layers: list[Layer]) -> None:
    for holder in [model, *sublayers(model)]:
        if isinstance(holder, WithContext) and not set(layers).isdisjoint(sublayers(holder)):
            raise ValueError(
                f"Layer {describe(holder.layer)} is already converted in part, and cannot take a "
                "second context. Convert the original once, with all its layers in `only`."
            )


def _check_replace(replace: Any) -> tuple[type[Layer], ...]:
    kinds = tuple(replace) if isinstance(replace, list | tuple | set) else (replace,)
    if not kinds or not all(inspect.isclass(k) and issubclass(k, _REPLACEABLE) for k in kinds):
        raise ValueError(
            "Argument `replace` must list `BatchNormalization`, `LayerNormalization` or "
            f"subclasses of them. Received: replace={replace!r}"
        )
    return kinds


def _replacement(
    old: Layer,
    kinds: tuple[type[Layer], ...],
    is_hidden: bool,
    num_contexts: int,
    layer_args: dict[str, Any],
) -> SupervisedBatchNormalization:
    base = BatchNormalization if isinstance(old, BatchNormalization) else LayerNormalization
    if type(old) not in kinds:
        check_not_overridden(old, base, "Name its class in `replace` to accept that.")
    for option in ("renorm", "rms_scaling"):
        if getattr(old, option, False):
            raise ValueError(f"Layer {describe(old)} has `{option}=True`, which SBN does not have.")
    axes = tree.flatten(old.axis)
    if len(axes) != 1:
        raise ValueError(
            f"SBN has one channel axis, but layer {describe(old)} has axis={old.axis}."
        )
    config = shared_config(old, base)
    config.update(axis=axes[0], prior_scaling=False)
    kind = ScopedBatchNormalization if is_hidden else SupervisedBatchNormalization
    with custom_objects(old):
        return kind(num_contexts, **config | layer_args)


def _seed(old: Layer, new: SupervisedBatchNormalization) -> None:
    copy_weights(old, new)
    if isinstance(old, BatchNormalization):
        assign(new.samples_seen, np.ones(new.num_contexts))


def _prepare_assignment(
    assignment: Any, model: keras.Model, num_contexts: int
) -> Callable[[Any], KerasTensor]:
    if isinstance(assignment, KerasTensor):
        try:
            assignment = keras.Model(inputs_of(model), assignment, name="assignment")
        except (AttributeError, ValueError) as error:
            raise ValueError(
                "A tensor given as `assignment` must be computed from the inputs of `model`. "
                f"Received: assignment={assignment}"
            ) from error
    if not callable(assignment) or inspect.isclass(assignment):
        raise TypeError(
            "Argument `assignment` must be a layer, a model, a function or a symbolic tensor. "
            f"Received: assignment={assignment!r}"
        )
    for part in [assignment, *getattr(assignment, "layers", [])[-1:]]:
        if getattr(part, "num_contexts", num_contexts) != num_contexts:
            raise ValueError(
                f"Argument `assignment` must have num_contexts={num_contexts}, as the model will. "
                f"Received: {describe(part)} with num_contexts={part.num_contexts}"
            )

    def assign_contexts(inputs: Any) -> KerasTensor:
        context = assignment(inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs)
        shapes = [(), (1,), (num_contexts,)]
        if not isinstance(context, KerasTensor) or context.shape[1:] not in shapes:
            raise ValueError(
                "Argument `assignment` must give ids of shape (N,) or (N, 1), or memberships of "
                f"shape (N, {num_contexts}). It gave: {context}"
            )
        # If it reads features of `model`, copy those too, or training would change them there.
        called = keras.Model(inputs, context, name="assignment")
        is_apart = set(map(id, called.weights)).isdisjoint(map(id, model.weights))
        return context if is_apart else copy_model(called)(inputs)

    return assign_contexts
