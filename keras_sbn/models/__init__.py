"""Networks for signals, and the papers' networks with a choice of normalization."""

from keras_sbn.models.band_power import band_power_net
from keras_sbn.models.cnn import cifar_cnn
from keras_sbn.models.fedwon_networks import alexnet, digits_cnn
from keras_sbn.models.resnet import wide_resnet
from keras_sbn.models.sensors import sensor_cnn
from keras_sbn.models.transformer import vit

__all__ = [
    "alexnet",
    "band_power_net",
    "cifar_cnn",
    "digits_cnn",
    "sensor_cnn",
    "vit",
    "wide_resnet",
]
