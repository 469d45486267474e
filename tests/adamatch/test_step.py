"""One training step."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_sbn import AdaMatch, SupervisedBatchNormalization
from tests.adamatch import cases
from tests.adamatch.cases import classifier, domains, trainer
from tests.running import BACKEND, to_numpy

XS, YS, XT = domains()
BATCH = {"labelled": XS, "unlabelled": XT}
XLA = {"jit_compile": True} if BACKEND == "tensorflow" else {}


def step(model, batch=BATCH, labels=YS):
    return model.train_on_batch(batch, labels, return_dict=True)


@pytest.mark.parametrize("norm", ["bn", "sbn"])
def test_a_step_follows_the_numpy_reading(norm, monkeypatch):
    share = np.random.default_rng(1).uniform(size=(2 * len(XS), cases.CLASSES)).astype("float32")
    monkeypatch.setattr(keras.random, "uniform", lambda *_, **__: ops.convert_to_tensor(share))
    model = trainer(classifier(norm), compile_args=XLA)
    kernel = model.classifier.get_layer("dense").kernel.numpy().astype("float64")
    means = [np.array([0.5, 0.3, 0.2]), np.array([0.2, 0.2, 0.6])]
    model.source_mean.assign(means[0])
    model.target_mean.assign(means[1])
    model.step.assign(2)

    def reference(kernel):
        options = {"apart": norm == "sbn", "share": share, "progress": 0.2, "means": means}
        return cases.reference_step(kernel, XS, YS, XT, **options)

    loss, kept, after = reference(kernel)
    logs = step(model)
    assert 0 < kept < 1
    np.testing.assert_allclose([logs["loss"], logs["kept"]], [loss, kept], rtol=1e-4)
    np.testing.assert_allclose([model.source_mean.numpy(), model.target_mean.numpy()], after, 1e-5)
    assert model.step.numpy() == 3

    # Guesses are hard and the mask is a step function, so finite differences see no path there.
    nudges = 1e-6 * np.eye(kernel.size).reshape(-1, *kernel.shape)
    gradient = [(reference(kernel + d)[0] - reference(kernel - d)[0]) / 2e-6 for d in nudges]
    moved = model.classifier.get_layer("dense").kernel.numpy() - kernel
    np.testing.assert_allclose(moved.ravel(), -0.1 * np.array(gradient), atol=1e-5)

    # The source-only pass left the state alone: it moved once, by the joint pass.
    source, target = (np.concatenate([cases.weak(x), cases.strong(x)]) for x in (XS, XT))
    seen = (
        [source.mean(0), target.mean(0)] if norm == "sbn" else np.vstack([source, target]).mean(0)
    )
    moving = model.classifier.get_layer("norm").moving_mean.numpy()
    # SBN's first batch sets its statistics, where BN's moves them by 1 - momentum.
    np.testing.assert_allclose(moving, (1 if norm == "sbn" else 0.5) * np.array(seen), atol=1e-5)


@pytest.mark.one_backend
def test_sbn_skips_the_second_pass_only_where_it_changes_nothing(monkeypatch):
    passes, call = [], SupervisedBatchNormalization.call

    def run(batch=BATCH, dropout=0.0, **options):
        model = trainer(
            classifier("sbn", dropout=dropout), compile_args={"run_eagerly": True}, **options
        )
        step(model, batch)
        passes.clear()
        return step(model, batch)["loss"], len(passes)

    def counting(self, inputs, training=None, mask=None):
        passes.append(training)
        return call(self, inputs, training, mask)

    monkeypatch.setattr(SupervisedBatchNormalization, "call", counting)
    (skipped, once), (forced, twice) = run(), run(interpolate=True)
    assert (once, twice) == (1, 2) and skipped == pytest.approx(forced, rel=1e-5)
    assert run(dropout=0.5)[1] == run({**BATCH, "from_target": np.arange(12) > 8})[1] == 2


@pytest.mark.one_backend
@pytest.mark.parametrize("align", [True, False])
def test_alignment_corrects_skewed_predictions(align):
    """The logits are the inputs, and the target's lean so far to class 0 that it wins every row."""
    inputs = keras.Input((3,))
    dense = keras.layers.Dense(3, kernel_initializer="identity")
    model = trainer(
        keras.Model(inputs, dense(inputs)), rate=0.0, weak=lambda x: x, strong=lambda x: 100 * x,
        align=align, alignment_momentum=0.5, threshold=0.0,
    )  # fmt: skip
    source = 5 * np.eye(3, dtype="float32")
    batch = {"labelled": source, "unlabelled": source / 5 + np.float32([2, 0, 0])}
    for _ in range(12):
        logs = step(model, batch, np.arange(3))
    # The strong view puts class 0 ahead by 100 in rows 1 and 2: the price of guessing them right.
    source_loss = np.log1p(2 * np.exp(-5)) / 2
    assert logs["loss"] > 10 if align else logs["loss"] == pytest.approx(source_loss, rel=1e-3)
    model.reset_metrics()
    expected = source_loss + align * 200 / 3
    assert step(model, batch, np.arange(3))["loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.one_backend
def test_labelled_target_rows_join_the_targets_context():
    model = trainer(classifier("sbn"))
    step(model, {**BATCH, "from_target": np.arange(12) >= 9})
    assert model.classifier.get_layer("norm").samples_seen.numpy().tolist() == [18, 46]


@pytest.mark.one_backend
def test_a_softmax_classifier_and_other_input_forms_train_alike():
    x, context = keras.Input((4,)), keras.Input((1,))
    plain = classifier("sbn")
    inner = classifier("sbn", "softmax")([x, ops.cast(context[:, 0], "int32")])
    wrapped = keras.Model({"a_site": context, "x": x}, inner)
    losses = [[step(m)["loss"] for _ in range(3)] for m in map(trainer, (plain, wrapped))]
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.one_backend
def test_regularizers_count_once_and_sample_weights_apply():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, kernel_regularizer="l2")])
    kernel = model.weights[0].numpy().copy()
    weights = np.linspace(0, 2, 12, dtype="float32")
    rows = [cases.cross_entropy(view(XS) @ kernel, YS) for view in (cases.weak, cases.strong)]
    logs = trainer(model).train_on_batch({"labelled": XS}, YS, weights, return_dict=True)
    assert logs["loss"] == pytest.approx(np.mean(rows * weights) + 0.01 * np.sum(kernel**2), 1e-5)
    assert "kept" not in logs


