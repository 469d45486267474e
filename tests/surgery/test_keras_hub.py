"""keras-hub's image models, small and with random weights. It imports on Keras 3.15 only."""

import keras
import numpy as np
import pytest
from keras.layers import BatchNormalization as BN
from keras.layers import LayerNormalization as LN

from keras_sbn import WSConv2D, convert, fold, to_norm_free
from keras_sbn.graph.finding import find_layers
from tests.surgery.networks import (
    IDS,
    SBN,
    add_context,
    assert_close,
    recalibrate,
    reloaded,
    rows,
    run,
    scramble,
)

keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)

SHAPE = (16, 16, 3)
IMAGES = rows(*SHAPE)


def resnet():
    return keras_hub.models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64],
        stackwise_num_blocks=[1],
        stackwise_num_strides=[1],
        block_type="basic_block",
        image_shape=SHAPE,
    )


def mobilenet():
    return keras_hub.models.MobileNetBackbone(
        stackwise_expansion=[[8]],
        stackwise_num_blocks=[1],
        stackwise_num_filters=[[8]],
        stackwise_kernel_size=[[3]],
        stackwise_num_strides=[[1]],
        stackwise_se_ratio=[[0.25]],
        stackwise_activation=[["hard_swish"]],
        stackwise_padding=[[1]],
        input_num_filters=8,
        output_num_filters=8,
        depthwise_filters=8,
        depthwise_stride=2,
        depthwise_residual=False,
        squeeze_and_excite=0.5,
        last_layer_filter=8,
        image_shape=SHAPE,
    )


def vit():
    return keras_hub.models.ViTBackbone(
        image_shape=SHAPE, patch_size=8, num_layers=2, num_heads=2, hidden_dim=4, mlp_dim=4
    )


def classifier(backbone, **arguments):
    return scramble(TASKS[backbone](backbone(), 3, **arguments))


TASKS = {
    resnet: keras_hub.models.ResNetImageClassifier,
    mobilenet: keras_hub.models.MobileNetImageClassifier,
    vit: keras_hub.models.ViTImageClassifier,
}


@pytest.mark.parametrize("backbone", TASKS)
def test_a_classifier_is_converted_trained_saved_extended_and_folded(backbone, tmp_path):
    model, kind = classifier(backbone), LN if backbone is vit else BN
    converted = convert(model, 3, replace=kind)
    assert not find_layers(converted, kind)
    assert len(find_layers(converted, SBN)) == len(find_layers(model, kind))
    if kind is BN:
        assert_close(run(converted, [IMAGES, IDS]), run(model, IMAGES), 1e-4)

    converted.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    converted.fit([IMAGES, IDS], IDS, verbose=0)
    recalibrate(converted, [IMAGES, IDS], verbose=0)
    extended = add_context(reloaded(converted, tmp_path), IMAGES[IDS == 1], verbose=0)
    # The new context has the rows of context 1, and so its statistics.
    folded = reloaded(fold(extended, 3), tmp_path)
    assert_close(run(folded, IMAGES), run(converted, [IMAGES, IDS * 0 + 1]), 1e-3)


def test_a_bare_backbone_loses_its_norms(tmp_path):
    model = mobilenet()
    result = to_norm_free(model)
    assert len(find_layers(result, WSConv2D)) == len(find_layers(model, keras.layers.Conv2D))
    assert not find_layers(result, BN)
    assert_close(run(reloaded(result, tmp_path), IMAGES), run(result, IMAGES))


def test_a_task_keeps_its_preprocessor(tmp_path):
    converter = keras_hub.layers.ResNetImageConverter(
        image_size=SHAPE[:2], scale=[0.01, 0.02, 0.03], offset=-1.0
    )
    model = classifier(
        resnet, preprocessor=keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    )
    photos = np.abs(rows(20, 24, 3)) * 80
    expected = model.predict(photos, verbose=0)
    converted = reloaded(convert(model, 3), tmp_path)
    assert_close(converted.predict([photos, IDS], verbose=0), expected, 1e-4)
    assert_close(run(fold(converted, 0), photos), expected, 1e-4)


def test_a_preprocessor_that_may_change_the_labels_is_named():
    class Relabel(keras_hub.models.ImageClassifierPreprocessor):
        def call(self, x, y=None, sample_weight=None):
            return x, y + 1

    with pytest.raises(ValueError, match=r"preprocessor 'mine' \(Relabel\).*apply it to the data"):
        convert(classifier(resnet, preprocessor=Relabel(name="mine")), 3)
