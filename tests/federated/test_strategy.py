"""Which weights each strategy shares, and the networks that it prepares."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_sbn import SupervisedBatchNormalization, WSConv1D, WSConv2D
from keras_sbn.federated import Client, Simulation, Strategy
from keras_sbn.federated.weights import Weights
from tests.federated.cases import assert_weights, clients, compiled, data
from tests.running import to_numpy

pytestmark = pytest.mark.one_backend

AFFINE, MOVING = ["dense/gamma", "dense/beta"], ["dense/moving_mean", "dense/moving_variance"]
CONV, TOP = ["batch_norm/kernel", "batch_norm/bias"], ["top/kernel", "top/bias"]
SHARED = {
    "standalone": [],
    "fedavg": CONV + AFFINE + MOVING + TOP,
    "fedprox": CONV + AFFINE + MOVING + TOP,
    "fedavg-gn": CONV + AFFINE + TOP,
    "fedavg-ln": CONV + AFFINE + TOP,
    "silobn": CONV + AFFINE + TOP,
    "fixbn": CONV + AFFINE + MOVING + TOP,
    "fedbn": CONV + TOP,
    "fedwon": [*CONV, "batch_norm/gain", *TOP],
}


def misleading():
    """Names that say the wrong thing, and a BN in a nested model."""
    return keras.Sequential(
        [
            keras.Input((3,)),
            layers.Reshape((3, 1, 1)),
            layers.Conv2D(4, (2, 1), activation="tanh", name="batch_norm"),
            keras.Sequential([layers.BatchNormalization(name="dense")]),
            layers.Flatten(),
            layers.Dense(2, name="top"),
        ]
    )


def label(variable):
    return "/".join(variable.path.split("/")[-2:])


@pytest.mark.parametrize("name", SHARED)
def test_exactly_these_weights_are_shared(name):
    model = Strategy(name).prepare(misleading())
    model.compile(keras.optimizers.SGD(0.1), "mse")
    assert [label(v) for v in Strategy(name).shared_weights(model)] == SHARED[name]
    initial = model.get_weights()
    run = Simulation(model, clients("a", "b"), name, rounds=2, batch_size=4)
    run.run()
    server = model.get_weights()
    a, b = (run.model_for(client).get_weights() for client in "ab")
    for i, variable in enumerate(model.weights):
        is_shared = label(variable) in SHARED[name]
        assert np.array_equal(a[i], b[i]) == is_shared, label(variable)
        np.testing.assert_allclose(server[i], (a[i] + b[i]) / 2, atol=1e-6)
        assert not np.array_equal(a[i], initial[i])


def test_standalone_clients_train_as_if_alone():
    run = Simulation(compiled(), clients("a", "b", shuffle=False), "standalone", rounds=3)
    run.run()
    for seed, name in enumerate("ab"):
        alone = compiled()
        alone.fit(*data(seed), epochs=3, shuffle=False, verbose=0)
        assert_weights(run.model_for(name).get_weights(), alone.get_weights(), atol=1e-6)


def test_local_statistics_carry_over_from_round_to_round():
    norm = layers.BatchNormalization(momentum=0.5)
    run = Simulation(compiled(norm), clients("a", "b"), "silobn", rounds=3)
    run.run()
    norm = run.model_for("b").layers[0]
    np.testing.assert_allclose(norm.moving_mean.numpy(), 0.875 * data(1)[0].mean(0), atol=1e-6)


def test_a_subclassed_model_with_dict_inputs_and_sbn():
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = {"norm": SupervisedBatchNormalization(2), "top": layers.Dense(2)}
            self.offset = self.add_weight(shape=(), initializer="zeros", name="offset")

        def call(self, inputs, training=None):
            return self.parts["top"](self.parts["norm"]([inputs["x"], inputs["id"]])) + self.offset

    (x, y), model = data(0), Network()
    inputs = {"x": x, "id": np.arange(8) % 2}
    model(inputs)
    model.compile("sgd", "mse")
    names = {n: [v.name for v in Strategy(n).shared_weights(model)] for n in ("fedbn", "silobn")}
    assert names["fedbn"] == ["offset", "kernel", "bias"]
    assert names["silobn"] == ["offset", "gamma", "beta", "kernel", "bias"]
    run = Simulation(model, {"a": Client(inputs, y)}, "silobn", rounds=2)
    run.run()
    assert run.model_for("a").parts["norm"].samples_seen.numpy().tolist() == [8, 8]


def test_keys_follow_structure_not_names_or_freezing():
    def make(name):
        twins = [keras.Sequential([layers.Dense(3, name=name)]) for _ in range(2)]
        return compiled(*twins, layers.BatchNormalization(center=False))

    first, second = make("one"), make("other")
    second.layers[2].trainable = False
    assert list(Weights(first).variables) == list(Weights(second).variables) == [
        "0.Dense.0", "0.Dense.1", "1.Dense.0", "1.Dense.1",
        "2.BatchNormalization.0", "2.BatchNormalization.1", "2.BatchNormalization.2",
        "3.Dense.0", "3.Dense.1",
    ]  # fmt: skip
    assert len(Strategy("silobn").shared_weights(second)) == 7


def test_prepare_replaces_bn_and_leaves_its_argument():
    norms = [layers.BatchNormalization(epsilon=0.5, gamma_initializer="uniform") for _ in range(2)]
    model = keras.Sequential(
        [keras.Input((2, 2, 1)), layers.Conv2D(12, 2, use_bias=False), norms[0],
         layers.Flatten(), layers.Dense(48), norms[1]]
    )  # fmt: skip
    before = model.get_weights()
    grouped = Strategy("fedavg-gn", groups=5).prepare(model)
    assert [(x.groups, x.epsilon) for x in grouped.layers[1::3]] == [(4, 0.5), (3, 0.5)]
    assert_weights(grouped.layers[1].get_weights(), norms[0].get_weights()[:2])
    assert type(Strategy("fedavg-ln").prepare(model).layers[1]) is layers.LayerNormalization
    free = Strategy("fedwon").prepare(model)
    assert [type(x) for x in free.layers] == [
        WSConv2D,
        layers.Flatten,
        layers.Dense,
        layers.Identity,
    ]
    assert free.layers[0].use_bias and free.layers[0].gamma == pytest.approx(1.713, abs=1e-3)
    for name, suited in (("fedwon", free), ("fedavg-gn", grouped), ("fedbn", model)):
        assert Strategy(name).prepare(suited) is suited
    assert_weights(model.get_weights(), before)


@pytest.mark.parametrize(
    ("name", "prepared_by", "message"),
    [
        ("fedwon", "fedavg", "no batch normalization, but has 'dense'.*prepare"),
        ("fedwon", "fedavg-gn", "WSConv2D convolutions"),
        ("fedavg-gn", "fedavg-ln", "must have GroupNormalization"),
        ("fedbn", "fedwon", "must have batch normalization"),
    ],
)
def test_a_model_that_would_make_it_another_method_is_refused(name, prepared_by, message):
    model = Strategy(prepared_by).prepare(misleading())
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=message):
        Simulation(model, clients("a"), name, rounds=1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("FedAvg", {}, "one of standalone, fedavg.*'FedAvg'"),
        ("fedavg", {"mu": 1}, "takes no options. Received: mu=1"),
        ("fedprox", {"mu": -1}, "`mu` must be.*mu=-1"),
        ("fedwon", {"clipping": 0}, "`clipping` must be a positive.*clipping=0"),
        ("fixbn", {"freeze_after": 0.5}, "`freeze_after` must be a number of rounds"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(ValueError, match=message):
        Strategy(name, **options)


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.conv, self.norms = layers.Conv1D(4, 2, name="hidden"), [layers.BatchNormalization()]
        self.norms.append(layers.BatchNormalization())  # never called, so never built

    def call(self, x, training=None):
        return self.norms[0](self.conv(x), training=training)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def call(self, x, training=None):
        return self.block(x, training=training)


@pytest.mark.parametrize("is_subclassed", [False, True])
def test_prepare_reaches_into_custom_layers(is_subclassed):
    x = data(0)[0][:, :, None]
    model = Subclassed() if is_subclassed else keras.Sequential([keras.Input((3, 1)), Block()])
    model(x)
    kernel, bias = (weight.numpy() for weight in model.layers[0].conv.weights)
    convolved = x[:, :2] * kernel[0] + x[:, 1:] * kernel[1] + bias
    expected = layers.LayerNormalization()(convolved)
    assert_weights(
        *([to_numpy(y)] for y in (Strategy("fedavg-ln").prepare(model)(x), expected)), atol=1e-5
    )

    assert Strategy("fedavg-gn").prepare(model)(x).shape == (8, 2, 4)

    # Two weights standardize to plus and minus 1 / sqrt(2).
    slope = np.sign(kernel[0] - kernel[1]) * np.sqrt(1 / (1 - 1 / np.pi))
    free = Strategy("fedwon").prepare(model)
    assert_weights([to_numpy(free(x, training=True))], [(x[:, :2] - x[:, 1:]) * slope], atol=1e-5)
    assert type(model.layers[0].norms[0]) is layers.BatchNormalization


def test_fedwon_standardizes_other_convolutions_unless_told_not_to(tmp_path):
    def network(*norms):
        return compiled(layers.Reshape((3, 1)), layers.Conv1D(2, 2), *norms, layers.Flatten())

    strategy, only_2d = Strategy("fedwon"), Strategy("fedwon", all_convolutions=False)
    for model in (network(layers.BatchNormalization()), network()):
        assert type(only_2d.prepare(model).layers[1]) is layers.Conv1D
        free = strategy.prepare(model)
        assert type(free.layers[1]) is WSConv1D and strategy.prepare(free) is free
    with pytest.raises(ValueError, match=r"WSConv1D convolutions.*prepare"):
        Simulation(model, clients("a"), strategy, rounds=1)
    for rounds, each in enumerate([only_2d, "fedwon"], start=1):  # A file with Conv1D resumes.
        run = Simulation(model, clients("a"), each, rounds=rounds, checkpoint=tmp_path / "run")
        run.run()
    assert len(run.history) == 2
