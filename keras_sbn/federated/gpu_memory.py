"""Lets several processes share one GPU."""

import os


def allocate_on_demand() -> None:
    """Keeps JAX and TensorFlow from reserving most of the GPU, unless the user has chosen.

    Each reads its variable when it first uses the device, so call this before building a model.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
