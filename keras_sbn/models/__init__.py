"""The papers' networks, each with a choice of normalization."""

from keras_sbn.models.cnn import cifar_cnn
from keras_sbn.models.transformer import vit

__all__ = ["cifar_cnn", "vit"]
