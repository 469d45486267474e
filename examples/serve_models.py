"""For serve.py: a .keras or .onnx file behind one interface, and the contexts that it takes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

UNKNOWN = -1
Arrays = dict[str, np.ndarray]


class Spec(NamedTuple):
    shape: tuple[Any, ...]  # Of one row: integers, or None for a free size.
    dtype: np.dtype


class Contexts(NamedTuple):
    input: str  # The name of the input that takes the ids.
    size: int
    names: list[str]


@dataclass
class Model:
    inputs: dict[str, Spec]
    run: Callable[[Arrays], Arrays]
    batch_sizes: list[int]  # `run` is given no others. Ascending.
    num_contexts: int | None = None  # Where the file says.

    def data_inputs(self, contexts: Contexts | None) -> dict[str, Spec]:
        return {k: v for k, v in self.inputs.items() if not contexts or k != contexts.input}

    def predict(self, inputs: Arrays) -> Arrays:
        """Runs any number of rows, padding the last batch with copies of its last row."""
        rows, most, parts = len(next(iter(inputs.values()))), self.batch_sizes[-1], []
        for start in range(0, rows, most):
            size = next((n for n in self.batch_sizes if n >= rows - start), most)
            index = np.minimum(np.arange(start, start + size), rows - 1)
            parts.append(self.run({name: x[index] for name, x in inputs.items()}))
        return {name: np.concatenate([part[name] for part in parts])[:rows] for name in parts[0]}


def load(path: Path, batch_size: int) -> Model:
    loader = {".keras": load_keras, ".onnx": load_onnx}.get(path.suffix)
    if loader is None or not path.is_file():
        raise ValueError(f"The model must be an existing .keras or .onnx file. Received: {path}")
    try:
        model = loader(path, batch_size)
    except ImportError:
        raise
    except Exception as error:  # Each runtime has exceptions of its own.
        raise ValueError(f"Cannot load {path}: {error}") from error
    for name, spec in model.inputs.items():
        if spec.dtype.kind not in "biuf":
            raise ValueError(f"Inputs must be numbers or booleans, but '{name}' is {spec.dtype}.")
    return model


def load_keras(path: Path, batch_size: int) -> Model:
    import keras_sbn  # noqa: F401, I001  (Registers its layers. Import your own custom ones here.)
    import keras

    model = keras.saving.load_model(path, compile=False)
    if not getattr(model, "inputs", None):
        raise ValueError("it must be a Functional or built Sequential model, with known inputs.")
    structure = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    tensors = {
        "/".join(map(str, keys)) if keys and isinstance(keys[-1], str) else x.name: x
        for keys, x in keras.tree.flatten_with_path(structure)
    }

    def run(inputs: Arrays) -> Arrays:
        batch = keras.tree.pack_sequence_as(structure, [inputs[name] for name in tensors])
        outputs = keras.tree.flatten_with_path(model.predict_on_batch(batch))
        return {"/".join(map(str, keys)): y for keys, y in outputs}

    specs = {
        name: Spec(x.shape[1:], np.dtype({"bfloat16": "f", "string": "U"}.get(x.dtype, x.dtype)))
        for name, x in tensors.items()
    }
    sizes = batch_sizes(model.inputs[0].shape[0], batch_size)
    counts = [weight.shape[0] for weight in model.weights if weight.name == "samples_seen"]
    return Model(specs, run, sizes, min(counts, default=None))


def load_onnx(path: Path, batch_size: int) -> Model:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ImportError(f'{error}. It comes with: pip install ".[serve]"') from error

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Arrays) -> Arrays:
        return dict(zip(names, session.run(names, inputs), strict=True))

    specs = {}
    for x in session.get_inputs():
        kind = x.type.removeprefix("tensor(").removesuffix(")")
        shape = tuple(n if isinstance(n, int) else None for n in x.shape[1:])
        specs[x.name] = Spec(shape, np.dtype({"float": "f", "string": "U"}.get(kind, kind)))
    return Model(specs, run, batch_sizes(session.get_inputs()[0].shape[0], batch_size))


def batch_sizes(declared: int | str | None, most: int) -> list[int]:
    if isinstance(declared, int):
        return [declared]
    # A compiled backend compiles once for each batch size, so use few: the powers of two.
    return [2**i for i in range((most - 1).bit_length())] + [most]


def find_contexts(
    model: Model, chosen: str | None, names: list[str], stated: int | None
) -> Contexts | None:
    """Settles, from the flags and the file, which input takes ids and how many there are."""
    if len(set(names)) < len(names):
        raise ValueError(f"The names in --contexts must differ. Received: {names}")
    flags = {"--contexts": len(names), "--num-contexts": stated}
    counts = {source: n for source, n in {**flags, "the model": model.num_contexts}.items() if n}
    several = len(model.inputs) > 1
    scalars = [k for k, spec in model.inputs.items() if several and spec.shape in ((), (1,))]
    if chosen is None:
        if "context" in scalars:
            chosen = "context"
        elif not scalars:
            chosen = "none"
        elif len(scalars) == 1 and any(flags.values()):
            chosen = scalars[0]
    if chosen == "none":
        if any(flags.values()):
            raise ValueError("No input takes ids, so leave out --contexts and --num-contexts.")
        return None
    if chosen not in scalars:
        raise ValueError(
            f"--context-input must say which input takes the ids: one of {[*scalars, 'none']}. "
            f"Received: {chosen or 'nothing'}"
        )
    if not counts:
        raise ValueError(
            f"The file does not say how many contexts its input '{chosen}' takes, so ids could "
            "not be checked. Name them with --contexts, or count them with --num-contexts."
        )
    if len(set(counts.values())) > 1:
        raise ValueError(f"The numbers of contexts must agree. Received: {counts}")
    return Contexts(chosen, max(counts.values()), names)


def warm_up(model: Model, contexts: Contexts | None) -> None:
    """Compiles before a request has to wait for it, and tries a number of contexts from a flag."""
    if any(None in spec.shape for spec in model.inputs.values()):
        return  # No size is known to be valid.

    def zeros(rows: int) -> Arrays:
        return {k: np.zeros((rows, *spec.shape), spec.dtype) for k, spec in model.inputs.items()}

    def finite(inputs: Arrays) -> bool:
        try:
            return all(np.isfinite(y).all() for y in model.predict(inputs).values())
        except Exception:  # Zeros need not be valid: as memberships, they are not.
            return False

    works = all([finite(zeros(rows)) for rows in model.batch_sizes])
    if works and contexts and model.num_contexts is None:
        inputs = zeros(1)
        inputs[contexts.input][:] = contexts.size - 1
        if not finite(inputs):
            raise ValueError(
                f"The flags give {contexts.size} contexts, but the model has fewer: it has no "
                f"finite output for id {contexts.size - 1}."
            )
