import keras
import numpy as np
import pytest
from scipy import ndimage

from keras_sbn import RandomShift, StrongAugmentation, fold
from keras_sbn.layers.augmentation.operations import NUM_DRAWS, strong_view
from tests.running import COMPILED, in_mode, only_on, to_numpy, to_tensors

NONE = dict.fromkeys(["geometry", "clutter", "blur", "color", "invert", "cutout"], 0.0)
IMAGES = np.random.default_rng(0).uniform(0, 255, (40, 10, 12, 3)).astype("float32")


def only(images=IMAGES, **rates):
    return to_numpy(StrongAugmentation(**{**NONE, **rates}, value_range=(0, 255))(images))


@pytest.mark.parametrize("kind", [RandomShift, StrongAugmentation])
def test_draws_differ_by_sample_and_by_compiled_step(kind):
    layer, copies = kind(), np.repeat(IMAGES[:1], 16, axis=0)
    layer.build(copies.shape)
    if COMPILED == "jit":
        compiled = in_mode(
            lambda state, x: layer.stateless_call([], state, x, training=True), "jit"
        )
        first, state = compiled([v.value for v in layer.non_trainable_variables], copies)
        second, _ = compiled(state, copies)
    else:
        compiled = in_mode(lambda x: layer(x, training=True), COMPILED)
        first, second = (compiled(to_tensors(copies)) for _ in range(2))
    first, second = to_numpy([first, second])
    assert first.shape == copies.shape and len(np.unique(first, axis=0)) > 8
    assert not np.allclose(first, second)
    assert copies.min() - 1e-3 <= first.min() and first.max() <= copies.max() + 1e-3


@only_on("tensorflow")
def test_a_graph_with_free_sizes():
    import tensorflow as tf

    views = RandomShift(), StrongAugmentation(**{**NONE, "invert": 1}, value_range=(0, 255))
    signature = [tf.TensorSpec((None, None, None, 3))]
    graph = tf.function(lambda x: views[1](views[0](x)), input_signature=signature)
    np.testing.assert_allclose(graph(np.full((2, 5, 7, 3), 55, "float32")), 200, atol=0.01)


@pytest.mark.one_backend
def test_a_shift_is_a_crop_of_the_reflected_image():
    padded = np.pad(IMAGES, [(0, 0), (2, 2), (2, 2), (0, 0)], "reflect")
    found = [
        (i, j)
        for image, source in zip(to_numpy(RandomShift(2)(IMAGES)), padded, strict=True)
        for i, j in np.ndindex(5, 5)
        if np.array_equal(image, source[i : i + 10, j : j + 12])
    ]
    assert len(found) == len(IMAGES) and set(np.ravel(found)) == set(range(5))


@pytest.mark.one_backend
def test_the_warp_and_the_blur_are_scipys():
    image = IMAGES[:1, :, :, :1] / 255
    draws = np.full((1, NUM_DRAWS), 0.5, "float32")
    draws[0, 1:7] = 1, 0.5, 0.6, 0.2 / 0.65, 0.5, 0.5  # 15 degrees, and nothing else
    square = image[:, :, :10]
    turned = to_numpy(strong_view(*to_tensors([square, draws]), {**NONE, "geometry": 1}))
    expected = ndimage.rotate(square, 15, (1, 2), reshape=False, order=1, mode="mirror")
    np.testing.assert_allclose(turned, expected, atol=1e-4)
    blurred = to_numpy(strong_view(*to_tensors([image, draws]), {**NONE, "blur": 1}))
    mean = ndimage.uniform_filter(image, (1, 3, 3, 1), mode="nearest")
    np.testing.assert_allclose(blurred, 0.6 * image + 0.4 * mean, atol=1e-4)


@pytest.mark.one_backend
def test_each_operation_alone():
    np.testing.assert_allclose(only(), IMAGES, atol=0.01)
    inverted = np.isclose(only(invert=0.5), 255 - IMAGES, atol=0.01).all((1, 2, 3))
    assert 10 < inverted.sum() < 30
    painted = ~np.isclose(only(cutout=1), IMAGES, atol=0.01).all(3)
    assert painted.mean() > 0 and painted.mean((1, 2)).max() <= 0.4 * 5 / 12
    grey = np.repeat(IMAGES[..., :1], 3, axis=3)
    assert (np.ptp(only(grey, color=1).mean((1, 2)), axis=1) > 0.1).all()
    flat = np.arange(40, dtype="float32")[:, None, None, None] + 0 * IMAGES
    cluttered = only(flat, clutter=1)[1:-1, 0, [0, 6, -1], 0]
    np.testing.assert_allclose(cluttered - flat[1:-1, 0, :3, 0], [[-1, 0, 1]] * 38, atol=1e-3)


@pytest.mark.one_backend
def test_the_range_of_values_and_the_layout_do_not_matter():
    def view(images, **options):
        return to_numpy(StrongAugmentation(seed=3, **options)(images))

    expected = view(IMAGES)
    np.testing.assert_allclose((view(IMAGES / 127.5 - 1) + 1) * 127.5, expected, atol=0.01)
    first = view(IMAGES.transpose(0, 3, 1, 2), data_format="channels_first")
    np.testing.assert_allclose(first.transpose(0, 2, 3, 1), expected, atol=0.01)
    assert (view(np.full((2, 4, 4, 1), 7, "uint8")) == 7).all()


@pytest.mark.one_backend
def test_in_a_model_it_folds_and_rests_at_inference():
    parts = [RandomShift(3), StrongAugmentation(invert=0.1, value_range=(0, 255))]
    model = keras.Sequential([keras.Input((None, None, 3)), *parts, keras.layers.Rescaling(2.0)])
    for copy in (model, fold(model)):
        np.testing.assert_array_equal(copy.predict(IMAGES, verbose=0), 2 * IMAGES)
    assert not np.allclose(to_numpy(model(IMAGES, training=True)), 2 * IMAGES)


@pytest.mark.one_backend
def test_bad_input():
    for action, message in [
        (lambda: StrongAugmentation(invert=2), "invert=2"),
        (lambda: StrongAugmentation(value_range=(1, 0)), "value_range"),
        (lambda: RandomShift(-1), "max_shift=-1"),
        (lambda: RandomShift()(np.zeros((2, 5))), r"rank 4.*\(2, 5\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()
