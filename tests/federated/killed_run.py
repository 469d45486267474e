"""A run that kills itself, with no clean-up, halfway through writing its third checkpoint."""

import os
import signal
import sys

import numpy as np

from keras_sbn.federated import Simulation
from tests.federated.cases import clients, with_bn


def start(checkpoint):
    options = {"rounds": 4, "batch_size": 4, "fraction": 0.67, "checkpoint": checkpoint}
    return Simulation(with_bn(), clients("a", "b", "c"), "silobn", **options)


def die(file, **entries):
    file.write(b"PK\x03\x04 half of a file")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    run = start(sys.argv[1])
    run.run(until=2)
    np.savez = die
    run.run()
