"""Prints the time of a simulated round as a share of one `fit` over the same number of batches.

Run it as `python -m benchmarks.federated_round`, with KERAS_BACKEND set.
"""

import argparse

import keras
import numpy as np

from benchmarks.timing import medians
from keras_sbn import AdaptiveGradientClipping, federated, models

# The strategy, the clients in a round, the rows of each, and the batch size.
CASES = {
    "cross-silo, FedAvg": ("fedavg", 4, 256, 32),
    "cross-silo, FedWon": ("fedwon", 4, 256, 32),
    "cross-device, FedAvg": ("fedavg", 5, 32, 4),
    "one batch a client, FedAvg": ("fedavg", 5, 32, 32),
}


def measure(name: str, count: int, rows: int, batch_size: int, seconds: float) -> dict[str, float]:
    def network(clip: bool) -> keras.Model:
        with_bn = models.digits_cnn((16, 16, 3), filters=(8, 16, 16), units=(128, 64))
        model = federated.Strategy(name).prepare(with_bn)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        optimizer = keras.optimizers.SGD(1e-3)
        if clip:
            optimizer = AdaptiveGradientClipping(optimizer, threshold=0.64, exclude=["logits"])
        model.compile(optimizer, loss)
        return model

    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, rows, 16, 16, 3)).astype("float32")
    y = rng.integers(10, size=(count, rows))
    clients = {str(i): federated.Client(x[i], y[i]) for i in range(count)}
    simulation = federated.Simulation(
        network(clip=False), clients, name, rounds=10**6, batch_size=batch_size
    )
    # A round adds FedWon's clipping itself, so only `fit` is given it.
    central, x, y = network(clip=name == "fedwon"), np.concatenate(x), np.concatenate(y)
    steps = {
        "round": lambda: simulation.run(until=len(simulation.history) + 1, verbose=False),
        "fit": lambda: central.fit(x, y, batch_size, verbose=0),
    }
    return medians(steps, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="to time each case for, at least")
    seconds = parser.parse_args().seconds
    print(f"keras {keras.version()} on {keras.backend.backend()}\n")
    print("| Case | Round, ms | `fit`, ms | Share |\n|---|---:|---:|---:|")
    for title, case in CASES.items():
        times = measure(*case, seconds)
        share = times["round"] / times["fit"]
        print(f"| {title} | {times['round']:.0f} | {times['fit']:.0f} | {share:.2f} |", flush=True)


if __name__ == "__main__":
    main()
