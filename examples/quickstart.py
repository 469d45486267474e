"""Trains a CNN on three cameras, and adapts it to a fourth, without labels and with a few.

The images are scikit-learn's handwritten digits under simulated capture conditions, so nothing is
downloaded. They show the workflow, and are no evidence about real sensors.
"""

import keras
import numpy as np
from keras import layers

import keras_sbn

keras.utils.set_random_seed(0)
data = keras_sbn.datasets.load_simulated_digits()
camera = np.array(data.context_names)[data.context_train]
known, new = camera != "dim", data.select("dim")

# Any Keras model with BatchNormalization will do.
network = keras.Sequential([keras.Input((16, 16, 1)), layers.Rescaling(1 / 255)])
for filters in (16, 32):
    network.add(layers.Conv2D(filters, 3, strides=2))
    network.add(layers.BatchNormalization())
    network.add(layers.ReLU())
network.add(layers.Flatten())
network.add(layers.Dense(10, "softmax"))

model = keras_sbn.ContextModel(network, contexts=np.unique(camera[known]))
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
x, y = data.x_train[known], data.y_train[known]
model.fit(x, y, context=camera[known], batch_size=128, epochs=4, verbose=2)

_, accuracy = model.evaluate(new.x_test, new.y_test, context=None, verbose=0)
print(f"The new camera, not adapted: {accuracy:.1%}")

print(model.adapt(new.x_train[:64], context="dim"))
_, accuracy = model.evaluate(new.x_test, new.y_test, context="dim", verbose=0)
print(f"Adapted on 64 images without labels: {accuracy:.1%}")

print(model.adapt(new.x_train[:64], context="dim", y=new.y_train[:64]))
_, accuracy = model.evaluate(new.x_test, new.y_test, context="dim", verbose=0)
print(f"Adapted on the same images with labels: {accuracy:.1%}")
