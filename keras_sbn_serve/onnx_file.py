"""An .onnx file, run on the CPU by onnxruntime."""

import json
import os
from pathlib import Path

import numpy as np

from keras_sbn_serve.contexts import Context, Contexts
from keras_sbn_serve.models import Arrays, Model, Spec, batch_sizes

METADATA_KEY = "keras_sbn.contexts"


def load_onnx(path: Path, batch_size: int, context_input: str | None) -> Model:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}. An .onnx file needs: pip install onnxruntime") from error

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Arrays) -> Arrays:
        return dict(zip(names, session.run(names, inputs), strict=True))

    specs = {}
    for x in session.get_inputs():
        kind = x.type.removeprefix("tensor(").removesuffix(")")
        shape = tuple(n if isinstance(n, int) else None for n in x.shape[1:])
        specs[x.name] = Spec(shape, np.dtype({"float": "f", "string": "U"}.get(kind, kind)))
    model = Model(specs, run, batch_sizes(session.get_inputs()[0].shape[0], batch_size))
    properties = session.get_modelmeta().custom_metadata_map
    if "keras_sbn.profile" in properties:
        raise ValueError("it takes a profile, and is for a device. Serve the .keras file instead.")
    if metadata := properties.get(METADATA_KEY):
        model.contexts = _read_contexts(metadata, specs)
    elif _takes_memberships(specs, name := context_input or "context"):
        model.memberships = [name]
    return model


def _takes_memberships(specs: dict[str, Spec], name: str) -> bool:
    """The file does not say what reads an input, so memberships go by name, as ids do."""
    scalars = [key for key, spec in specs.items() if spec.is_scalar]
    if len(specs) == 1 or name not in specs or name in scalars:
        return False
    is_vector = len(specs[name].shape) == 1 and specs[name].dtype.kind == "f"
    # Beside an input that could take ids, another name is more likely a slip.
    return is_vector and (name == "context" or not scalars)


def _read_contexts(metadata: str, specs: dict[str, Spec]) -> Contexts:
    found = json.loads(metadata)
    if found["format"] != 1:
        raise ValueError(
            f"its contexts are in format {found['format']!r}, which needs a newer keras-sbn."
        )
    if found["input"] not in specs:
        raise ValueError(f"its contexts belong to the input {found['input']!r}, which it lacks.")
    stale = set(found.get("stale", []))
    entries = (
        Context(i, name, int(rows), name in stale)
        for i, (name, rows) in enumerate(zip(found["names"], found["rows"], strict=True))
        if name is not None
    )
    return Contexts(found["input"], entries, found["pooled"])
