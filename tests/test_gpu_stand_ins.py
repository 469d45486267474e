"""Checks that need no GPU, of what would go wrong on one."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_sbn
from tests.running import only_on

X = np.random.default_rng(0).random((6, 4, 4, 3), "float32")
IDS = np.arange(6, dtype="int32") % 2


class Subclassed(keras.Model):
    """Unlike a Functional model, it does not move its inputs."""

    def __init__(self):
        super().__init__()
        self.dense, self.norm = layers.Dense(4), keras_sbn.SupervisedBatchNormalization(2)

    def call(self, inputs, training=None):
        return self.norm([self.dense(inputs[0]), inputs[1]], training=training)


def adamatch():
    network = keras.Sequential([keras.Input(X.shape[1:]), layers.Flatten(), layers.Dense(2)])
    return keras_sbn.AdaMatch(network, 10, interpolate=False)


def sbn():
    return keras_sbn.SupervisedBatchNormalization(2)


HOST_CASES = {
    "subclassed": (Subclassed, [X, IDS.astype("int64")]),
    "sbn": (sbn, [X, IDS]),
    "sbn, memberships": (sbn, [X[:, 0, 0], np.eye(2, dtype="float32")[IDS]]),
    "sbn, unknown": (sbn, [X, None]),
    "adamatch": (adamatch, {"labelled": X, "unlabelled": X, "from_target": IDS > 0}),
    "strong": (keras_sbn.StrongAugmentation, X),
    "shift": (keras_sbn.RandomShift, X),
    "mode": (lambda: keras_sbn.ModeNormalization(2), X),
    "mixture": (lambda: keras_sbn.MixtureNormalization(2), X),
    "ws": (lambda: keras_sbn.WSConv2D(2, 3), X),
    "kmeans": (lambda: keras_sbn.KMeansAssignment(2), X),
}


@only_on("torch")
@pytest.mark.parametrize("name", HOST_CASES)
def test_host_tensors_are_moved_to_the_weights_device(name):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class AsOnCuda(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tensors = [t for t in keras.tree.flatten([args, kwargs]) if torch.is_tensor(t)]
            devices = {t.device.type for t in tensors if t.ndim}
            assert len(devices) <= 1 or function is torch.ops.aten.copy_.default, function
            return function(*args, **(kwargs or {}))

    make, arrays = HOST_CASES[name]
    inputs = keras.tree.map_structure(lambda x: x if x is None else torch.from_numpy(x), arrays)
    options = [{"training": True}, {"training": False}]
    if name in ("sbn", "mode"):
        options.append({"training": True, "mask": torch.from_numpy(X[..., 0] > 0.2)})
    with keras.device("meta"):
        layer = make()
        layer(arrays)
        for keywords in options:
            with AsOnCuda():
                assert all(y.is_meta for y in keras.tree.flatten(layer(inputs, **keywords)))


def every_layer():
    images, context = keras.Input(X.shape[1:]), keras.Input((), dtype="int32")
    clusters = keras_sbn.KMeansAssignment(2)
    x = keras_sbn.StrongAugmentation()(keras_sbn.RandomShift(1)(images))
    x = sbn()([keras_sbn.WSConv2D(2, 3)(x), clusters(images)])
    x = keras_sbn.MixtureNormalization(2)(keras_sbn.ModeNormalization(2)(x))
    x = keras_sbn.SupervisedBatchNormalization(2000)([layers.Flatten()(x), context])
    model = keras.Model([images, context], x)
    clusters.adapt(X, seed=0)
    return model


@only_on("jax")
def test_a_training_step_lowers_for_cuda_without_the_host():
    import jax

    model = every_layer()

    def loss(weights, state, inputs):
        y, after = model.stateless_call(weights, state, inputs, training=True)
        return ops.sum(y**3), after

    groups = model.trainable_variables, model.non_trainable_variables
    values = [[variable.value for variable in group] for group in groups]
    step = jax.jit(jax.value_and_grad(loss, has_aux=True))
    program = jax.export.export(step, platforms=["cuda"])(*values, [X, IDS]).mlir_module()
    assert "scatter" in program
    assert "callback" not in program


@only_on("tensorflow")
def test_every_op_of_a_training_step_has_a_gpu_kernel():
    import tensorflow as tf
    from tensorflow.python.framework import kernels

    model = every_layer()
    model.compile(keras_sbn.AdaptiveGradientClipping(keras.optimizers.SGD()), "mse")
    model.optimizer.build(model.trainable_variables)
    specs = [tf.TensorSpec((None, *X.shape[1:])), tf.TensorSpec((None,), "int32")]
    step = tf.function(model.train_step).get_concrete_function((specs, tf.TensorSpec((None, 8))))
    graph = step.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    used = {node.op for node in nodes} - {"Placeholder"}
    assert "ScatterNd" in used

    def lacking(*devices):
        registered = {op: kernels.get_registered_kernels_for_op(op).kernel for op in used}
        return {op for op in used if not any(k.device_type in devices for k in registered[op])}

    tf.function(tf.sin, jit_compile=True)(1.0)  # XLA registers its kernels on first use.
    if not tf.test.is_built_with_cuda():
        pytest.skip("this build of TensorFlow has no GPU kernels")
    assert lacking("XLA_GPU_JIT") <= {"DisableCopyOnRead"}  # A trace for XLA has none.
    assert not lacking("GPU", "DEFAULT")
    # TensorFlow keeps int32 variables on the host, where XLA on a GPU cannot reach them.
    assert "int32" not in {v.dtype for v in [*model.variables, *model.optimizer.variables]}
