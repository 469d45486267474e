import gc
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

# Some optional packages contact outside hosts unless told not to.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")
# Recent GPUs multiply float32 with 10 bits (TF32) unless told not to. Subprocesses inherit this.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
# Several processes share one GPU, so none may reserve its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# Much of a test's time would go into machine code for tensors too small to gain from it.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

import keras

FAST_XLA = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
# A full collection walks every object of the frameworks, and finds little.
gc.set_threshold(700, 10, 100)

if keras.backend.backend() == "torch":
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
elif keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    os.environ.setdefault("XLA_FLAGS", FAST_XLA)
    tf.config.experimental.enable_tensor_float_32_execution(False)
elif keras.backend.backend() == "jax":
    import jax

    # This halves the time to compile. A later XLA, such as TensorFlow's, aborts on the flag.
    if jax.__version_info__ <= (0, 10, 2) and not find_spec("tensorflow"):
        os.environ.setdefault("XLA_FLAGS", f"{FAST_XLA} --xla_cpu_use_fusion_emitters=false")
    # Only where it matters, since it changes the programs that the export tests convert.
    if shutil.which("nvidia-smi"):
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    keras.config.set_image_data_format("channels_last")


@pytest.fixture(scope="session")
def data_folder():
    folder = os.environ.get("KERAS_SBN_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("KERAS_SBN_DATA does not name a folder of real data")
    return Path(folder)
