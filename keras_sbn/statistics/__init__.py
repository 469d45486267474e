"""Measures the statistics of normalization layers on data, and stores them."""
