"""Labelled images with contexts, from `.npz` files, image folders and tensorflow-datasets."""

from keras_sbn.datasets.dataset import Dataset
from keras_sbn.datasets.loading import load, load_domains, load_images
from keras_sbn.datasets.simulated_digits import load_simulated_digits

__all__ = ["Dataset", "load", "load_domains", "load_images", "load_simulated_digits"]
