"""Looking at trained models. Import the functions from `keras_sbn`."""
