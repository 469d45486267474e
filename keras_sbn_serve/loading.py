"""Opens a model file with the runtime that it needs, and imports no other."""

from pathlib import Path

from keras_sbn_serve.models import Model
from keras_sbn_serve.onnx_file import load_onnx


def load(path: Path, batch_size: int = 1, context_input: str | None = None) -> Model:
    if path.suffix not in (".keras", ".onnx") or not path.is_file():
        raise ValueError(f"The model must be an existing .keras or .onnx file. Received: {path}")
    try:
        if path.suffix == ".onnx":
            model = load_onnx(path, batch_size, context_input)
        else:
            from keras_sbn_serve.keras_file import KerasModel

            model = KerasModel(path, batch_size)
    except ImportError:
        raise
    except Exception as error:  # Each runtime has exceptions of its own.
        raise ValueError(f"Cannot load {path}: {error}") from error
    for name, spec in model.inputs.items():
        if spec.dtype.kind not in "biuf":
            raise ValueError(f"Inputs must be numbers or booleans, but '{name}' is {spec.dtype}.")
    return model
