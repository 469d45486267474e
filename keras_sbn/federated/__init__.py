"""Federated learning for any Keras model: FedWon and its baselines, in one process or on Flower."""

from keras_sbn.federated.checkpoint import load_weights
from keras_sbn.federated.client import Client
from keras_sbn.federated.partition import partition
from keras_sbn.federated.simulation import Simulation
from keras_sbn.federated.strategy import Strategy

__all__ = ["Client", "Simulation", "Strategy", "load_weights", "partition"]
