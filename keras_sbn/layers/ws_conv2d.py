from keras_sbn.layers.weight_standardization import WSConv2D as WSConv2D
