"""Copies models and layers, attribute by attribute.

A config may lack an argument or whatever was set after construction, and `copy.deepcopy` goes
through one. So this copies the objects themselves, and runs none of their constructors.
"""

import contextlib
import copy
import dis
import functools
import gc
import inspect
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras.layers import InputLayer, Layer

from keras_sbn.graph.finding import describe, is_stock, own_methods, sublayers
from keras_sbn.runtime import internals
from keras_sbn.runtime.host import assign

_SHARED = (type(None), bool, int, float, str, bytes, type, types.ModuleType, keras.KerasTensor)
_KERAS_OBJECTS = (keras.Operation, keras.Metric, keras.Optimizer, keras.random.SeedGenerator)
# How many references deep a function or a helper object is searched for a part of the model.
_DEPTH = 8


def copy_model(model: keras.Model, *, fresh: bool = False) -> keras.Model:
    """An uncompiled copy of any model, of the same class, that shares no weights with it.

    With `fresh`, the copy's trainable weights and dropout seeds are drawn anew.
    """
    copy = Copier(model)(model)
    if fresh:
        for layer in [copy, *sublayers(copy)]:
            _redraw(layer)
    return copy


def custom_objects(layer: Any) -> keras.saving.custom_object_scope:
    """A scope in which `layer`'s config loads, even if the user has registered nothing."""
    objects = {}
    for part in [layer, *sublayers(layer)]:
        for value in [part, *vars(part).values()]:
            if inspect.isfunction(value) or hasattr(type(value), "get_config"):
                named = value if inspect.isfunction(value) else type(value)
                if not is_stock(named):
                    objects[named.__name__] = named
    return keras.saving.custom_object_scope(objects)


def unbuilt_copy(layer: Any) -> Any:
    """What loading a saved model would make of `layer`, before it is built."""
    with custom_objects(layer):
        return type(layer).from_config(layer.get_config())


class Copier:
    """Copies parts of `model`, each once, so that what they shared, the copies share.

    Wherever a key of `replacements` is held, the copy holds its value. Objects that hold no
    part of the model, such as initializers and vocabularies, are shared with the original.
    """

    def __init__(self, model: Layer, replacements: Mapping[Layer, Layer] | None = None) -> None:
        self._copies: dict[int, Any] = {id(old): new for old, new in (replacements or {}).items()}
        self._originals: list[Any] = []  # Kept alive, so that no `id` is used twice.
        self._sets: list[set] = []
        self._unindexed: list[tuple[Any, Any]] = []
        parts = [model, *sublayers(model)]
        variables = {id(x): x for part in parts for x in [*part.variables, *part.metrics_variables]}
        # A torch module holds the very tensors that Keras's variables wrap.
        self._wrappers = {id(x.value): x for x in variables.values()}
        # Keras adds a layer's later weights to its lists through a helper, which must follow them.
        held = (internals.unwrapped(x) for part in parts for x in vars(part).values())
        lists = (x for x in held if isinstance(x, list))
        self._parts = {*map(id, [*parts, *lists]), *variables, *self._wrappers}
        self._holders: list[Any] = []

    def __call__(self, operation: Any) -> Any:
        result = self._copy(operation)
        # Keras keeps sets of the `id`s of what a layer holds.
        while self._sets:
            ids = self._sets.pop()
            moved = {x for x in ids if isinstance(x, int) and x in self._copies}
            set.difference_update(ids, moved)
            set.update(ids, (id(self._copies[x]) for x in moved))
        while self._unindexed:
            internals.reindex(*self._unindexed.pop())
        return result

    def _copy(self, x: Any) -> Any:
        x = internals.unwrapped(x)
        if id(x) in self._copies:
            return self._copies[id(x)]
        if isinstance(x, _SHARED):
            return x
        if id(x) in self._wrappers:
            return self._copy(self._wrappers[id(x)]).value
        if isinstance(x, keras.Variable):
            return self._note(x, internals.variable_like(x))
        if isinstance(x, _KERAS_OBJECTS):
            return self._copy_keras_object(x)
        if isinstance(x, list | dict | set | tuple) and not hasattr(x, "default_factory"):
            return self._copy_container(x)
        if isinstance(x, np.ndarray) or keras.ops.is_tensor(x):
            # What an earlier call left behind may be part of a trace, and is never read again.
            with contextlib.suppress(Exception):
                return self._note(x, copy.deepcopy(x))
            return x
        return self._note(x, self._copy_reference(x) if self._holds_a_part(x) else x)

    def _note(self, old: Any, new: Any) -> Any:
        self._originals.append(old)
        return self._copies.setdefault(id(old), new)

    def _copy_keras_object(self, old: Any) -> Any:
        if isinstance(old, InputLayer):
            new = self._note(old, InputLayer.from_config(old.get_config()))
            self._note(old.output, new.output)
            return new
        new = self._note(old, object.__new__(type(old)))
        self._holders.append(old)
        state, fresh = internals.split_state(old)
        vars(new).update(fresh)
        if isinstance(old, keras.Function):
            vars(new).update(internals.repeat_graph(old, self._copy, self._copies))
        vars(new).update({k: self._copy(x) for k, x in state.items() if k not in vars(new)})
        # A method may name a part of the model as a global.
        for name, method in own_methods(old).items():
            if inspect.isfunction(method) and self._copy(method) is not method:
                vars(new).setdefault(name, types.MethodType(self._copy(method), new))
        self._unindexed.append((new, old))
        self._holders.pop()
        return new

    def _copy_container(self, old: Any) -> Any:
        if isinstance(old, tuple):
            items = [self._copy(x) for x in old]
            if all(a is b for a, b in zip(old, items, strict=True)):
                return old
            return self._note(old, tuple.__new__(type(old), items))
        # Through the base class, since Keras's own containers would track each item again.
        base: Any = next(c for c in (OrderedDict, dict, list, set) if isinstance(old, c))
        new = self._note(old, base.__new__(type(old)))
        if isinstance(old, dict):
            for key, value in old.items():
                base.__setitem__(new, self._copy(key), self._copy(value))
        else:
            base.__init__(new, [self._copy(x) for x in old])
        if isinstance(old, set):
            self._sets.append(new)
        if hasattr(old, "__dict__"):
            vars(new).update({name: self._copy(x) for name, x in vars(old).items()})
        return new

    def _copy_reference(self, old: Any) -> Any:
        """Copies a function or a helper object that holds a part of the model."""
        if isinstance(old, types.MethodType):
            return types.MethodType(self._copy(old.__func__), self._copy(old.__self__))
        if isinstance(old, types.FunctionType):
            return self._copy_function(old)
        if isinstance(old, weakref.ref):
            return weakref.ref(self._copy(old()))
        if (function := internals.uncompiled(old)) is not None:
            return self._copy(function)
        try:
            recipe = old.__reduce_ex__(4)
        except Exception as error:
            raise ValueError(
                f"Layer {describe(self._holders[-1])} cannot be copied, because it holds layers "
                f"or weights in a `{type(old).__name__}`. Hold them in a list or a dict."
            ) from error
        return old if isinstance(recipe, str) else self._rebuild(old, *recipe)

    def _rebuild(
        self, old: Any, make: Any, args: Any, state: Any = None, items: Any = (), pairs: Any = ()
    ) -> Any:
        """Follows an object's own recipe for `copy` and `pickle`."""
        new = self._note(old, make(*self._copy(args)))
        if state is not None and hasattr(new, "__setstate__"):
            new.__setstate__(self._copy(state))
        else:
            for attributes in state if isinstance(state, tuple) else [state]:
                for name, value in (attributes or {}).items():
                    object.__setattr__(new, name, self._copy(value))
        for item in items or ():
            new.append(self._copy(item))
        for key, value in pairs or ():
            new[self._copy(key)] = self._copy(value)
        return new

    def _copy_function(self, old: types.FunctionType) -> types.FunctionType:
        named = {name: x for name, x in _globals_of(old).items() if self._holds_a_part(x)}
        scope = _Globals(old.__globals__) if named else old.__globals__
        cells = tuple(types.CellType() for _ in old.__closure__ or ())
        new = self._note(old, types.FunctionType(old.__code__, scope, old.__name__, None, cells))
        scope.update({name: self._copy(x) for name, x in named.items()})
        for source, target in zip(old.__closure__ or (), cells, strict=True):
            for value in gc.get_referents(source):  # An empty cell has none.
                target.cell_contents = self._copy(value) if self._holds_a_part(value) else value
        for name in ("__defaults__", "__kwdefaults__", "__dict__", "__module__", "__qualname__"):
            setattr(new, name, self._copy(getattr(old, name)))
        return new

    def _holds_a_part(self, x: Any) -> bool:
        level = {id(x): x}
        seen: set[int] = set()
        for _ in range(_DEPTH):
            if not self._parts.isdisjoint(level) or any(map(internals.is_module, level.values())):
                return True
            seen.update(level)
            level = {id(y): y for x in level.values() for y in _referents(x) if id(y) not in seen}
        return False


