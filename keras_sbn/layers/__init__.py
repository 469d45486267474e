"""The layers, one a file. Import them from `keras_sbn`."""
