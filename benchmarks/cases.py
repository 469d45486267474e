"""The measurements of one mode. `python -m benchmarks` runs each part in a process of its own."""

import json
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from benchmarks import baselines, networks, timing
from benchmarks.device import device_in_use
from benchmarks.memory import peak_bytes
from benchmarks.steps import Step, layer_step
from benchmarks.timing import medians, ratio
from keras_sbn import StrongAugmentation, SupervisedBatchNormalization, WSConv2D, convert

CONTEXTS = 20
IMAGES, TOKENS, ROWS = (128, 32, 32, 64), (256, 144, 64), (256, 512)
OTHER_SHAPES = [((32, 56, 56, 64), -1), ((64, 64, 28, 28), 1), ((64, 16, 16, 32), -1)]

Shape = tuple[int, ...]
Row = tuple[str, float]


def noise(shape: Shape) -> Any:
    return ops.convert_to_tensor(np.random.default_rng().standard_normal(shape, "float32"))


def ids(rows: int, num_contexts: int = CONTEXTS) -> np.ndarray:
    return (
        np.random.default_rng(0).permutation(max(rows, num_contexts))[:rows] % num_contexts
    ).astype("int32")


def sbn_step(x: Any, upstream: Any, mode: str, axis: int = -1, size: int = CONTEXTS) -> Step:
    layer = SupervisedBatchNormalization(size, axis=axis)
    return layer_step(layer, [x, ops.convert_to_tensor(ids(x.shape[0], size))], upstream, mode)


def against_bn(
    shape: Shape, axis: int, training: bool, peers: bool, mode: str, seconds: float
) -> Iterator[Row]:
    x, upstream = noise(shape), noise(shape) if training else None
    bn = layer_step(layers.BatchNormalization(axis), x, upstream, mode)
    title = f"{'Training' if training else 'Inference'}, {shape}" + ", channels first" * (axis == 1)
    times = medians({"bn": bn, "sbn": sbn_step(x, upstream, mode, axis)}, seconds)
    yield title, times["sbn"] / times["bn"]
    if not peers:
        return
    yield f"{title}: Keras BN in ms", times["bn"]
    others = {"copy": layer_step(baselines.Copy(), x, upstream, mode)}
    if training:
        loop = baselines.LoopOfBatchNormalization(ids(shape[0]))
        others["one BN per context"] = layer_step(loop, x, upstream, mode)
    if mode == "torch":
        others["torch's fused BN"] = baselines.torch_fused_step(x, upstream)
    times = medians({"bn": bn, **others}, seconds / 2)
    yield from ((f"{title}: {name}", times[name] / times["bn"]) for name in others)


def layer_times(mode: str, seconds: float) -> Iterator[Row]:
    shape: Shape
    for training in (True, False):
        for shape in (IMAGES, TOKENS):
            yield from against_bn(shape, -1, training, True, mode, seconds)
        for shape, axis in OTHER_SHAPES:
            yield from against_bn(shape, axis, training, False, mode, seconds / 2)


def row_times(mode: str, seconds: float) -> Iterator[Row]:
    for training in (True, False):
        yield from against_bn(ROWS, -1, training, False, mode, seconds / 2)


def many_contexts(mode: str, seconds: float) -> Iterator[Row]:
    yield from networks.many_contexts(mode, seconds)
    x, labels = np.random.default_rng(0).random((128, 16), "float32"), ids(128, 5)
    stack = [keras.Input((16,)), layers.Dense(256), layers.BatchNormalization(), layers.Dense(5)]
    steps = []
    for size in (10_000, 100):
        model = convert(keras.Sequential(stack), size)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile("sgd", loss, jit_compile=mode in ("jax", "tf-xla"))
        steps.append(partial(model.train_on_batch, [x, ids(128, 4)], labels))
    yield "A training step: K=10,000 over K=100", ratio(steps[0], steps[1], seconds / 4)


def torch_counts(mode: str, seconds: float) -> Iterator[Row]:
    from benchmarks.torch_counts import counts

    return counts()


def scaling(mode: str, seconds: float) -> Iterator[Row]:
    x, upstream = noise(IMAGES), noise(IMAGES)
    few, many = (sbn_step(x, upstream, mode, size=size) for size in (2, 1000))
    yield "K=1,000 over K=2", ratio(many, few, seconds)
    large = ops.repeat(x, 10, 0), ops.repeat(upstream, 10, 0)
    yield "Ten times the batch: time", ratio(sbn_step(*large, mode), sbn_step(x, upstream, mode), 0)
    copies = (layer_step(baselines.Copy(), *pair, mode) for pair in (large, (x, upstream)))
    yield "Ten times the batch: time of a copy", ratio(next(copies), next(copies), 0)


def whole_steps(mode: str, seconds: float) -> Iterator[Row]:
    images, labels, context = (
        np.asarray(ops.convert_to_numpy(noise((128, 32, 32, 3)))),
        ids(128, 10),
        ids(128),
    )
    bn, sbn = (baselines.cnn(size, mode in ("jax", "tf-xla")) for size in (None, CONTEXTS))
    yield (
        "CNN training step, SBN over BN",
        ratio(
            lambda: sbn.train_on_batch([images, context], labels),
            lambda: bn.train_on_batch(images, labels),
            seconds,
        ),
    )
    x, upstream = noise((64, 16, 16, 64)), noise((64, 16, 16, 64))
    ws, plain = (
        layer_step(kind(64, 3, padding="same"), x, upstream, mode)
        for kind in (WSConv2D, layers.Conv2D)
    )
    yield "WSConv2D over Conv2D", ratio(ws, plain, seconds / 2)


def augmentation(mode: str, seconds: float) -> Iterator[Row]:
    images = np.random.default_rng(0).uniform(0, 255, (192, 32, 32, 3)).astype("float32")
    model = baselines.InTraining(StrongAugmentation())
    model.compile(jit_compile=mode in ("jax", "tf-xla"))
    times = medians({"view": lambda: model.predict_on_batch(images)}, seconds / 2)
    yield "StrongAugmentation, ms a 32x32 image", times["view"] / len(images)


def memory(mode: str, method: str) -> Iterator[Row]:
    for rows in (CONTEXTS, IMAGES[0], 10 * IMAGES[0]):  # The first loads the compiler.
        x, upstream = (ops.repeat(noise((1, *IMAGES[1:])), rows, 0) for _ in range(2))
        if method == "sbn":
            step = sbn_step(x, upstream, mode)
        else:
            step = layer_step(layers.BatchNormalization(), x, upstream, mode)
        yield f"{method} {rows}", peak_bytes(step)


PARTS = {
    "epochs": networks.epochs,
    "rows": row_times,
    "contexts": many_contexts,
    "unknown": networks.unknown_row,
    "counts": torch_counts,
    "layers": layer_times,
    "scaling": scaling,
    "steps": whole_steps,
    "views": augmentation,
}


def main(mode: str, part: str, seconds: float, clock: str) -> None:
    timing.clock = getattr(time, clock)
    rows = dict(memory(mode, part) if part in ("bn", "sbn") else PARTS[part](mode, seconds))
    print(json.dumps({"device": device_in_use(), "rows": rows}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), sys.argv[4])
