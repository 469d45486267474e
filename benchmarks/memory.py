"""Peak memory, of the GPU if there is one and else of the process (Linux only)."""

import re
from pathlib import Path

import keras

from benchmarks.steps import Step


def peak_bytes(step: Step) -> float:
    """How far one step takes memory above what is in use now; NaN if that cannot be read.

    JAX cannot reset a device's peak, so call this with steps of growing size.
    """
    if not keras.distribution.list_devices()[0].lower().startswith("cpu"):
        return _on_gpu(step)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    except OSError:
        return float("nan")
    before = _status("VmRSS")
    step()
    return _status("VmHWM") - before


def _status(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _on_gpu(step: Step) -> float:
    if keras.backend.backend() == "torch":
        import torch

        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    if keras.backend.backend() == "jax":
        import jax

        device = jax.local_devices()[0]
        before = device.memory_stats()["bytes_in_use"]
        step()
        return device.memory_stats()["peak_bytes_in_use"] - before
    import tensorflow as tf

    tf.config.experimental.reset_memory_stats("GPU:0")
    before = tf.config.experimental.get_memory_info("GPU:0")["current"]
    step()
    return tf.config.experimental.get_memory_info("GPU:0")["peak"] - before
