"""One process of a job with two replicas: `python -m ... FOLDER RANK COUNT PORT`."""

import json
import sys
from pathlib import Path

import keras
import numpy as np

from keras_sbn import SupervisedBatchNormalization
from tests.layers.sbn.cases import ids, normal
from tests.replicas import join, local_copies

X, TARGET = normal((8, 2, 3)) + np.arange(8, dtype="float32")[:, None, None], normal((8, 2), 1)
# Each half is a replica's. Context 1 has a row on each, and 3 is on neither.
IDS = [
    ids(0, 0, 0, 1, 1, 2, 2, 2),
    ids(0, -1, 0, 1, 1, 0, 2, 2),  # Only one replica takes the branch for unknown rows.
    ids(-1, -1, -1, -1, 0, 0, 1, 1),
]
SOFT = [np.random.default_rng(0).dirichlet(np.ones(4), 8).astype("float32")]


def train(contexts, rows=slice(None)):
    """A channels-first layer and a rank 2 one, behind a weight that needs their gradients."""
    x, context = (
        keras.Input((2, 3)),
        keras.Input(contexts[0].shape[1:], dtype=contexts[0].dtype.name),
    )
    y = keras.layers.Dense(3, kernel_initializer=keras.initializers.GlorotUniform(seed=0))(x)
    y = SupervisedBatchNormalization(4, axis=1, momentum=0.5)([y, context])
    y = keras.ops.mean(keras.ops.tanh(y), axis=2)
    y = SupervisedBatchNormalization(4, momentum=0.5, epsilon=0.1, per_context_affine=True)(
        [y, context]
    )
    model = keras.Model([x, context], y)
    model.compile(keras.optimizers.SGD(0.05), "mse")
    inputs = [
        np.concatenate([X[rows]] * len(contexts)),
        np.concatenate([c[rows] for c in contexts]),
    ]
    targets = np.concatenate([TARGET[rows]] * len(contexts))
    model.fit(inputs, targets, batch_size=len(X[rows]), shuffle=False, verbose=0)
    return model


def main(folder, rank, count, port):
    rows = slice(4 * rank, 4 * rank + 4) if count > 1 else slice(None)
    with join(folder, rank, count, port):
        results = {
            name: [local_copies(weight) for weight in train(contexts, rows).weights]
            for name, contexts in (("ids", IDS), ("soft", SOFT))
        }
        if keras.backend.backend() == "torch":
            try:
                train([ids(0, 0, 0, 1, 1, 2, 2, 9)], rows)
            except ValueError as error:
                results["error"] = str(error)
    (folder / f"{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
