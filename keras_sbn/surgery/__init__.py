"""Model in, model out. Import the functions from `keras_sbn`."""
