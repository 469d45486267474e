"""What adapting does to a frozen, pretrained ResNet18 on each domain of Office-Caltech-10.

    python -m benchmarks.frozen_backbone --data DATA

A logistic regression is trained on the features of three domains. The model is adapted on 128
images of the fourth, or half of them if it is small, and scored on up to 400 others. It needs
huggingface_hub and safetensors, and downloads the weights of timm/resnet18.a1_in1k.
"""

import argparse
import itertools
import os
from pathlib import Path

import keras
import numpy as np
from keras import layers
from sklearn.linear_model import LogisticRegression

import keras_sbn

ROWS, MOST_SCORED = 128, 400
COLUMNS = ("BN", "no labels", "5 labels", "one class")


def resnet18(shape: tuple[int, ...]) -> keras.Model:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    saved = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def unit(x: keras.KerasTensor, conv: str, norm: str, stride: int = 1) -> keras.KerasTensor:
        kernel = saved[f"{conv}.weight"].transpose(2, 3, 1, 0).copy()
        size, _, _, filters = kernel.shape
        steps = layers.Conv2D(filters, size, stride, use_bias=False)
        normalize = layers.BatchNormalization(epsilon=1e-5)
        x = normalize(steps(layers.ZeroPadding2D(size // 2)(x)))
        steps.kernel.assign(kernel)
        keys = "weight", "bias", "running_mean", "running_var"
        normalize.set_weights([saved[f"{norm}.{key}"] for key in keys])
        return x

    images = keras.Input(shape)
    x = layers.ZeroPadding2D(1)(layers.ReLU()(unit(images, "conv1", "bn1", 2)))
    x = layers.MaxPooling2D(3, 2)(x)
    for block in (f"layer{i}.{j}" for i, j in itertools.product((1, 2, 3, 4), (0, 1))):
        shrinks = f"{block}.downsample.0.weight" in saved
        branch = layers.ReLU()(unit(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
        if shrinks:
            x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = layers.ReLU()(x + unit(branch, f"{block}.conv2", f"{block}.bn2"))
    return keras.Model(images, layers.GlobalAveragePooling2D()(x))


def with_head(backbone: keras.Model, features: np.ndarray, y: np.ndarray) -> keras.Model:
    fitted = LogisticRegression(max_iter=2000).fit(features, y)
    head = layers.Dense(len(fitted.classes_))
    network = keras.Model(backbone.input, head(backbone.output))
    head.set_weights([fitted.coef_.T, fitted.intercept_])
    return network


def accuracy(logits: np.ndarray, y: np.ndarray) -> float:
    return 100 * float(np.mean(logits.argmax(axis=1) == y))


def score(model: keras_sbn.ContextModel, x: np.ndarray, y: np.ndarray, seed: int) -> list[float]:
    """The accuracies of `COLUMNS` on one domain."""
    random = np.random.default_rng(seed)
    given, rest = np.split(random.permutation(len(y)), [min(ROWS, len(y) // 2)])
    rest = rest[:MOST_SCORED]
    logits = [model.predict(x[rest], verbose=0)]
    five = np.concatenate([given[y[given] == label][:5] for label in np.unique(y)])
    for rows, labels in (given, None), (five, y[five]), (given[y[given] == y[given[0]]], None):
        model.adapt(x[rows], context="new", y=labels)
        logits.append(model.predict(x[rest], context="new", verbose=0))
    return [accuracy(each, y[rest]) for each in logits]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    folder = os.environ.get("KERAS_SBN_DATA")
    parser.add_argument("--data", type=Path, default=folder, required=not folder)
    parser.add_argument("--seeds", type=int, default=2, help="draws of the rows: %(default)s")
    args = parser.parse_args(argv)
    with np.load(args.data / "office_caltech10.npz") as file:
        x, y, ids = (
            np.concatenate([file[f"{key}_train"], file[f"{key}_test"]])
            for key in ("x", "y", "context")
        )
        names = file["context_names"]
    x = ((x / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype("float32")
    backbone = resnet18(x.shape[1:])
    backbone.trainable = False
    features = backbone.predict(x, verbose=0)

    print(f"{'':<10}", *(f"{column:>17}" for column in COLUMNS))
    table = []
    for k, name in enumerate(names):
        known = ids != k
        model = keras_sbn.ContextModel(with_head(backbone, features[known], y[known]), range(4))
        model.set_reference(x[known], y[known], context=ids[known])
        table.append(np.mean([score(model, x[~known], y[~known], s) for s in range(args.seeds)], 0))
        print(f"{name:<10}", *(f"{value:17.1f}" for value in table[-1]), flush=True)
    print(f"{'mean':<10}", *(f"{value:17.1f}" for value in np.mean(table, axis=0)))


if __name__ == "__main__":
    main()
