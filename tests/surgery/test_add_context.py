import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.surgery.convert import convert
from tests.statistics.test_calibration import in_a_layer, subclassed
from tests.surgery.holders import ByHand
from tests.surgery.networks import (
    IDS,
    SBN,
    add_context,
    assert_close,
    assert_independent,
    assert_weights_equal,
    bn_mlp,
    chain,
    of_kind,
    population_by_numpy,
    reloaded,
    rows,
    run,
    sbn_mlp,
    scramble,
)

X, NEW = rows(4), rows(4, seed=1) * 3 + 2


@pytest.mark.parametrize("per_context_affine", [False, True])
def test_the_new_context_is_measured_and_the_old_ones_are_unchanged(per_context_affine, tmp_path):
    model = sbn_mlp(depth=3, priors=[1, 2, 5], per_context_affine=per_context_affine)
    weights = model.get_weights()
    extended = reloaded(add_context(model, NEW, batch_size=6, verbose=0), tmp_path)

    assert_weights_equal(model, weights)
    assert_close(run(extended, [X, IDS]), run(model, [X, IDS]), 1e-6)
    # The new context's rows meet no other context, so let the reference give each the same ones.
    expected = population_by_numpy(extended, np.tile(NEW, (4, 1)), np.eye(4).repeat(12, axis=0))
    for old, new, (mean, variance) in zip(
        of_kind(model, SBN), of_kind(extended, SBN), expected, strict=True
    ):
        assert_close(new.moving_mean.numpy()[3], mean[3], 1e-4)
        assert_close(new.moving_variance.numpy()[3], variance[3], 1e-4)
        assert_close(new.priors.numpy(), np.array([1 / 8, 2 / 8, 5 / 8, 1 / 3]))
        assert_close(new.moving_variance.numpy()[:3], old.moving_variance.numpy(), 0)
        assert new.samples_seen.numpy()[3] == 12
        if per_context_affine:
            assert_close(new.gamma.numpy()[3], old.gamma.numpy().mean(0))
            assert_close(new.beta.numpy()[3], old.beta.numpy().mean(0))


@pytest.mark.parametrize("wrap", [in_a_layer, subclassed])
def test_layers_placed_by_hand_gain_the_context(wrap):
    mlp = sbn_mlp()
    model = wrap(mlp)
    extended = add_context(model, NEW, batch_size=6, verbose=0)
    assert_independent(extended, model)
    assert_close(extended.get_weights(), add_context(mlp, NEW, verbose=0).get_weights(), 1e-4)


@pytest.mark.parametrize("is_graph", [False, True])
def test_a_converted_model_with_hidden_layers_gains_the_context(is_graph):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = layers.BatchNormalization(epsilon=1e-9)

        def call(self, x):
            return self.norm(2 * x)

    model = chain(Net()) if is_graph else Net()
    run(model, X)
    extended = add_context(convert(model, 3), NEW, batch_size=6, verbose=0)
    gamma, beta = model.get_weights()[:2]
    expected = (NEW - NEW.mean(0)) / NEW.std(0) * gamma + beta
    assert_close(run(extended, [NEW, IDS * 0 + 3]), expected, 1e-4)


def test_contexts_can_be_added_one_after_another_to_a_nested_model():
    model = convert(chain(chain(layers.BatchNormalization())), 1)
    extended = add_context(add_context(model, NEW, verbose=0), X, verbose=0)
    assert_independent(extended, model)
    assert_close(of_kind(extended, SBN)[0].moving_mean.numpy()[1:], np.stack([NEW, X]).mean(1))


@pytest.mark.parametrize("as_dict", [False, True])
def test_the_id_input_is_found_by_its_use(as_dict):
    site = keras.Input((1,), name="site")
    a, b = keras.Input((4,), name="a"), keras.Input((1,), name="b")
    layer = SBN(3, name="norm")([a + b, keras.ops.cast(layers.Flatten()(site), "int32")])
    model = keras.Model({"site": site, "a": a, "b": b} if as_dict else [site, a, b], layer)
    data = {"a": NEW, "b": X[:, :1]} if as_dict else [NEW, X[:, :1]]
    extended = add_context(scramble(model), data, verbose=0)
    assert_close(extended.get_layer("norm").moving_mean.numpy()[3], (NEW + X[:, :1]).mean(0))


def test_a_model_that_has_seen_nothing_keeps_its_predictions():
    x, context = keras.Input((4,)), keras.Input((), dtype="int32")
    model = keras.Model([x, context], SBN(3)([x, context]))
    assert_close(run(add_context(model, NEW, verbose=0), [X, IDS]), run(model, [X, IDS]))


def test_models_without_one_id_input_are_refused():
    for model in (
        bn_mlp(),
        convert(bn_mlp(), 3, KMeansAssignment(3)),
        sbn_mlp(context=keras.Input((3,))),
    ):
        with pytest.raises(ValueError, match="exactly one id input"):
            add_context(model, NEW)


def test_another_reader_of_the_ids_is_named():
    x, context = keras.Input((4,)), keras.Input((), dtype="int32")
    y = SBN(3)([x, context]) + layers.Embedding(3, 4, name="sites")(context)
    with pytest.raises(ValueError, match="also read by: 'sites'"):
        add_context(keras.Model([x, context], y), NEW)


def test_bad_data():
    with pytest.raises(ValueError, match="must hold the inputs"):
        add_context(sbn_mlp(), [NEW, IDS], verbose=0)
    with pytest.raises(ValueError, match="`x` is read once for each layer"):
        add_context(sbn_mlp(), iter([NEW]))
    with pytest.raises(ValueError, match="`x` must hold a row"):
        add_context(sbn_mlp(), NEW * np.nan, verbose=0)


def test_a_custom_layer_that_makes_its_own_sbn_reloads_with_the_new_context(tmp_path):
    model, inputs = ByHand(), [X, IDS, X[:, :1]]
    run(model, inputs)
    expected = run(scramble(model), inputs)
    extended = add_context(model, [NEW, X[:, :1]], verbose=0)
    loaded, new = reloaded(extended, tmp_path), [NEW, IDS * 0 + 3, X[:, :1]]
    assert_close(run(loaded, inputs), expected)
    assert_close(run(loaded, new), run(extended, new))
