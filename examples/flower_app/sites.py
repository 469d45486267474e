"""A Flower app in which each site holds digits captured under one condition.

A site's name is its condition: clean, dim, glare or paper. For your own task, change `make_model`
and `load`. docs/federated.md has the commands.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from keras_sbn import datasets, federated, models


def make_model(config: Mapping[str, Any]) -> keras.Model:
    with_bn = models.digits_cnn(
        (16, 16, 1),
        momentum=0.9,
        preprocessing=keras.layers.Rescaling(1 / 127.5, offset=-1),
        filters=(8, 8, 16),
        units=(64,),
    )
    model = federated.Strategy(config["strategy"]).prepare(with_bn)
    # `set_random_seed` would not fix these: Flower's threads draw from the generator it seeds.
    rng = np.random.default_rng(config["seed"])
    for weight in model.weights:
        if weight.name == "kernel":
            weight.assign(rng.normal(0, np.prod(weight.shape[:-1]) ** -0.5, weight.shape))
    model.compile(
        keras.optimizers.SGD(config["learning-rate"]),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def load(context: Context) -> tuple[keras.Model, federated.Client]:
    """Runs on a site. Its data never leaves this process."""
    data = datasets.load_simulated_digits().select(str(context.node_config["name"]))
    client = federated.Client(
        data.x_train, data.y_train, validation_data=(data.x_test, data.y_test)
    )
    return make_model(context.run_config), client


# The server imports this file too, so both take GPU memory on demand from here on.
client_app = federated.flower_client_app(load)
server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    config: Mapping[str, Any] = context.run_config
    out = Path(config["out"]).expanduser()
    server = federated.FlowerServer(
        grid,
        make_model(config),
        config["clients"].split(),
        config["strategy"],
        rounds=config["rounds"],
        batch_size=config["batch-size"],
        fraction=config["fraction"],
        seed=config["seed"],
        timeout=config["timeout"],
        checkpoint=out / "checkpoint.npz",
    )
    server.run(validation_freq=config["validation-freq"])
    scores = json.dumps(server.evaluate(), indent=2)
    print(scores)
    (out / "scores.json").write_text(scores)
