"""Rebuilds a model, level by level, with some layers replaced and the others copied."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import keras
from keras import KerasTensor, tree
from keras.layers import Layer

from keras_sbn.graph import steps
from keras_sbn.graph.copying import Copier
from keras_sbn.graph.edited import Edited, Removed, in_place_of, list_edits
from keras_sbn.graph.finding import own_methods, refuse_to_lose, sublayers, training_methods
from keras_sbn.graph.inputs import input_shapes, input_specs
from keras_sbn.graph.opening import as_graph, opens
from keras_sbn.graph.preprocessing import add_preprocessing
from keras_sbn.graph.steps import Graph, Step, is_graph, match, needed, substitute
from keras_sbn.graph.verifying import check_copy


@dataclass
class Draft:
    """One level of a model after editing, ready to be built."""

    model: keras.Model
    graph: Graph
    # One more value a row, for new layers to read. It becomes an input if no step makes it.
    extra: KerasTensor
    # The `id`s of the inputs that the original reads. Those no longer read are dropped.
    read: set[int]
    kind: type[keras.Model] = keras.Model


class Rewriter:
    """Makes one new model. What was shared in the original is shared in the result.

    `replacements` maps a layer to a new layer, to None to remove it, or, where a graph calls it,
    to a function of its input. New layers come out built if the old ones were, and the caller
    gives them their weights. A subclass may pass them an extra input.

    A model's own training methods are kept, or the model is refused, unless the result is only
    `for_inference`.
    """

    extra_name = "extra"

    def __init__(
        self, replacements: Mapping[Layer, Callable[..., Any] | None], for_inference: bool = False
    ) -> None:
        self._replacements, self._for_inference = replacements, for_inference
        self._originals = {new: old for old, new in replacements.items()}
        self._stand_ins = {
            old: Removed(name=old.name, dtype=old.dtype_policy) if new is None else new
            for old, new in replacements.items()
            if new is None or isinstance(new, Layer)
        }
        for old, new in self._stand_ins.items():
            if new.trainable != old.trainable:  # Setting it overwrites that of each weight.
                new.trainable = old.trainable
        self._nested: dict[keras.Model, tuple[Draft, keras.Model]] = {}
        self._holders: dict[Layer, Layer] = {}
        self._unchecked: dict[Layer, tuple[Layer, Layer, dict[Layer, Layer]]] = {}
        self._identities: dict[Layer, Layer] = {}

    def rewrite(self, model: keras.Model) -> keras.Model:
        if is_graph(model):
            return self.finish(self.edit(model))
        self._copy = Copier(model, self._stand_ins)
        new = self._edit_holder(model)
        old = model.layer if isinstance(model, Edited) else model
        if input_shapes(old) is not None:
            self._check(new, (input_specs(old),), {})
        if isinstance(new, Edited):
            if model.built:
                new.build_like_its_layer()
            refuse_to_lose(old, _predict_step(old))  # The wrapper's `compile` checks the others.
        return new

    def edit(self, model: keras.Model) -> Draft:
        """The outermost level, which the caller may change before `finish`."""
        self._copy = Copier(model, self._stand_ins)
        return self._edit_graph(model, as_graph(model))

    def finish(self, draft: Draft) -> keras.Model:
        old = draft.model
        if own := _predict_step(old) + ([] if self._for_inference else training_methods(old)):
            # A class that is made as `Mine(inputs, outputs)` can hold the new graph too.
            if (
                not is_graph(old)
                or "__init__" in own_methods(old)
                or isinstance(old, keras.Sequential)
            ):
                refuse_to_lose(old, own)
            draft.kind = type(old)
        add_preprocessing(draft.graph, old, self._copy)
        return self._build(draft)

    def adapt_input(self, old: Layer, new: Any, x: Any, mask: Any, extra: Any) -> tuple[Any, Any]:
        """The input and the mask for `new`, from those for `old`. The mask may be None."""
        return x, mask

    def enclose(self, holder: Layer, edits: dict[str, str], old: Layer) -> Layer:
        """What takes the place of `old`, given `holder`, its copy with the replacements inside."""
        kind = type(old) if isinstance(old, Edited) else Edited
        return kind(holder, edits) if edits or kind is not Edited else holder

    def _edit_graph(self, model: keras.Model, graph: Graph) -> Draft:
        _, read = needed(graph.steps, graph.outputs)
        draft = Draft(model, graph, steps.free_input(graph, self.extra_name), read)
        graph.steps = [self._edit_step(step, draft) for step in graph.steps]
        return draft

    def _edit_step(self, step: Step, draft: Draft) -> Step:
        old = step.operation
        if old in self._replacements:
            return self._replace(step, draft)
        if opens(old):
            return self._call_nested(step, draft.extra)
        if not isinstance(old, Layer) or self._stand_ins.keys().isdisjoint(sublayers(old)):
            return Step(self._copy(old), step.args, step.kwargs, step.outputs)
        new, extra = self._edit_holder(old), draft.extra
        if isinstance(old, Edited):
            extra = old.split_extra(step.args[0], extra)[1]
            step = Step(old.layer, *old.unpack(step.args[0], step.kwargs), step.outputs)
        if not isinstance(new, Edited):
            return Step(new, step.args, step.kwargs, step.outputs)
        x, kwargs = new.pack(step)
        return Step(new, (new.join_extra(x, extra),), kwargs, step.outputs)

    def _replace(self, step: Step, draft: Draft) -> Step:
        old, new = step.operation, self._replacements[step.operation]
        x, options = step.split()
        x, mask = self.adapt_input(old, new, x, options.pop("mask", None), draft.extra)
        if new is None:
            new = _skip
            if any(step.outputs[0] is output for output in tree.flatten(draft.graph.outputs)):
                # Losses and metrics find an output by its layer's name.
                identity = keras.layers.Identity(name=old.name, dtype=old.dtype_policy)
                new = self._identities.setdefault(old, identity)
            return Step(new, (x,), {}, step.outputs)
        if not isinstance(new, Layer):
            return Step(new, (x,), {}, step.outputs)
        return Step(new, (x,), options | ({} if mask is None else {"mask": mask}), step.outputs)

    def _call_nested(self, step: Step, extra: KerasTensor) -> Step:
        if step.operation not in self._nested:
            draft = self._edit_graph(step.operation, steps.trace(step.operation))
            self._nested[step.operation] = draft, self._build(draft)
        draft, model = self._nested[step.operation]
        inputs = draft.graph.inputs

        def rearrange(given: Any, extra: KerasTensor | None) -> Any:
            values = dict(zip(map(id, tree.flatten(inputs)), match(inputs, given), strict=True))
            structure = inputs if isinstance(model, keras.Sequential) else model.input
            return substitute(structure, values | {id(draft.extra): extra})

        given, options = step.split()
        mask = options.pop("mask", None)
        if any(x is not None for x in tree.flatten(mask)):
            options["mask"] = rearrange(mask, None)
        return Step(model, (rearrange(given, extra),), options, step.outputs)

    def _edit_holder(self, old: Layer) -> Layer:
        """A copy of a layer whose own `call` calls layers that are replaced."""
        if old not in self._holders:
            holder, earlier = (old.layer, old.edits) if isinstance(old, Edited) else (old, {})
            replaced = {x: self._stand_ins[x] for x in sublayers(holder) if x in self._stand_ins}
            for inner, new in replaced.items():
                if inner.built and not new.built:
                    shape = self.adapt_input(inner, new, input_shapes(inner), None, None)[0]
                    with in_place_of(inner):
                        new.build(shape)
            copy = self._copy(holder)
            self._holders[old] = self.enclose(copy, list_edits(copy, replaced, earlier), old)
            if isinstance(self._holders[old], Edited):
                self._holders[old].keep_config_of(old)
            self._unchecked[self._holders[old]] = holder, copy, replaced
        return self._holders[old]

    def _check(self, new: Layer, args: Any, kwargs: Any) -> None:
        check_copy(*self._unchecked.pop(new), args, kwargs)

    def _call(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Only now are the shapes of its arguments known.
        if operation in self._unchecked:
            is_edited = isinstance(operation, Edited)
            self._check(
                operation, *operation.unpack(args[0], kwargs) if is_edited else (args, kwargs)
            )
        if operation in self._originals:
            with in_place_of(self._originals[operation]):
                return operation(*args, **kwargs)
        return operation(*args, **kwargs)

    def _build(self, draft: Draft) -> keras.Model:
        old, graph = draft.model, draft.graph
        kept, read = needed(graph.steps, graph.outputs)
        made = {id(x) for step in kept for x in step.outputs}
        inputs = steps.without_inputs(graph.inputs, (draft.read - read) | made)
        if id(draft.extra) in read - made:
            inputs = steps.with_input(inputs, draft.extra)
        outputs = steps.replay(kept, inputs, inputs, graph.outputs, self._call)
        layers = [step.operation for step in kept if step.operation is not _skip]
        is_chain = inputs is graph.inputs and id(draft.extra) not in read
        is_chain &= all(isinstance(layer, Layer) for layer in layers)
        # Setting `trainable` afterwards would overwrite that of everything inside.
        if isinstance(old, keras.Sequential) and is_chain:
            model = keras.Sequential([inputs, *layers], name=old.name, trainable=old.trainable)
        else:
            model = draft.kind(inputs, outputs, name=old.name, trainable=old.trainable)
        # `compile` reads the model's own policy to decide on loss scaling.
        model.dtype_policy = old.dtype_policy
        if opens(old):
            model.activity_regularizer = old.activity_regularizer
        return model


def _skip(x: KerasTensor) -> KerasTensor:
    return x


def _predict_step(model: keras.Model) -> list[str]:
    return [name for name in own_methods(model) if name == "predict_step"]
