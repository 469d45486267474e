"""Seeds torch's global generators for one `fit`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras


@contextlib.contextmanager
def global_seed(model: keras.Model, seed: int) -> Iterator[list[keras.callbacks.Callback]]:
    """Yields callbacks that seed the generators of the devices in use, and restores those after.

    On torch, a `Dropout` that was given no seed ignores its own state for the global one.
    """
    if keras.backend.backend() != "torch":
        yield []
        return
    import torch

    devices = [x for x in _devices(model) if x.type not in ("cpu", "meta")]
    modules = {device: torch.get_device_module(device) for device in devices}

    def set_seed(logs: Any) -> None:
        torch.default_generator.manual_seed(seed)
        for device, module in modules.items():
            # `manual_seed` is for the current device of its kind. MPS has only one.
            with module.device(device) if hasattr(module, "device") else contextlib.nullcontext():
                module.manual_seed(seed)

    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device, module in modules.items():
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        # Not before `fit`: a model's first one draws from the generator as it builds.
        yield [keras.callbacks.LambdaCallback(on_train_begin=set_seed)]


def _devices(model: keras.Model) -> set[Any]:
    """Where the weights are, and where Keras puts new tensors."""
    return {keras.ops.zeros(()).device, *(weight.value.device for weight in model.weights)}
