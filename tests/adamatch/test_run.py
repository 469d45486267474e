"""Whole runs through `fit`."""

import keras
import numpy as np
import pytest

from keras_sbn import AdaMatch, DomainBatches, models
from tests.adamatch.cases import classifier, domains, trainer
from tests.running import BACKEND

XS, YS, XT = domains()


def same_batches():
    """Every step sees all rows, so that runs differ only by their state."""
    return DomainBatches(XS, YS, XT, batch_size=12, target_batch_size=20, steps_per_epoch=2)


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise KeyboardInterrupt


def assert_same_weights(first, second):
    for a, b in zip(first.weights, second.weights, strict=True):
        if a.name != "checksums":  # which the last bit changes
            np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-4)


def test_a_run_resumes_after_an_interruption_a_save_or_a_pause(tmp_path):
    def new():
        return trainer(classifier(), steps=8, interpolate=False, average_momentum=0.9)

    whole = new()
    whole.fit(same_batches(), epochs=4, verbose=0)
    assert whole.step.numpy() == 8

    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "run.keras")
    with pytest.raises(KeyboardInterrupt):
        new().fit(same_batches(), epochs=4, callbacks=[backup, checkpoint, Interrupt()], verbose=0)
    restored = new()
    restored.fit(same_batches(), epochs=4, callbacks=[backup], verbose=0)
    assert_same_weights(restored, whole)

    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert loaded.step.numpy() == 4
    for epoch in (2, 3):
        loaded.fit(same_batches(), initial_epoch=epoch, epochs=epoch + 1, verbose=0)
    assert_same_weights(loaded, whole)


def test_predictions_and_the_classifier_use_the_average(tmp_path):
    model = trainer(classifier("sbn"), average_momentum=0.25)
    kernel, average = model.classifier.get_layer("dense").kernel, 0.0
    for step in range(5):
        average += max(0.75, 9 / (step + 9)) * (kernel.numpy() - average)
        model.train_on_batch(*same_batches()[0])
    assert not np.allclose(kernel.numpy(), average, atol=1e-3)
    during = model.predict(XT, verbose=0)
    model.apply_average()
    np.testing.assert_allclose(kernel.numpy(), average, atol=1e-5)
    np.testing.assert_allclose(model.predict(XT, verbose=0), during, atol=1e-5)

    model.classifier.save(tmp_path / "classifier.keras")
    alone = keras.saving.load_model(tmp_path / "classifier.keras")
    np.testing.assert_allclose(
        alone.predict([XT, np.ones(20, "int32")], verbose=0), during, 0, 1e-5
    )


@pytest.mark.one_backend
def test_it_adapts_and_no_target_label_reaches_the_run():
    """Validation is the one way for target labels into `fit`, and it must leave no trace."""
    rng = np.random.default_rng(0)
    labels = np.arange(240) % 3
    rows = (3 * np.eye(3, 4)[labels] + rng.normal(0, 0.5, (240, 4))).astype("float32")
    source, target, truth = rows[:120], rows[120:] + np.float32([6, 0, -6, 0]), labels[120:]

    def run(validation_labels, x_target=target, norm="sbn"):
        model = trainer(classifier(norm), steps=100, rate=0.5, strong=lambda x: 0.8 * x)
        batches = DomainBatches(source, labels[:120], x_target, batch_size=15, seed=0)
        validation = (target, validation_labels)
        logs = model.fit(batches, epochs=3, validation_data=validation, shuffle=False, verbose=0)
        return model, {name: values[-1] for name, values in logs.history.items()}

    (honest, logs), (misled, _) = run(truth), run((truth + 1) % 3)
    assert set(logs) == {"loss", "accuracy", "kept", "val_loss", "val_accuracy"}
    assert logs["val_accuracy"] > 0.95 and run(truth, None, "bn")[1]["val_accuracy"] < 0.7
    for a, b in zip(honest.get_weights(), misled.get_weights(), strict=True):
        np.testing.assert_array_equal(a, b)


def test_default_views_compile_and_the_classifier_exports(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (12, 6, 6, 3), "uint8")
    network = models.cifar_cnn((6, 6, 3), 3, filters=(2,))
    model = AdaMatch(network, 4)
    model.compile("sgd", jit_compile=BACKEND != "torch")
    batches = DomainBatches(
        images, YS, images[:7], labelled_target=(images[:2], YS[:2]), batch_size=4
    )
    assert np.isfinite(model.fit(batches, verbose=0).history["loss"]).all()
    assert model.step.numpy() == 3

    onnxruntime = pytest.importorskip("onnxruntime")
    x = images[:1].astype("float32")
    network(x)
    network.export(tmp_path / "network.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "network.onnx")
    (served,) = session.run(None, {session.get_inputs()[0].name: x})
    np.testing.assert_allclose(served, model.predict(x, verbose=0), rtol=1e-3, atol=1e-3)


@pytest.mark.one_backend
def test_a_sequential_reloads_and_keeps_a_change_made_between_fits(tmp_path):
    model = trainer(keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]))
    model.fit(same_batches(), verbose=0)
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert_same_weights(loaded, model)
    kernel, bias = loaded.classifier.weights
    averaged = bias.numpy().copy()
    kernel.assign(np.full((4, 3), 100))
    loaded.optimizer.learning_rate = 0.0
    loaded.optimizer.momentum = 0.0
    loaded.train_on_batch(*same_batches()[0])
    assert np.allclose(kernel.numpy(), 100, atol=1) and not np.allclose(bias.numpy(), averaged)


@pytest.mark.one_backend
def test_a_label_beyond_the_outputs_is_refused():
    with pytest.raises(ValueError, match=r"from 0 to 2.*Received: 3"):
        trainer(classifier()).fit(DomainBatches(XS, YS + 1, XT))
