import keras
import numpy as np
from numpy.testing import assert_allclose

from keras_sbn import SupervisedBatchNormalization
from keras_sbn.contexts.id_input import find_contexts
from keras_sbn.contexts.resizing import resize


def test_contexts_follow_the_list_of_rows_and_survive_saving(tmp_path):
    inputs = {"site": keras.Input((1,), name="site"), "x": keras.Input((2,), name="x")}
    layer = SupervisedBatchNormalization(3, priors=[1, 2, 5], per_context_affine=True)
    model = keras.Model(inputs, layer([inputs["x"], inputs["site"]]))
    random = np.random.default_rng(0)
    layer.set_weights([random.uniform(0.5, 2, weight.shape) for weight in layer.weights])
    contexts, x = find_contexts(model), random.normal(size=(3, 2))
    before = model.predict_on_batch(contexts.feed({"x": x}, np.array([2, 0, 2])))
    means = layer.moving_mean.numpy().copy()

    resize(contexts.layers, [2, None, 0, 2])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert contexts.size == find_contexts(loaded).size == 4
    assert_allclose(loaded.predict_on_batch(contexts.feed(x, np.array([0, 2, 3]))), before, 1e-5)
    assert_allclose(layer.moving_mean.numpy()[1], means.mean(axis=0))
    assert layer.samples_seen.numpy()[1] == 0
