"""Surgery on norms that a custom layer, a wrapper or a subclassed model calls."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers, ops
from keras.layers import BatchNormalization as BN
from keras.layers import LayerNormalization as LN

from keras_sbn import ContextModel
from keras_sbn.contexts.id_input import find_contexts
from keras_sbn.contexts.resizing import resize
from keras_sbn.graph.finding import find_layers
from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.surgery.convert import convert
from keras_sbn.surgery.fold import fold
from keras_sbn.surgery.norm_swaps import replace_batch_norm
from keras_sbn.surgery.to_norm_free import to_norm_free
from tests.running import BACKEND
from tests.surgery.holders import ByHand, Masked, Mixer, Net, Residual, Stages, register
from tests.surgery.networks import (
    IDS,
    SBN,
    Block,
    add_context,
    assert_close,
    assert_independent,
    assert_weights_equal,
    chain,
    reloaded,
    rows,
    run,
    scramble,
)
from tests.surgery.test_rewriter import TOKENS, with_context
from tests.test_export import RUNTIMES

X, Z = rows(4), rows(4, seed=1)
register(Block)


def called(model, x):
    run(model, x)
    return scramble(model), x


def containers():
    return chain(Stages(name="stages"), BN()), X


def wrapper():
    return chain(layers.TimeDistributed(BN()), shape=(2, 4)), rows(2, 4)


def several_arguments():
    a, b = keras.Input((4,)), keras.Input((4,))
    mixer = Mixer()
    first = mixer(a, b, shift=a, factor=3.0)
    return keras.Model([a, b], mixer(first["sum"], other=first["other"], shift=b)["sum"]), [X, Z]


def masks():
    tokens = keras.Input((5,), dtype="int32")
    x = Masked()(layers.Embedding(6, 4, mask_zero=True)(tokens))
    return keras.Model(tokens, layers.GlobalAveragePooling1D()(x)), TOKENS.astype("int32")


def shared_with_the_graph():
    norm = BN()
    return chain(norm, Block(norm)), X


def subclassed():
    return called(Net(), X)


def subclassed_with_a_dict():
    return called(Net(), {"a": X, "b": Z})


@register
class Doubled(keras.Model):
    def __init__(self, **kwargs):
        x = keras.Input((4,))
        super().__init__(inputs=x, outputs=BN()(layers.Dense(4)(x)), **kwargs)

    def call(self, x):
        return 2 * super().call(x)

    def get_config(self):
        return {"name": self.name}


def graph_with_its_own_call():
    return Doubled(), X


MODELS = [
    containers,
    wrapper,
    several_arguments,
    masks,
    shared_with_the_graph,
    subclassed,
    subclassed_with_a_dict,
    graph_with_its_own_call,
]


@pytest.mark.parametrize("make", MODELS)
def test_each_context_acts_as_a_bn_of_its_own_through_saving_and_folding(make, tmp_path):
    model, x = make()
    for norm in find_layers(scramble(model), BN):
        norm.momentum = 0.0
    weights, expected = model.get_weights(), run(model, x)
    converted = convert(model, 3)
    assert_independent(converted, model)
    assert not find_layers(converted, BN)
    assert_close(run(converted, with_context(x)), expected)
    assert_weights_equal(model, weights)

    trained = run(converted, with_context(x), training=True)
    loaded = reloaded(converted, tmp_path)
    assert set(find_contexts(loaded).layers) == set(find_layers(loaded, SBN))
    part = keras.tree.map_structure(lambda values: values[IDS == 1], x)
    assert_close(trained[IDS == 1], run(model, part, training=True), 1e-3)
    assert_close(run(loaded, with_context(x))[IDS == 1], run(model, part), 1e-3)

    folded = fold(loaded, 1)
    assert "keras_sbn" not in folded.to_json()
    assert_close(run(reloaded(folded, tmp_path), part), run(model, part), 1e-3)


@register
class Plain(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm = BN()

    def call(self, x):
        return self.norm(x)


def test_a_subclass_trains_compiled_as_it_does_eagerly():
    model, _ = called(Plain(), X)
    eager, compiled = (convert(model, 3, momentum=0.5) for _ in range(2))
    eager.compile("sgd", "mse", run_eagerly=True)
    compiled.compile("sgd", "mse", jit_compile=True)
    tracing_only = contextlib.nullcontext()
    if BACKEND == "torch":  # Machine code takes a minute, and has no part in passing the context.
        tracing_only = pytest.importorskip("torch").compiler.set_stance(force_backend="eager")
    with tracing_only:
        for each, ids in itertools.product((eager, compiled), (IDS, np.sort(IDS))):
            each.train_on_batch([X, ids], Z)
    assert_close(compiled.get_weights(), eager.get_weights(), 1e-4)
    assert not np.allclose(*compiled.layer.norm.moving_mean.numpy()[:2])


def test_weights_keep_paths_of_their_own(tmp_path):
    """Torch would not clear the gradient of a weight whose path another has."""
    converted = convert(subclassed()[0], 3)
    models = [converted, reloaded(converted, tmp_path)]
    blocks = [keras.Sequential([BN(name="norm")], name=name) for name in "ab"]
    for model in [*models, convert(chain(*blocks), 3)]:
        paths = [weight.path for weight in model.weights]
        assert len(set(paths)) == len(paths)


def test_the_context_reaches_an_export(tmp_path):
    x = keras.Input((4,), name="x")
    graph = scramble(convert(keras.Model(x, Plain()(Mixer()(x, x, shift=x)["sum"])), 3))
    exported = RUNTIMES[BACKEND][0 if BACKEND == "tensorflow" else -1](graph, tmp_path)
    assert_close(exported([X[:5], IDS[:5]]), run(graph, [X[:5], IDS[:5]]), 1e-4)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="writes a SavedModel")
def test_a_subclass_is_exported_with_float_ids(tmp_path):
    converted = scramble(convert(subclassed()[0], 3))
    expected = run(converted, [X, IDS])
    exported = RUNTIMES[BACKEND][0](converted, tmp_path)
    assert_close(exported([X, IDS.astype("float32")]), expected, 1e-4)


def test_two_threads_keep_their_own_contexts():
    both_inside = threading.Barrier(2, timeout=60)

    class Waiting(Residual):
        def call(self, x):
            if threading.current_thread() is not threading.main_thread():
                both_inside.wait()
            return super().call(x)

    converted = scramble(convert(chain(Waiting()), 3))
    inputs = [[X, IDS * 0], [X, IDS * 0 + 2]]
    expected = [run(converted, each) for each in inputs]
    assert not np.allclose(*expected)
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(lambda each: run(converted, each), inputs)), expected)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="needs `tf.function`")
def test_a_compiled_call_does_not_keep_its_first_context():
    import tensorflow as tf

    class Traced(Residual):
        @tf.function
        def call(self, x):
            return self.norm(x)

    converted = scramble(convert(chain(Traced()), 3))
    (norm,) = find_layers(converted, SBN)
    for k in range(2):
        assert_close(run(converted, [X, IDS * 0 + k]), run(norm, [X, IDS * 0 + k]))


def test_a_file_holds_the_layers_as_they_are_when_saved(tmp_path):
    converted = convert(chain(Residual("LayerNormalization")), 2, replace=LN)
    resize(find_contexts(converted).layers, [0, 1, None])
    loaded = reloaded(scramble(converted), tmp_path)
    assert find_contexts(loaded).size == 3
    folded = reloaded(fold(loaded, 2), tmp_path)
    assert_close(run(folded, X), run(converted, [X, IDS * 0 + 2]))


def test_a_model_that_is_not_built_yet(tmp_path):
    model = Plain()
    converted = convert(model, 3)
    y = run(converted, [X, IDS], training=True)
    assert not model.built
    assert_close(y[IDS == 2], run(model, X[IDS == 2], training=True), 1e-4)
    assert_close(run(reloaded(converted, tmp_path), [X, IDS]), run(converted, [X, IDS]))
    with pytest.raises(ValueError, match=r"not built.*'block0' \(Residual\).*Call the model"):
        convert(Net(), 3)


@pytest.mark.parametrize("make", [containers, subclassed])
def test_a_context_model_is_adapted_saved_and_folded_by_name(make, tmp_path):
    model = ContextModel(make()[0], ["ann", "bob", "cy"])
    model.set_reference(X, Z, np.array(model.contexts)[IDS])
    model.adapt(X + 3, context=7)
    loaded = reloaded(model, tmp_path)
    for name in (7, None):
        expected = run(model, [X, IDS * 0 + model.encode(name)])
        assert_close(run(fold(loaded, name), X), expected, 1e-4)
    with pytest.raises(ValueError, match="no context named 1"):
        fold(model, 1)
    with pytest.raises(ValueError, match="must be one name"):
        fold(model, ["ann", "bob"])


@register
class Idle(layers.Layer):
    """Beside `norm`, it has one that it never calls, and one that only training calls."""

    def build(self, input_shape):
        self.norm, self.shortcut, self.auxiliary = BN(), BN(), BN()
        self.norm.build(input_shape)
        self.auxiliary.build(input_shape)

    def call(self, x, training=None):
        return self.norm(self.auxiliary(x) if training else x)


def test_norms_that_inference_never_calls_are_no_obstacle(tmp_path):
    plain = scramble(chain(BN()))
    model = chain(idle := Idle())
    idle.norm.set_weights(plain.get_weights())
    expected = run(add_context(convert(plain, 3), X, verbose=0), [Z, IDS * 0 + 3])
    extended = add_context(convert(model, 3), X, verbose=0)
    assert_close(run(reloaded(fold(extended, 3), tmp_path), Z), expected, 1e-4)

    folded = []
    for network in (plain, model):
        named = ContextModel(network, ["ann"])
        named.set_reference(X, Z, "ann")
        named.adapt(X + 3, "bob")
        folded.append(run(fold(reloaded(named, tmp_path), "bob"), Z))
    assert_close(*folded, 1e-4)


def test_a_norm_that_only_a_real_call_builds_is_adapted_too():
    class Lazy(layers.Layer):
        def build(self, input_shape):
            self.norm = BN()

        def compute_output_shape(self, input_shape):
            return input_shape

        def call(self, x):
            return self.norm(x)

    outputs = []
    for last in (Lazy(), BN()):
        x = keras.Input((4,))
        named = ContextModel(keras.Model(x, last(ops.relu(BN()(x)))), ["ann"])
        named.set_reference(X, Z, "ann")
        named.adapt(X + 3, "bob")
        outputs.append(run(named, [Z, IDS * 0 + named.encode("bob")]))
    assert_close(*outputs, 1e-4)


def test_a_subclass_takes_an_assignment():
    model, _ = subclassed()
    assignment = KMeansAssignment(3)
    assignment.adapt(X, seed=0)
    converted = convert(model, 3, assignment)
    assert_close(run(converted, X), run(model, X))
    ids = run(assignment, X)
    folded = fold(scramble(converted), 1)
    assert_close(run(folded, X)[ids == 1], run(converted, X)[ids == 1])


@pytest.mark.parametrize("embed", [False, True])
@pytest.mark.parametrize("in_a_graph", [False, True])
def test_layers_placed_by_hand_are_found_and_folded(embed, in_a_graph, tmp_path):
    model, age = ByHand(embed, name="by_hand"), Z[:, :1]
    if in_a_graph:
        inputs = [keras.Input((4,)), keras.Input((), dtype="int32"), keras.Input((1,))]
        model = keras.Model(inputs, model(inputs))
    called(model, [X, IDS, age])
    if embed:
        with pytest.raises(ValueError, match="also read by: 'by_hand'"):
            find_contexts(model)
    else:
        contexts = find_contexts(model)
        assert contexts.ids is contexts.inputs[1]
        assert len(contexts.layers) == 2
    folded = reloaded(fold(model, 2), tmp_path)
    assert_close(run(folded, [X, age]), run(model, [X, IDS * 0 + 2, age]))


def test_ids_are_fed_beside_inputs_whose_keys_are_not_sorted():
    inputs = {name: keras.Input((4,), name=name) for name in "ba"}
    converted = convert(keras.Model(inputs, BN()(inputs["a"] - inputs["b"])), 3)
    fed = find_contexts(converted).feed({"b": Z, "a": X}, IDS)
    assert_close(fed, {"a": X, "b": Z, "context": IDS})


def test_frozen_flags_and_mixed_precision_are_kept_inside():
    keras.config.set_dtype_policy("mixed_float16")
    model, _ = subclassed()
    keras.config.set_dtype_policy("float32")
    model.blocks[0].trainable = False
    converted = convert(model, 3)
    assert converted.dtype_policy.name == "mixed_float16"
    assert [w.path for w in converted.trainable_weights] == [
        w.path for w in model.trainable_weights
    ]
    assert_close(run(converted, [X, IDS]), run(model, X), 2e-2)


def test_norms_are_removed_or_swapped_inside(tmp_path):
    model = chain(Residual(name="block"))
    kernel, bias = model.get_layer("block").dense.get_weights()
    y = X @ kernel + bias
    assert_close(run(reloaded(to_norm_free(model), tmp_path), X), X + np.tanh(y))
    gamma, beta, *_ = model.get_layer("block").norm.get_weights()
    y = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-3) * gamma + beta
    assert_close(run(reloaded(replace_batch_norm(model, LN), tmp_path), X), X + np.tanh(y), 1e-4)


def test_a_config_that_reads_a_removed_layer_still_loads(tmp_path):
    @register
    class Describes(Plain):
        def __init__(self, momentum=0.5, **kwargs):
            super().__init__(**kwargs)
            self.norm.momentum, self.scale = momentum, 4 * momentum

        def call(self, x):
            return self.norm(x) * self.scale

        def get_config(self):
            return {"momentum": self.norm.momentum}

    result = to_norm_free(called(Describes(0.75), X)[0])
    assert_close(run(reloaded(reloaded(result, tmp_path), tmp_path), X), 3 * X)


class ReadsWeights(Residual):
    def call(self, x):
        return self.norm(x) + ops.sum(self.norm.moving_variance)


class TestsTheClass(Residual):
    __test__ = False

    def call(self, x):
        return ops.relu(self.norm(x)) if isinstance(self.norm, BN) else self.norm(x)


class InASet(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norms = {BN(name="norm")}

    def call(self, x):
        return next(iter(self.norms))(x)


@pytest.mark.parametrize("kind", [ReadsWeights, TestsTheClass, InASet])
def test_a_norm_that_cannot_be_replaced_is_named_with_its_holder(kind):
    with pytest.raises(ValueError, match=r"(?=.*'holder')(?=.*'norm' \(BatchNormalization\))"):
        convert(chain(kind(name="holder")), 3)


def test_calls_without_a_context_are_explained():
    converted = convert(subclassed()[0], 3)
    with pytest.raises(ValueError, match=r"must be called on `\[x, context\]`"):
        run(converted, X)
    with pytest.raises(ValueError, match="'norm' gets its context from the model"):
        run(converted.get_layer("block0"), X)


class Counts:
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * 0 + 7


@pytest.mark.one_backend
def test_a_models_own_training_methods_are_used_or_refused():
    class Guide(Counts, keras.Model):
        pass

    class WithState(Counts, keras.Model):
        def __init__(self, *args):
            super().__init__(*args)

    class Subclassed(Counts, Plain):
        pass

    x = keras.Input((4,))
    converted = convert(Guide(x, BN()(x)), 3)
    converted.compile("sgd", "mse")
    assert converted.train_on_batch([X, IDS], Z) == 7
    assert "Guide" not in fold(converted, 0).to_json()
    with pytest.raises(ValueError, match="has its own `compute_loss`"):
        convert(WithState(x, BN()(x)), 3)
    model, _ = called(Subclassed(), X)
    converted = convert(model, 3)
    assert_close(run(converted, [X, IDS]), run(model, X))
    with pytest.raises(ValueError, match="has its own `compute_loss`"):
        converted.compile("sgd", "mse")


class TimeMajor(layers.Layer):
    def build(self, input_shape):
        self.norm = BN(name="norm")

    def call(self, x):
        return ops.swapaxes(self.norm(ops.swapaxes(x, 0, 1)), 0, 1)


@pytest.mark.parametrize("batch_shape", [(None, None, 4), (12, 12, 4)])
def test_a_norm_behind_a_moved_batch_axis_is_refused(batch_shape):
    x = keras.Input(batch_shape=batch_shape)
    swapped = ops.swapaxes(x, 0, 1)
    for y in (BN(name="norm")(swapped), TimeMajor()(x)):
        with pytest.raises(ValueError, match=r"'norm'.* is not the batch axis"):
            convert(keras.Model(x, y), 3)
    model, values = scramble(keras.Model(x, BN()(ops.swapaxes(swapped, 0, 1)))), rows(12, 4)
    assert_close(run(convert(model, 3), [values, IDS]), run(model, values))


@pytest.mark.one_backend
def test_a_norm_that_no_call_has_made_yet_is_not_missed():
    class Later(layers.Layer):
        def __init__(self, is_used):
            super().__init__()
            self.block, self.is_used = Residual(name="late"), is_used

        def build(self, input_shape):
            pass

        def compute_output_shape(self, input_shape):
            return input_shape

        def call(self, x):
            return self.block(x) if self.is_used else x

    with pytest.raises(ValueError, match=r"not built.*'late'"):
        convert(chain(BN(), Later(True)), 3)
    assert len(find_layers(convert(chain(BN(), Later(False)), 3), SBN)) == 1


def test_a_norm_in_a_recurrent_cell_predicts_as_before():
    class Cell(layers.Layer):
        state_size = 4

        def build(self, input_shape):
            self.norm = BN()
            self.norm.build(input_shape)

        def call(self, x, states):
            y = ops.tanh(self.norm(x) + states[0])
            return y, [y]

    model, x = chain(layers.RNN(Cell()), shape=(3, 4)), rows(3, 4)
    assert_close(run(convert(model, 3), [x, IDS]), run(model, x))


@pytest.mark.skipif(BACKEND != "torch", reason="training such a layer raises on the others")
def test_a_recomputed_norm_gets_the_context_of_its_own_call():
    class Recomputed(Residual):
        def call(self, x, training=None):
            return x + ops.tanh(
                keras.remat(lambda y: self.norm(y, training=training))(self.dense(x))
            )

    weights = []
    for kind in (Residual, Recomputed):
        keras.utils.set_random_seed(0)
        block = convert(chain(kind()), 3)
        x, first, second = keras.Input((4,)), *(keras.Input((), dtype="int32") for _ in "ab")
        model = keras.Model([x, first, second], block([block([x, first]), second]))
        model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=False)
        model.train_on_batch([X, IDS, np.sort(IDS)], Z)
        weights.append([weight.numpy() for weight in model.trainable_weights])
    assert_close(*weights, 1e-4)


@pytest.mark.one_backend
def test_a_norm_that_is_also_held_under_its_automatic_name_reloads(tmp_path):
    @register
    class Named(layers.Layer):
        def build(self, input_shape):
            self.all_norms = [BN()]
            self.all_norms[0].build(input_shape)
            setattr(self, self.all_norms[0].name, self.all_norms[0])

        def call(self, x):
            return self.all_norms[0](x)

    converted = scramble(convert(chain(Named()), 3))
    assert_close(run(reloaded(converted, tmp_path), [X, IDS]), run(converted, [X, IDS]))
