"""State of a model that is neither in `model.variables` nor in `model.optimizer`.

The buffers of wrapped torch modules are saved with the model, so they count as weights. Anything
else that training changes lasts only as long as the process, and can be put back.
"""

import copy
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Number
from operator import attrgetter
from typing import Any

import keras
import numpy as np

from keras_sbn.runtime import internals
from keras_sbn.runtime.host import assign_all, to_host

_LIBRARIES = ("keras", "keras_sbn", "tensorflow", "jax", "jaxlib", "torch", "numpy", "builtins")
_CONTAINERS = (dict, list, tuple, deque)
_SCHEDULE = keras.optimizers.schedules.LearningRateSchedule
_MODULES = ("keras.Layer", "torch.nn.Module")
_OPTIMIZERS = ("keras.Optimizer", "torch.optim.Optimizer")
_VARIABLES = ("keras.Variable", "tensorflow.Variable")
_NUMPY = ("numpy.random.Generator", "numpy.random.RandomState")
_GENERATORS = (*_NUMPY, "random.Random", "torch.Generator")
_ABSENT = object()


@dataclass
class Buffer:
    """A buffer of a wrapped torch module, with the members of a variable that weights need."""

    module: Any
    name: str
    trainable = False

    @property
    def value(self) -> Any:
        return getattr(self.module, self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    @property
    def dtype(self) -> str:
        return keras.backend.standardize_dtype(self.value.dtype)

    def assign(self, array: np.ndarray) -> None:
        setattr(self.module, self.name, self.value.new_tensor(array))


def buffers(layer: keras.Layer) -> list[Buffer]:
    """The buffers that Keras saves for this one layer, but for masks of inf and complex tables."""
    if not isinstance(layer, keras.layers.TorchModuleWrapper):
        return []
    saved = layer.module.state_dict()
    return [
        Buffer(layer.module.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2])
        for path, value in layer.module.named_buffers()
        if path in saved and not value.is_complex() and value.isfinite().all()
    ]


def other_optimizers(model: keras.Model) -> list[Any]:
    """The Keras and torch optimizers that `model` holds besides the compiled one, as a GAN does."""
    compiled = getattr(model, "optimizer", None)
    known = set() if compiled is None else set(map(id, internals.optimizers_in(compiled)))
    return [x for x in _parts(model) if _is(x, *_OPTIMIZERS) and id(x) not in known]


class Snapshot:
    """The hidden state as it is now: other optimizers, variables that Keras does not track, and
    the numbers, arrays, tensors and random generators in the attributes of the user's own layers,
    their helpers and learning rate schedules.

    Args:
        model: The model.
        tracked: The variables and `Buffer`s that are taken care of elsewhere.
    """

    def __init__(self, model: keras.Model, tracked: list[Any]) -> None:
        self._optimizers = [_optimizer_reset(x) for x in other_optimizers(model)]
        known = {id(x) for v in tracked for x in (v, v.value)}
        parts = [x for x in _parts(model) if id(x) not in known]
        self._variables = [(x, _to_host(x)) for x in parts if _is(x, *_VARIABLES)]
        self._generators = [_generator_reset(x) for x in parts if _is(x, *_GENERATORS)]
        reset_by_fit = set(map(id, model.metrics))
        metrics = [x for x in parts if isinstance(x, keras.Metric) and id(x) not in reset_by_fit]
        self._metrics = [(v, _to_host(v)) for metric in metrics for v in metric.variables]
        self._attributes = [
            (part, name, _copied(value))
            for part in parts
            for name in _state_names(part)
            if _is_data(value := getattr(part, name, _ABSENT))
            if known.isdisjoint(map(id, _leaves(value)))
        ]

    def restore(self) -> list[str]:
        """Puts all of it back. Returns the names of what had changed, but for optimizers
        and metrics, whose state nobody expects to last."""
        for reset in self._optimizers:
            reset()
        assign_all(self._metrics)
        changed = []
        for variable, value in self._variables:
            if not _equal(_to_host(variable), value):
                variable.assign(value)
                changed.append(f"variable '{variable.name}'")
        changed += ["a random generator" for rewind in self._generators if rewind()]
        for part, name, value in self._attributes:
            now: Any = getattr(part, name, _ABSENT)
            if _is_data(now) and not _equal(now, value):
                if value is _ABSENT:
                    delattr(part, name)
                elif _is(now, "torch.nn.Parameter"):
                    now.data.copy_(value)
                else:
                    setattr(part, name, _copied(value))
                changed.append(f"{type(part).__name__}.{name}")
        return changed


