"""Supervised batch normalization: the layer, its equation and its checks."""
