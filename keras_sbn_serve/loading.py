"""Opens a model file with the runtime that it needs, and imports no other."""

import re
from collections.abc import Sequence
from pathlib import Path

from keras_sbn_serve.models import Model
from keras_sbn_serve.onnx_file import load_onnx


def load(
    path: Path, modules: Sequence[str] = (), batch_size: int = 1, context_input: str | None = None
) -> Model:
    if path.suffix not in (".keras", ".onnx") or not path.is_file():
        raise ValueError(f"The model must be an existing .keras or .onnx file. Received: {path}")
    if path.suffix == ".keras":
        from keras_sbn_serve.keras_file import KerasModel, import_custom_objects

        import_custom_objects(modules)
    try:
        if path.suffix == ".keras":
            model: Model = KerasModel(path, batch_size)
        else:
            model = load_onnx(path, batch_size, context_input)
    except ImportError:
        raise
    except Exception as error:  # Each runtime has exceptions of its own.
        raise ValueError(f"Cannot load {path}: {_cause(error)}") from error
    for name, spec in model.inputs.items():
        if spec.dtype.kind not in "biuf":
            raise ValueError(f"Inputs must be numbers or booleans, but '{name}' is {spec.dtype}.")
    return model


def _cause(error: Exception) -> str:
    """Keras names a missing object somewhere within the whole model's config."""
    if missing := re.search(r"Could not locate (class|function) '[^']+'", str(error)):
        return (
            f"{missing[0]}. Name the module that defines it with --import MODULE. A function must "
            "also be registered, with `keras.saving.register_keras_serializable`."
        )
    return str(error)
