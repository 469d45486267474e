import keras
import numpy as np
import pytest

from tests.serving.cases import EXPORTERS
from tests.serving.servers import ROOT


@pytest.mark.one_backend
def test_calibration_reaches_the_device_and_outlasts_retraining(
    example, tmp_path, capsys, monkeypatch
):
    for package in ("onnxruntime", "uvicorn", EXPORTERS.get(keras.backend.backend(), "jax2onnx")):
        pytest.importorskip(package)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("KERAS_SBN_TOKEN", raising=False)
    # A class is a channel's power. The new users, 0 and 3, have sensors of very unequal gains.
    rng, rows = np.random.default_rng(0), np.arange(6 * 96)
    subject, y = rows // 96, rows % 3
    gains = np.exp(0.3 * rng.normal(size=(6, 3))) * np.where(np.c_[:6] % 3, 1, [6, 1, 1])
    x = rng.normal(size=(len(y), 24, 3)) * ((1 + 2 * np.eye(3)[y]) * gains[subject])[:, None]
    arrays = {"context": subject, "session": rows // 48 % 2}
    np.savez(path := tmp_path / "sensors.npz", x=x, y=y, **arrays)

    example("on_device").main(["--data", str(path), "--epochs", "10", "--more-epochs", "3"])
    lines = capsys.readouterr().out.splitlines()
    before, server, device, model, restarted = (float(line[-6:-1]) for line in lines[-6:-1])
    assert before < 80 < 90 < server == device
    assert model == restarted > 90
    assert sorted(lines[-1].split()) == ["0", "3", "Stale:"]