def _referents(x: Any) -> Iterator[Any]:
    if isinstance(x, types.FunctionType):
        yield from _globals_of(x).values()
        yield from gc.get_referents(*x.__closure__ or (), x.__defaults__, x.__kwdefaults__)
    elif isinstance(x, weakref.ref):
        yield x()
    elif not isinstance(x, (*_SHARED, types.FrameType, keras.Operation)):
        function = internals.uncompiled(x)
        yield from gc.get_referents(x) if function is None else [function]


class _Globals(dict[str, Any]):
    """A copied function's globals: the copies that it holds, and else the module's live ones."""

    def __init__(self, module: dict[str, Any]) -> None:
        super().__init__({name: x for name, x in module.items() if name.startswith("__")})
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name in _global_names(function.__code__):
        with contextlib.suppress(KeyError):  # A builtin.
            found[name] = function.__globals__[name]
    return found


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    """The globals that `code` reads. Its `co_names` would list attributes too."""
    names = frozenset(x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    return names.union(*(_global_names(x) for x in code.co_consts if inspect.iscode(x)))


def _redraw(layer: Layer) -> None:
    if hasattr(layer, "seed_generator") and getattr(layer, "seed", 0) is None:
        assign(layer.seed_generator.state, keras.random.SeedGenerator().state.numpy())
    own = _own_weights(layer)
    if not any(weight.trainable for weight in own):
        return
    # A weight forgets its initializer, so only a new layer can give new values.
    for make in (unbuilt_copy, _constructed_again):
        drawn = []
        with contextlib.suppress(Exception):
            twin = make(layer)
            twin.build_from_config(layer.get_build_config())
            drawn = _own_weights(twin)
        if [tuple(x.shape) for x in drawn] == [tuple(x.shape) for x in own]:
            for weight, source in zip(own, drawn, strict=True):
                if weight.trainable:
                    assign(weight, source.numpy())
            return
    raise ValueError(
        f"The weights of layer {describe(layer)} cannot be drawn anew, because "
        "`from_config(get_config())` does not rebuild it."
    )


def _constructed_again(layer: Layer) -> Layer:
    if (arguments := internals.constructor_arguments(layer)) is None:
        raise ValueError(f"Keras did not record the arguments of {describe(layer)}.")
    return type(layer)(**arguments)


def _own_weights(layer: Layer) -> list[keras.Variable]:
    inner = {id(weight) for part in sublayers(layer) for weight in part.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]
