"""One process of a training job with two replicas: `python -m ... FOLDER RANK COUNT PORT`."""

import json
import sys
from pathlib import Path

import keras
import numpy as np

from keras_sbn.callbacks.kmeans_contexts import KMeansContexts
from keras_sbn.callbacks.recalibrate import Recalibrate
from keras_sbn.layers.kmeans_assignment import KMeansAssignment
from keras_sbn.layers.sbn.layer import SupervisedBatchNormalization
from tests.blobs import blobs
from tests.replicas import join, local_copies

X, LABELS = blobs((300, 120, 92))


def fit(data, **options):
    inputs = keras.Input((4,))
    assignment, norm = KMeansAssignment(3), SupervisedBatchNormalization(3)
    # An embedding that changes nothing, so that the features depend on a distributed weight.
    features = keras.layers.Dense(4, kernel_initializer="identity", trainable=False)(inputs)
    model = keras.Model(inputs, norm([inputs, assignment(features)]))
    model.compile("sgd", "mse")
    error = None
    try:
        model.fit(X[::16], X[::16], verbose=0, callbacks=[KMeansContexts(data, **options)])
    except (ValueError, RuntimeError) as caught:
        error = str(caught)
    weights = (*assignment.weights, norm.priors, norm.samples_seen)
    return {"error": error, **{weight.name: local_copies(weight) for weight in weights}}


def recalibrated(shard, ids):
    """Trains and recalibrates two layers in a row."""
    inputs = [keras.Input((4,)), keras.Input((), dtype="int32")]
    first, second = (SupervisedBatchNormalization(3, prior_scaling=False) for _ in range(2))
    model = keras.Model(inputs, second([keras.ops.tanh(first(inputs)), inputs[1]]))
    model.compile("sgd", "mse")
    error = None
    try:
        # The shorter shard is one batch, which is kept; the longer one is read again.
        callback = Recalibrate([shard, ids], batch_size=172, cache_bytes=0)
        model.fit([X[::16], LABELS[::16]], X[::16], verbose=0, callbacks=[callback])
    except (ValueError, RuntimeError) as caught:
        error = str(caught)
    return {
        "error": error,
        **{weight.name: local_copies(weight) for weight in second.weights},
        "first": [local_copies(weight)[0] for weight in (first.gamma, first.beta)],
    }


def main(folder, rank, count, port):
    # The shards differ in length, and neither holds every cluster.
    shard = np.split(X, [340])[rank] if count > 1 else X
    ids = np.split(LABELS, [340])[rank] if count > 1 else LABELS
    np.random.seed(rank)
    with join(folder, rank, count, port):
        results = {
            "nan": fit(shard * np.nan if rank == count - 1 else shard),
            "few": fit(np.zeros_like(shard)),
            "whole": fit(shard),
            "bad id": recalibrated(shard, np.append(ids[:-1], 7 if rank == 0 else 0)),
            "recalibrated": recalibrated(shard, ids),
        }
        layer = KMeansAssignment(3)
        layer.adapt(shard, sample_size=128)
        results["sampled"] = {weight.name: local_copies(weight) for weight in layer.weights}
    (folder / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
