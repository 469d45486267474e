import os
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

import keras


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
