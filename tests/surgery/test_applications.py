"""Real architectures. `KERAS_SBN_ALL_APPLICATIONS=1` runs all four; `-s` shows figures."""

import os
import time

import keras
import numpy as np
import pytest

from keras_sbn.surgery.convert import convert
from keras_sbn.surgery.fold import fold
from tests.surgery.networks import SBN, of_kind, rows

APPLICATIONS = ["MobileNetV2", "ResNet50", "EfficientNetB0", "DenseNet121"]
# Compiling is most of the cost: torch does none, and JAX does it for every new shape.
BY_DEFAULT = {"torch": APPLICATIONS, "tensorflow": APPLICATIONS[:1]}.get(
    keras.backend.backend(), []
)


def build(name, x):
    """Random weights, with statistics near those of `x`, so that its signal reaches the output."""
    model = getattr(keras.applications, name)(
        weights=None, input_shape=x.shape[1:], classes=10, classifier_activation=None
    )
    rng = np.random.default_rng(0)
    norms = of_kind(model, keras.layers.BatchNormalization)
    for layer in norms:
        layer.momentum = 0.0
        for weight, centre in ((layer.gamma, 0.5), (layer.beta, 0.5)):
            weight.assign(rng.normal(centre, 0.1, weight.shape).astype("float32"))
    model(x, training=True)
    return model, len(norms)


@pytest.mark.parametrize("name", APPLICATIONS)
def test_predictions_survive_convert_and_fold(name):
    if name not in BY_DEFAULT and os.environ.get("KERAS_SBN_ALL_APPLICATIONS") != "1":
        pytest.skip("slow on this backend; set KERAS_SBN_ALL_APPLICATIONS=1")
    x = rows(32, 32, 3, count=16) * 60 + 128
    model, count = build(name, x)
    expected = model.predict_on_batch(x)
    assert expected.std(axis=0).min() > 1e-2

    start = time.process_time()
    converted = convert(model, 4)
    middle = time.process_time()
    folded = fold(converted, 3)
    end = time.process_time()

    assert len(of_kind(converted, SBN)) == count
    ids = np.arange(16, dtype="int32") % 4
    outputs = [converted.predict_on_batch([x, ids]), folded.predict_on_batch(x)]
    errors = [abs(actual - expected).max() for actual in outputs]
    print(
        f"\n{name}, {count} BN layers: convert {middle - start:.1f} s, error {errors[0]:.1e}; "
        f"fold {end - middle:.1f} s, error {errors[1]:.1e}"
    )
    assert np.max(errors) < 1e-4