def test_a_function_that_calls_a_random_layer_draws_anew_each_step():
    noise = keras.layers.GaussianNoise(1.0)
    model = trainer(classifier(None), rate=0.0, strong=lambda x: noise(x, training=True))
    losses = []
    for _ in range(2):
        model.reset_metrics()
        losses.append(step(model, {"labelled": XS})["loss"])
    assert losses[0] != pytest.approx(losses[1])


def test_mixed_precision_scales_the_loss_and_averages_in_float32():
    keras.config.set_dtype_policy("mixed_float16")
    model = trainer(classifier("bn"), average_momentum=0.0)
    before = to_numpy(model.classifier.get_weights())
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert np.isfinite(step(model)["loss"])
    model.apply_average()  # which then holds the trainable weights from before the step
    np.testing.assert_array_equal(model.classifier.get_weights()[-2], before[-2])


@pytest.mark.one_backend
def test_bad_arguments():
    x = keras.Input((4,))
    for arguments, options, message in [
        ((keras.Sequential([keras.layers.Dense(2)]), 1), {}, "starts with a `keras.Input`"),
        ((keras.Model(x, keras.layers.Dense(1)(x)), 1), {}, "at least two classes"),
        ((keras.Model([x, y := keras.Input((4,))], x + y), 1), {}, "context ids"),
        ((classifier(), 0), {}, "total_steps=0"),
        ((classifier(), 1), {"threshold": 90}, "threshold=90"),
        ((classifier(), 1), {"strong": "rand"}, "strong='rand'"),
        ((classifier("sbn"), 1), {"target_context": 2}, "num_contexts=2.*target_context=2"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            AdaMatch(*arguments, **options)
    model = trainer(classifier())
    for loss in ("sparse_categorical_crossentropy", keras.losses.sparse_categorical_crossentropy):
        with pytest.raises(ValueError, match="from_logits=True"):
            model.compile("sgd", loss)
    with pytest.raises(ValueError, match=r"keys must be among.*'unlabeled'"):
        step(model, {"labelled": XS, "unlabeled": XT})
    with pytest.raises(ValueError, match="DomainBatches"):
        model.fit(XS, YS, verbose=0)
