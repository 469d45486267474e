import contextlib

import keras
import pytest

from keras_sbn.federated import epochs
from tests.running import BACKEND

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="only torch has global generators")


class Accelerator:
    """Stands in for `torch.mps`: a generator per device, and a current device."""

    def __init__(self):
        self.states, self.current = {0: "first", 1: "second"}, 0

    def manual_seed(self, seed):
        self.states[self.current] = seed

    def get_rng_state(self, device):
        return self.states[device.index]

    def set_rng_state(self, state, device):
        self.states[device.index] = state


class Switchable(Accelerator):
    """Stands in for `torch.cuda`."""

    @contextlib.contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before


@pytest.mark.parametrize(("name", "kind"), [("mps:0", Accelerator), ("cuda:1", Switchable)])
def test_the_device_in_use_is_seeded_and_then_restored(name, kind, monkeypatch):
    torch = pytest.importorskip("torch")
    device, module, host = torch.device(name), kind(), torch.get_rng_state()
    real = torch.get_device_module(device)
    assert all(hasattr(real, member) for member in dir(kind) if not member.startswith("_"))
    monkeypatch.setattr(epochs, "_devices", lambda model: {device})
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    with epochs.global_seed(None, 7) as (callback,):
        callback.on_train_begin({})
        assert module.states == {0: "first", 1: "second", device.index: 7}
        assert torch.initial_seed() == 7
    assert module.states == {0: "first", 1: "second"} and torch.equal(torch.get_rng_state(), host)


def test_the_devices_are_those_of_the_weights_and_of_new_tensors():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    assert epochs._devices(model) == {model.weights[0].value.device}
    with keras.device("meta"):
        assert "meta" in {device.type for device in epochs._devices(model)}
