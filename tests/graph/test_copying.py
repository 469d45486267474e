"""A copy behaves as its original, whatever its config says, and shares no state with it."""

import dataclasses
import functools
import threading
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.layers import BatchNormalization as BN

from keras_sbn.graph.copying import copy_model
from keras_sbn.surgery.convert import convert
from tests.running import BACKEND
from tests.surgery.holders import ByHand, register
from tests.surgery.networks import (
    IDS,
    assert_close,
    assert_independent,
    assert_weights_equal,
    chain,
    reloaded,
    rows,
    run,
    scramble,
)

X = rows(4)
TIED, GAIN = None, 1.0


class Scaled(layers.Dense):
    def __init__(self, units, factor=1.0, **kwargs):
        super().__init__(units, **kwargs)
        self.factor = factor

    def call(self, x):
        return super().call(x) * self.factor


class WithoutKwargs(layers.Layer):
    def __init__(self, width):
        super().__init__()
        self.shift = self.add_weight(shape=(width,), initializer="random_normal")

    def call(self, x):
        return x + self.shift

    def get_config(self):
        return {}


@dataclasses.dataclass(slots=True)
class Helper:
    layer: layers.Layer

    def __call__(self, x):
        return self.layer(x)


class Indirect(layers.Layer):
    """Calls its layer through whatever `reach` makes of it."""

    def __init__(self, reach):
        super().__init__()
        self.dense = layers.Dense(4)
        self.lock = threading.Lock()
        self.apply_dense = reach(self.dense)

    def call(self, x):
        return self.apply_dense(x)


def through_a_weak_reference(dense):
    reference = weakref.ref(dense)
    return lambda x: reference()(x)


def changed_afterwards():
    layer = layers.Rescaling(1.0)
    layer.scale = np.arange(4, dtype="float32")
    dense = layers.Dense(4)
    dense.call = lambda x: 3 * layers.Dense.call(dense, x)
    return [layer, dense]


class Transposed(layers.Layer):
    def call(self, x):
        return ops.matmul(x, ops.transpose(TIED.kernel))


def tied_through_a_global():
    global TIED
    TIED = layers.Dense(4)
    return [TIED, layers.Lambda(lambda x: ops.matmul(x, TIED.kernel)), Transposed()]


def torch_module():
    torch = pytest.importorskip("torch")
    if BACKEND != "torch":
        pytest.skip("needs the torch backend")
    return [
        layers.TorchModuleWrapper(
            torch.nn.Sequential(torch.nn.Linear(4, 4)), output_shape=(None, 4)
        )
    ]


STACKS = {
    "config lacks an argument": lambda: [Scaled(4, factor=5.0)],
    "no kwargs": lambda: [WithoutKwargs(4)],
    "changed afterwards": changed_afterwards,
    "closure": lambda: [Indirect(lambda dense: lambda x: dense(x))],
    "partial": lambda: [Indirect(lambda dense: functools.partial(dense.__call__))],
    "helper object": lambda: [Indirect(Helper)],
    "weak reference": lambda: [Indirect(through_a_weak_reference)],
    "global": tied_through_a_global,
    "torch module": torch_module,
}


@pytest.mark.parametrize("kind", STACKS)
def test_a_copy_predicts_as_the_original_did_after_that_has_changed(kind):
    model = chain(*STACKS[kind](), BN())
    expected = run(model, X)
    copy, converted = copy_model(model), convert(model, 3)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    assert not np.allclose(run(model, X), expected)
    assert_close(run(copy, X), expected)
    assert_close(run(converted, [X, IDS]), expected)


def test_a_copy_reads_the_globals_of_a_script_as_they_are_now(monkeypatch):
    class Amplified(layers.Layer):
        def call(self, x):
            return GAIN * ops.matmul(x, TIED.kernel)

    model = chain(tied_through_a_global()[0], Amplified())
    expected, copy = run(model, X), copy_model(model)
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert_close(run(copy, X), 3 * expected)


def test_weights_that_a_copy_builds_later_are_its_own():
    model = Indirect(Helper)
    copy = copy_model(model)
    run(copy, X)
    assert (len(copy.weights), len(model.weights)) == (2, 0)


def test_a_layer_held_in_what_cannot_be_copied_is_named():
    def in_a_generator(dense):
        held = (layer for layer in [dense] * 99)
        return lambda x: next(held)(x)

    with pytest.raises(ValueError, match=r"\(Indirect\) cannot be copied.*`generator`"):
        convert(chain(Indirect(in_a_generator), BN()), 3)


def test_a_trained_subclass_is_copied_uncompiled_and_trains_by_itself(tmp_path):
    model, inputs = ByHand(), [X, IDS, X[:, :1]]
    model.compile("sgd", "mse", metrics=["mae"], jit_compile=False)
    model.fit(inputs, X, verbose=0)
    weights, copy = model.get_weights(), copy_model(model)
    assert type(copy) is ByHand
    assert not copy.compiled
    assert_independent(copy, model)
    assert_close(run(reloaded(copy, tmp_path), inputs), run(model, inputs))

    copy.compile("sgd", "mse", jit_compile=False)
    copy.fit(inputs, X, epochs=2, shuffle=False, verbose=0)
    assert_weights_equal(model, weights)
    model.fit(inputs, X, epochs=2, shuffle=False, verbose=0)
    assert_close(copy.get_weights(), model.get_weights())


@register
class Backbone(keras.Model):
    """Loads through its constructor, so the config of `Scaled` has never mattered."""

    def __init__(self, **kwargs):
        x = keras.Input((4,))
        features = BN(name="norm")(Scaled(4, factor=5.0)(x))
        super().__init__(inputs=x, outputs=[features, layers.ReLU(name="relu")(features)], **kwargs)
        self.features = features

    def get_config(self):
        return {"name": self.name}


def test_a_graph_that_loads_through_its_constructor_still_does(tmp_path):
    model = scramble(Backbone())
    expected, copy = run(model, X), copy_model(model)
    assert copy.features is copy.outputs[0]
    assert_close(run(reloaded(copy, tmp_path), X), expected)
    converted = convert(model, 3)
    assert converted.output_names == ["norm", "relu"]
    assert_close(run(reloaded(converted, tmp_path), [X, IDS]), expected)


def test_fresh_weights_are_drawn_anew_unless_frozen():
    frozen = layers.Dense(4, trainable=False, name="frozen")
    model = chain(Indirect(Helper), WithoutKwargs(4), layers.Dropout(0.5), frozen)
    copy = copy_model(model, fresh=True)
    kept = [
        np.array_equal(a, b) for a, b in zip(*(m.get_weights() for m in (model, copy)), strict=True)
    ]
    assert kept == [False, False, False, True, True]
    assert not copy.weights[1].numpy().any()
    assert not np.array_equal(*(m.layers[3].seed_generator.state.numpy() for m in (model, copy)))
