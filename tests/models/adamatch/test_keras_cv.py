import numpy as np
import pytest

from keras_sbn import AdaMatch, DomainBatches, models
from tests.running import BACKEND

keras_cv = pytest.importorskip("keras_cv", reason="`nox -s oldest` has the keras-cv extra")


@pytest.mark.parametrize("place", ["host", "step"] if BACKEND == "tensorflow" else ["host"])
def test_rand_augment_is_the_strong_view(place):
    images = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), "uint8")
    labels = np.arange(8) % 2
    view = keras_cv.layers.RandAugment((0, 255), augmentations_per_image=1, magnitude=0.9, rate=1.0)
    on_host, in_step = ({"strong": view if place == where else None} for where in ("host", "step"))
    network = models.cifar_cnn((8, 8, 3), 2, filters=(2,))
    model = AdaMatch(network, 4, weak=lambda x: x, **in_step)
    model.compile("sgd", jit_compile="auto" if place == "host" else False)
    batches = DomainBatches(images, labels, images[:5], batch_size=4, **on_host)
    assert np.isfinite(model.fit(batches, verbose=0).history["loss"]).all()
    weak, strong = np.split(np.asarray(model(batches[0][0])["labelled"]), 2)
    assert not np.allclose(weak, strong)
