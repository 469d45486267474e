"""Keeps the replacements inside a custom layer or a subclassed model through saving."""

import contextlib
import functools
import json
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import keras
from keras import tree
from keras.layers import Layer
from keras.saving import deserialize_keras_object, serialize_keras_object

from keras_sbn.graph.finding import describe, refuse_to_lose, training_methods
from keras_sbn.graph.inputs import input_shapes
from keras_sbn.graph.steps import Step, tensors_in
from keras_sbn.ops import Tensor
from keras_sbn.runtime import internals

# A replacement that differs only in these predicts as what the holder makes by itself.
_IMMATERIAL = ("name", "trainable", "momentum", "synchronized")


@keras.saving.register_keras_serializable(package="keras_sbn")
class Removed(Layer):
    """Sits where a custom layer calls a layer that surgery took out."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Tensor:
        return inputs

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return super().get_config()  # The automatic one refuses a dtype policy as an argument.


@keras.saving.register_keras_serializable(package="keras_sbn")
class Edited(internals.NotTracedAlone, keras.Model):
    """Calls `layer`, some of whose sublayers have been replaced.

    On loading, the constructor of `layer` makes the old sublayers again. So this saves the new
    ones, as they are at that time, and puts them back in their places.

    Args:
        layer: A custom layer, a wrapper or a subclassed model.
        edits: For the path of each replaced sublayer, a summary of the one that was there.
    """

    def __init__(self, layer: Layer, edits: Mapping[str, str], **kwargs: Any) -> None:
        # `compile` reads the policy to decide on loss scaling. A quantized one is not ours.
        policy = f"{'mixed_' * (layer.compute_dtype != layer.dtype)}{layer.compute_dtype}"
        defaults = {"name": layer.name, "trainable": layer.trainable, "dtype": policy}
        super().__init__(**defaults | kwargs, autocast=False)
        self.layer = layer
        self.edits = dict(edits)
        self._kept_config = "{}"
        self._waiting: deque | None = None  # Keras does not track what a deque holds.

    def build(self, input_shape: Any) -> None:
        """Leaves `layer` to be built as it always is, by its first call or its own config."""

    def call(
        self, inputs: Any, training: bool | None = None, options: Any = None, **kwargs: Any
    ) -> Any:
        if self._waiting:
            self._restore(last_chance=True)
        args, kwargs = self.unpack(inputs, {**kwargs, "options": options})
        return self.layer(*args, **kwargs, **({} if training is None else {"training": training}))

    def compute_output_spec(self, inputs: Any, **kwargs: Any) -> Any:
        args, kwargs = self.unpack(inputs, kwargs)
        outputs = self.layer(*args, **kwargs)
        self._restore(last_chance=True)
        return outputs

    def compile(self, *args: Any, **kwargs: Any) -> None:
        refuse_to_lose(self.layer, training_methods(self.layer))
        super().compile(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The outputs already carry the masks that `layer` gave them."""

    def get_layer(self, name: str | None = None, index: int | None = None) -> Layer:
        holder: Any = self.layer if isinstance(self.layer, keras.Model) else super()
        return holder.get_layer(name, index)

    def join_extra(self, x: Any, extra: Any) -> Any:
        """This model's inputs, from those of `layer` and one that a subclass may take."""
        return x

    def split_extra(self, inputs: Any, default: Any = None) -> tuple[Any, Any]:
        """The reverse of `join_extra`."""
        return inputs, default

    def build_like_its_layer(self) -> None:
        """Notes the shapes of the inputs, from which Keras takes an export's signature."""
        self.build(input_shapes(self.layer))

    def pack(self, step: Step) -> tuple[Any, dict[str, Any]]:
        """The arguments for this model that make `step`, a call of `layer`."""
        first, named = (step.args[0], step.kwargs) if step.args else step.split()
        kwargs = {name: x for name, x in named.items() if tensors_in(x) or name == "training"}
        # Keras refuses `**kwargs` that mix tensors with other values.
        options = {name: x for name, x in named.items() if name not in kwargs}
        if not any(x is not None for x in tree.flatten(options.get("mask"))):
            options.pop("mask", None)
        if options:
            kwargs["options"] = options
        return first, kwargs | ({"positional": list(step.args[1:])} if step.args[1:] else {})

    def unpack(self, inputs: Any, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """The arguments for `layer`, from those for this model."""
        kwargs = dict(kwargs)
        args = (self.split_extra(inputs)[0], *(kwargs.pop("positional", None) or ()))
        options = kwargs.pop("options", None) or {}
        return args, kwargs | dict(options)

    def keep_config_of(self, original: Layer) -> None:
        """Notes the entries of its config that `layer` would now read from the wrong sublayer."""
        before, after = {}, {}
        with contextlib.suppress(Exception):  # What cannot be saved may still be used.
            config = original._layer_config if isinstance(original, Edited) else original.get_config
            before = serialize_keras_object(config())
            after = serialize_keras_object(self.layer.get_config())
        # An entry that holds a whole layer tells what is there now, as it should.
        kept = {
            k: x
            for k, x in before.items()
            if after.get(k) != x and not any(_layers_in(after.get(k)))
        }
        self._kept_config = json.dumps(kept, default=str)

    def _layer_config(self) -> dict[str, Any]:
        kept = json.loads(self._kept_config)
        try:
            return self.layer.get_config() | kept
        except AttributeError:
            if not kept:
                raise
            return kept

    def get_config(self) -> dict[str, Any]:
        config = self._layer_config()
        with internals.patched(self.layer, "get_config", lambda: config):
            layer = serialize_keras_object(self.layer)
        edits = [
            {"path": path, "was": was, "now": serialize_keras_object(layer_at(self.layer, path))}
            for path, was in self.edits.items()
        ]
        return {**super().get_config(), "layer": layer, "edits": edits, "kept": self._kept_config}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Edited":
        config = dict(config)
        held, edits, kept = (config.pop(key) for key in ("layer", "edits", "kept"))
        layer = deserialize_keras_object(held)
        # Keras may put off building a model while it loads.
        if isinstance(layer, keras.Model) and not layer.built and held.get("build_config"):
            layer.build_from_config(held["build_config"])
        model = cls(layer, {edit["path"]: edit["was"] for edit in edits}, **config)
        model._kept_config, model._waiting = kept, deque()
        for edit in edits:
            saved = {key: x for key, x in edit["now"].items() if key != "shared_object_id"}
            shape = saved.pop("build_config", {}).get("input_shape")
            model._waiting.append((edit["path"], deserialize_keras_object(saved), shape))
        model._restore()
        if isinstance(layer, keras.Model) and layer.built:
            model.build_like_its_layer()
        return model

    def build_from_config(self, config: dict[str, Any]) -> None:
        self.build(config["input_shape"])
        self._restore()

    def _restore(self, last_chance: bool = False) -> None:
        """Puts back each saved replacement once `layer` has made and built the old one."""
        if not self._waiting:
            return
        waiting: deque = deque()
        for path, new, shape in self._waiting:
            old = layer_at(self.layer, path)
            if old is not None and (old.built or shape is None or last_chance):
                if shape is not None:
                    with in_place_of(old):
                        new.build(shape)
                internals.become(old, new)
            elif last_chance:
                raise ValueError(
                    f"Layer {describe(self.layer)} had {describe(new)} at '{path}' when it was "
                    "saved, but its config makes no layer there."
                )
            else:
                waiting.append((path, new, shape))
        self._waiting = waiting or None
        for layer in [self, *places(self)]:
            internals.reindex(layer)


def list_edits(
    holder: Layer, replaced: Mapping[Layer, Layer], earlier: Mapping[str, str]
) -> dict[str, str]:
    """The `edits` that an `Edited` needs for `holder`, which holds the values of `replaced`.

    There is none for a layer that the config of `holder` holds, or that it would make anyway.
    """
    paths = places(holder)
    edits = {paths.get(layer_at(holder, path), path): was for path, was in earlier.items()}
    in_config: set[tuple[str, str]] = set()
    with contextlib.suppress(Exception):  # Then neither it nor its original can be saved.
        in_config.update(_layers_in(serialize_keras_object(holder)))
    for old, new in replaced.items():
        if new not in paths:
            raise ValueError(
                f"Layer {describe(old)} inside {describe(holder)} cannot be reached: it must be "
                "held in an attribute, a list, a tuple or a dict."
            )
        was = edits.setdefault(paths[new], _summary(old))
        if was == _summary(new) or (type(new).__name__, new.name) in in_config:
            del edits[paths[new]]
    return edits


def _summary(layer: Layer) -> str:
    settings = {
        name: value
        for name, value in layer.get_config().items()
        if isinstance(value, bool | int | float | str | tuple) and name not in _IMMATERIAL
    }
    return json.dumps([type(layer).__name__, settings], sort_keys=True, default=str)


def _layers_in(config: Any) -> Iterator[tuple[str, str]]:
    if isinstance(config, dict):
        if "class_name" in config and isinstance(config.get("config"), dict):
            yield config["class_name"], config["config"].get("name")
        config = list(config.values())
    for part in config if isinstance(config, list | tuple) else ():
        yield from _layers_in(part)


def places(holder: Layer) -> dict[Layer, str]:
    """The shortest path to each layer in `holder`, such as "blocks/0/norm".

    Names would not do, since Keras numbers them anew in every process. For that reason, an
    attribute that is named after its layer is the last resort.
    """

    def search(by_names: bool) -> dict[Layer, str]:
        queue: list[tuple[tuple[str, ...], Any]] = [((), holder)]
        seen = {id(holder)}
        for path, value in queue:
            for key, child in _children(value):
                is_held = isinstance(child, Layer | list | tuple | dict) and id(child) not in seen
                if is_held and (by_names or key != getattr(child, "name", None)):
                    seen.add(id(child))
                    queue.append(((*path, key), child))
        return {value: "/".join(path) for path, value in queue[1:] if isinstance(value, Layer)}

    return search(by_names=True) | search(by_names=False)


def layer_at(holder: Layer, path: str) -> Layer | None:
    """The layer at a path that `places` gave, or None if `holder` has not made it yet."""
    value: Any = holder
    for key in path.split("/"):
        value = dict(_children(value)).get(key)
    return value if isinstance(value, Layer) else None


@contextlib.contextmanager
def in_place_of(old: Layer) -> Iterator[None]:
    """A layer that is built here gets the path of `old`. Keras and torch need unique paths."""
    with contextlib.ExitStack() as stack:
        for name in (old.path or "").split("/")[:-1]:
            stack.enter_context(keras.name_scope(name))
        yield


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        yield from ((str(index), item) for index, item in enumerate(items))
    elif isinstance(value, Layer):
        if isinstance(value, keras.Sequential | keras.Function):
            yield "layers", value.layers
        for name in sorted(set(dir(value)) - _bookkeeping(), key=lambda x: (x[0] == "_", x)):
            if not hasattr(type(value), name):
                yield name, getattr(value, name, None)


@functools.cache
def _bookkeeping() -> set[str]:
    return set(dir(keras.Model(name="blank")))
