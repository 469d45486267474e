import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers

from keras_sbn.federated import Client, Simulation, load_weights
from keras_sbn.federated import checkpoint as checkpoints
from tests.federated import killed_run
from tests.federated.cases import assert_weights, clients, compiled, data

pytestmark = pytest.mark.one_backend

# Round 1 of `pinned_run`. It is never rewritten: a new format needs a migration and a new file.
PINNED = Path(__file__).with_name("format_1.checkpoint")


def pinned_run(checkpoint, **options):
    model = compiled(layers.BatchNormalization(momentum=0.5))
    options = {"rounds": 2, "checkpoint": checkpoint, **options}
    return Simulation(model, clients("north", "south/east"), "fedbn", **options)


def contents(path):
    with np.load(path, allow_pickle=False) as file:
        entries = dict(file)
    return json.loads(entries.pop("header").tobytes()), entries


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    path = tmp_path / "new folder" / "run.npz"
    command = [sys.executable, "-m", killed_run.__name__, str(path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    resumed, whole = killed_run.start(path), killed_run.start(None)
    assert len(resumed.history) == 2
    for run in (resumed, whole):
        run.run()
    for name in "abc":
        assert_weights(resumed.model_for(name).get_weights(), whole.model_for(name).get_weights())
    assert list(path.parent.iterdir()) == [path]


def test_format_1_resumes(tmp_path):
    run = pinned_run(shutil.copy(PINNED, tmp_path))
    assert [record["clients"] for record in run.history] == [["north", "south/east"]]
    kernel = contents(PINNED)[1]["global/1.Dense.0"]
    np.testing.assert_array_equal(run.model_for("north").get_weights()[4], kernel)
    run.run()
    mean = run.model_for("south/east").get_weights()[2]
    np.testing.assert_allclose(mean, 0.75 * data(1)[0].mean(0), atol=1e-6)


def test_format_1_with_accumulated_gradients_resumes(tmp_path):
    """The file is round 1 of this run, with one of three batches still to be applied."""

    def make():
        return compiled(optimizer=keras.optimizers.SGD(0.1, gradient_accumulation_steps=3))

    path = shutil.copy(PINNED.with_name("format_1_pending.checkpoint"), tmp_path)
    model, central = make(), make()
    sites, options = clients("north", shuffle=False), {"rounds": 2, "batch_size": 2}
    run = Simulation(model, sites, "fedavg", checkpoint=path, **options)
    assert len(run.history) == 1
    run.run()
    central.fit(*data(0), 2, epochs=2, shuffle=False, verbose=0)
    assert_weights(model.get_weights(), central.get_weights(), atol=1e-6)


def test_format_1_is_what_is_written(tmp_path):
    pinned_run(tmp_path / "run.npz").run(until=1)
    (header, entries), (old_header, old_entries) = contents(tmp_path / "run.npz"), contents(PINNED)
    for each in (header, old_header):
        assert len(each.pop("run")) == 32 and each["history"][0].pop("loss") > 0
    assert list(header.pop("data")) == header["clients"] and header == old_header
    assert {key: (x.shape, x.dtype) for key, x in entries.items()} == {
        key: (x.shape, x.dtype) for key, x in old_entries.items()
    }


def test_load_weights():
    model = compiled(layers.BatchNormalization())
    load_weights(model, PINNED, client="south/east")
    np.testing.assert_allclose(model.get_weights()[2], data(1)[0].mean(0) / 2, atol=1e-6)
    with pytest.raises(ValueError, match=r"\['north', 'south/east'\].*client=None"):
        load_weights(model, PINNED)
    with pytest.raises(ValueError, match="`model` must be built like the one in"):
        load_weights(compiled(), PINNED, client="north")


def test_bfloat16_and_adapted_weights_survive(tmp_path):
    def make():
        keras.config.set_dtype_policy("bfloat16")
        return compiled(layers.Normalization(dtype="float32"))

    model, other, x = make(), make(), data(3)[0]
    model.layers[0].adapt(x)
    Simulation(model, clients("a", "b"), "fedavg", rounds=1, checkpoint=tmp_path / "run").run()
    load_weights(other, tmp_path / "run")
    assert_weights(*([m.predict(x, verbose=0).astype("float32")] for m in (model, other)))


def test_another_runs_checkpoint_is_refused_and_kept(tmp_path):
    path = shutil.copy(PINNED, tmp_path)
    with pytest.raises(ValueError, match="batch_size was 32 and is now 8; seed was 0 and is now 1"):
        pinned_run(path, seed=1, batch_size=8)
    wider = compiled(layers.BatchNormalization(), layers.Dense(4))
    with pytest.raises(ValueError, match="its model is another"):
        Simulation(wider, clients("north", "south/east"), "fedbn", rounds=2, checkpoint=path)
    assert Path(path).read_bytes() == PINNED.read_bytes()


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped", "pickle", "newer"])
def test_a_file_that_cannot_be_read_is_refused_and_kept(damage, tmp_path):
    path, good, (header, entries) = tmp_path / "run.npz", PINNED.read_bytes(), contents(PINNED)
    if damage in ("pickle", "newer"):
        text = json.dumps({**header, "format": 2 if damage == "newer" else 1})
        entries["global/1.Dense.0"] = np.array([{}], object)
        np.savez(path, header=np.frombuffer(text.encode(), "uint8"), **entries)
    else:
        flipped = good.replace(entries["global/1.Dense.0"].tobytes(), bytes(24))
        path.write_bytes({"cut": good[:-99], "empty": b"", "flipped": flipped}[damage])
    before = path.read_bytes()
    reason = {"newer": "format is 2, not 1", "pickle": "allow_pickle", "flipped": "CRC"}
    with pytest.raises(ValueError, match=f"run.npz is not a checkpoint.*{reason.get(damage, '')}"):
        pinned_run(path)
    assert path.read_bytes() == before


def test_no_flipped_bit_loads_as_something_else(tmp_path):
    path, good, expected = tmp_path / "run.npz", PINNED.read_bytes(), checkpoints.load(PINNED)
    directory = good.index(b"PK\1\2")
    for place in [
        *range(0, directory, 61),
        *range(directory, directory + 150),
        *range(len(good) - 180, len(good)),
    ]:
        damaged = bytearray(good)
        damaged[place] ^= 1 << (place % 2 * 5)
        path.write_bytes(damaged)
        try:
            found = checkpoints.load(path)
        except ValueError as error:
            assert str(path) in str(error)
        else:
            np.testing.assert_equal(vars(found), vars(expected))


@pytest.mark.parametrize(
    "lost", ["client/1/0.BatchNormalization.2", "global/1.Dense.1", "settings"]
)
def test_a_valid_archive_that_lacks_a_part_is_refused(lost, tmp_path):
    path, (header, entries) = tmp_path / "run.npz", contents(PINNED)
    if entries.pop(lost, None) is None:
        header[lost] = {}
    np.savez(path, header=np.frombuffer(json.dumps(header).encode(), "uint8"), **entries)
    with pytest.raises(ValueError, match=r"run\.npz"):
        pinned_run(path)
    with pytest.raises(ValueError, match=r"run\.npz"):
        load_weights(compiled(layers.BatchNormalization()), path, client="north")


def test_a_failed_last_save_is_made_up_for(tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError("No space left on device")

    run = pinned_run(tmp_path / "run.npz")
    run.run(until=1)
    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", full)
        for _ in range(2):
            with pytest.raises(OSError, match="No space"):
                run.run()
    run.run()
    assert pinned_run(tmp_path / "run.npz").history == run.history and len(run.history) == 2


class Shuffled(keras.utils.PyDataset):
    """Two batches, in a new order for every epoch, with noise on the inputs if asked."""

    num_batches = 2

    def __init__(self, x, y, noise=0.0):
        super().__init__()
        self.x, self.y, self.noise, self.rng = x, y, noise, np.random.default_rng()
        self.on_epoch_end()

    def __getitem__(self, index):
        rows = self.order[index::2]
        return self.x[rows] + self.noise * self.rng.random(dtype="float32"), self.y[rows]

    def on_epoch_end(self):
        self.order = self.rng.permutation(len(self.x))


FORMS = {
    "arrays": Client,
    "sparse": lambda x, y: Client(scipy.sparse.csr_matrix(x), y),
    "data set": lambda x, y: Client(Shuffled(x, y), num_samples=8),
    "augmented": lambda x, y: Client(Shuffled(x, y, noise=0.1), num_samples=8),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_run_resumes_on_the_same_data_and_on_no_other(form, tmp_path):
    def start(x, y):
        sites = {"a": Client(*data(0)), "b": FORMS[form](x, y)}
        return Simulation(compiled(), sites, "fedavg", rounds=1, checkpoint=tmp_path / "run")

    (x, y), (other_x, other_y) = data(1), data(1)
    other_x[5, 1] += 1e-3
    other_y[5, 1] += 1e-3
    start(other_x, other_y)  # Nothing has been learned from these.
    start(x, y).run()
    before = (tmp_path / "run").read_bytes()
    assert len(start(x.copy(), y.copy()).history) == 1
    for changed in [(x, other_y)] if form == "augmented" else [(x, other_y), (other_x, y)]:
        with pytest.raises(ValueError, match=r"run on other data of \['b'\]"):
            start(*changed)
    assert (tmp_path / "run").read_bytes() == before


def test_a_file_that_knows_no_data_learns_them_in_its_next_round(tmp_path):
    path = shutil.copy(PINNED, tmp_path)
    pinned_run(path).run()
    sites = dict(zip(["south/east", "north"], clients("a", "b").values(), strict=True))
    with pytest.raises(ValueError, match="other data"):
        Simulation(compiled(layers.BatchNormalization()), sites, "fedbn", rounds=2, checkpoint=path)


def test_format_1_with_fingerprints_and_validation_resumes_on_its_data(tmp_path):
    """The file is round 1 of this run."""

    def start(second):
        sites = {"north": Client(*data(0), validation_data=data(3)), "south": second}
        return Simulation(compiled(), sites, "fedavg", rounds=2, checkpoint=path)

    path = shutil.copy(PINNED.with_name("format_1_data.checkpoint"), tmp_path)
    run = start(Client(Shuffled(*data(1), noise=0.1), num_samples=8))
    assert run.evaluate()["north"]["loss"] == pytest.approx(run.history[0]["val_loss"], rel=1e-4)
    with pytest.raises(ValueError, match=r"other data of \['south'\]"):
        start(Client(Shuffled(*data(2), noise=0.1), num_samples=8))