def _parts(model: keras.Model) -> Iterator[Any]:
    """The layers, torch modules, variables, optimizers and metrics that `model` holds, and the
    other objects that a layer holds itself."""
    seen, queue = set(), [(model, 0)]
    while queue:
        value, depth = queue.pop()
        if id(value) in seen or isinstance(value, str | Number | random.SystemRandom | None):
            continue
        seen.add(id(value))
        if _is(value, *_VARIABLES, *_GENERATORS, "keras.Metric"):
            yield value
        elif _is(value, *_OPTIMIZERS):
            yield value
            inner = internals.optimizers_in(value) if isinstance(value, keras.Optimizer) else []
            queue += [
                (x, 0) for part in inner for x in vars(part).values() if isinstance(x, _SCHEDULE)
            ]
        elif _is(value, *_MODULES):
            yield value
            queue += [(item, 0) for item in vars(value).values()]
        elif isinstance(value, _CONTAINERS):
            queue += [(item, depth) for item in _items(value)]
        elif depth < 2 and _is_users(type(value)) and not isinstance(value, type):
            yield from [value] if depth == 0 else []
            queue += [(item, depth + 1) for item in getattr(value, "__dict__", {}).values()]


def _is_users(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _LIBRARIES


def _is(value: Any, *kinds: str) -> bool:
    """Whether `value` has one of these classes, without importing a framework to find out."""
    for package, _, name in (kind.partition(".") for kind in kinds):
        if package in sys.modules and isinstance(value, attrgetter(name)(sys.modules[package])):
            return True
    return False


def _state_names(part: Any) -> list[str]:
    """A helper's attributes; or a module's buffers, and what the user's methods mention."""
    if _is(part, *_VARIABLES, *_OPTIMIZERS, *_GENERATORS, "keras.Metric"):
        return []
    names = set() if _is(part, *_MODULES) else set(getattr(part, "__dict__", ()))
    for kind in filter(_is_users, type(part).__mro__ if _is(part, *_MODULES) else ()):
        for method in filter(inspect.isfunction, vars(kind).values()):
            names.update(inspect.unwrap(method).__code__.co_names)
    if names and _is(part, *_MODULES):
        names -= {"built", "stop_training", "training", *vars(keras.Layer(name="plain"))}
        # A method or property is not state, but a class's default for a counter is.
        names = {name for name in names if _is_data(getattr(type(part), name, None))}
    if _is(part, "torch.nn.Module"):
        names.update(name for name, _ in part.named_buffers(recurse=False))
    return sorted(names)


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc"
    # What a trace left behind has no value, and no later step can read it.
    is_traced = "Tracer" in type(value).__name__ or "Symbolic" in type(value).__name__
    return keras.ops.is_tensor(value) and not (is_traced or _is(value, *_VARIABLES))


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, _CONTAINERS):
        return [leaf for item in _items(value) for leaf in _leaves(item)]
    return [value]


def _is_data(value: Any) -> bool:
    return all(x is _ABSENT or isinstance(x, Number | None) or _is_array(x) for x in _leaves(value))


def _copied(value: Any) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_copied, value))
    if isinstance(value, _CONTAINERS):
        result: Any = copy.copy(value)
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            result[key] = _copied(value[key])
        return result
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.detach().clone() if hasattr(value, "detach") else value


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, _CONTAINERS) and isinstance(b, _CONTAINERS):
        return len(a) == len(b) and all(map(_equal, _items(a), _items(b)))
    if all(isinstance(x, Number) or _is_array(x) for x in (a, b)):
        return np.array_equal(_to_host(a), _to_host(b), equal_nan=True)
    return a is b


def _to_host(value: Any) -> np.ndarray:
    return np.array(to_host(value))


def _optimizer_reset(optimizer: Any) -> Callable[[], None]:
    """A function that gives `optimizer` the state that it has now, built or not."""
    if not isinstance(optimizer, keras.Optimizer):
        state = copy.deepcopy(optimizer.state_dict())
        return lambda: optimizer.load_state_dict(copy.deepcopy(state))
    values = {id(variable): _to_host(variable) for variable in optimizer.variables}

    def reset() -> None:
        if len(values) < len(optimizer.variables):  # its first step has built it
            twin = type(optimizer).from_config(optimizer.get_config())
            twin.build([v for _, v in internals.optimized_variables(optimizer, None)])
            for variable, initial in zip(optimizer.variables, twin.variables, strict=True):
                values.setdefault(id(variable), _to_host(initial))
        for variable in optimizer.variables:
            variable.assign(values[id(variable)])

    return reset


def _generator_reset(generator: Any) -> Callable[[], bool]:
    """A function that gives `generator` the state that it has now, and says if it had another."""
    if isinstance(generator, np.random.Generator):
        read = partial(getattr, generator.bit_generator, "state")
        write = partial(setattr, generator.bit_generator, "state")
    elif isinstance(generator, random.Random):
        read, write = partial(generator.getstate), partial(generator.setstate)
    else:
        read, write = generator.get_state, generator.set_state
    state = read()

    def reset() -> bool:
        pairs = zip(_leaves(read()), _leaves(state), strict=True)
        has_moved = not all(np.array_equal(now, then) for now, then in pairs)
        write(state)
        return has_moved

    return reset
