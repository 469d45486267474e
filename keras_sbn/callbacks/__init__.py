"""The callbacks, one a file. Import them from `keras_sbn`."""
