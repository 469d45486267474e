"""Federated learning for any Keras model: FedWon and its baselines, in one process or on Flower."""

from keras_sbn.federated.checkpoint import load_weights
from keras_sbn.federated.client import Client
from keras_sbn.federated.flower_client import flower_client_app
from keras_sbn.federated.flower_server import FlowerServer
from keras_sbn.federated.partition import partition
from keras_sbn.federated.simulation import Simulation
from keras_sbn.federated.strategy import Strategy

__all__ = [
    "Client",
    "FlowerServer",
    "Simulation",
    "Strategy",
    "flower_client_app",
    "load_weights",
    "partition",
]
