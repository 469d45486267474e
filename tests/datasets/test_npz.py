import tracemalloc
import zipfile

import numpy as np
import pytest

from keras_sbn.datasets import load, npz

pytestmark = pytest.mark.one_backend


def test_arrays_come_back_as_written(tmp_path, write_npz):
    arrays = write_npz(
        "sites",
        context_train=np.arange(12) % 2,
        context_test=np.arange(6) // 3,
        context_names=np.array([b"north", b"south"]),
    )
    dataset = load("sites", tmp_path)
    assert dataset.context_names == ("north", "south")
    for key in arrays.keys() - {"context_names"}:
        np.testing.assert_array_equal(getattr(dataset, key), arrays[key])


def test_a_file_like_those_of_keras_datasets_needs_nothing_more(tmp_path, write_npz):
    write_npz("bare", shape=(6, 6), class_names=None, y_test=np.arange(6)[:, None] % 4)
    dataset = load("bare", str(tmp_path))
    assert dataset.x_train.shape == (12, 6, 6, 1)
    assert dataset.y_test.tolist() == [0, 1, 2, 3, 0, 1]
    assert dataset.class_names == ("0", "1", "2", "3")
    assert dataset.context_names == ("bare",)
    assert dataset.context_train.tolist() == [0] * 12


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "y_test"),
        ({"context_train": np.zeros(12, int)}, "context_test"),
        ({"x_train": np.zeros((12, 6, 6, 1), "float32")}, "uint8.*float32"),
        ({"y_train": np.zeros(11, int)}, "`y_train`"),
        ({"y_train": np.eye(12, 3, dtype=int)}, r"`y_train`.*\(12, 3\)"),
        ({"class_names": np.array(["a", "b", "c"], object)}, "pickle"),
    ],
)
def test_bad_contents_name_the_file_and_the_fault(tmp_path, write_npz, changes, message):
    write_npz("bad", **changes)
    with pytest.raises(ValueError, match=rf"bad\.npz.*{message}"):
        load("bad", tmp_path)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:500] + bytes(20) + b[520:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_file_is_named(tmp_path, write_npz, damage):
    write_npz("bad")
    path = tmp_path / "bad.npz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"bad\.npz"):
        load("bad", tmp_path)


@pytest.mark.parametrize(
    "shape", [(3, 8, 8), (1, 6, 9), (4, 9, 6), (3, 4, 4), (13, 16, 16), (6, 12, 16)]
)
def test_channels_first_is_refused_until_it_is_stated(tmp_path, write_npz, shape):
    arrays = write_npz("first", shape)
    with pytest.raises(ValueError, match=r'first\.npz.*data_format="channels_first"'):
        load("first", tmp_path, image_size=5)
    dataset = load("first", tmp_path, data_format="channels_first")
    np.testing.assert_array_equal(dataset.x_test, np.moveaxis(arrays["x_test"], 1, 3))
    assert load("first", tmp_path, data_format="channels_last").x_test.shape[1:] == shape


@pytest.mark.parametrize("shape", [(1, 9, 3), (16, 16, 13), (3, 3, 50)])
def test_unusual_channels_last_images_load(tmp_path, write_npz, shape):
    write_npz("last", shape)
    assert load("last", tmp_path).x_train.shape[1:] == shape


def test_channels_last_images_are_not_turned_on_request(tmp_path, write_npz):
    write_npz("last", (8, 8, 3))
    with pytest.raises(ValueError, match=r'last\.npz.*is not "channels_first"'):
        load("last", tmp_path, data_format="channels_first")


def test_codes_in_place_of_positions_are_pointed_out(tmp_path, write_npz):
    codes = np.resize([40_000, 1, 2], 12)
    write_npz("codes", class_names=None, y_train=codes, y_test=codes[:6])
    np.testing.assert_array_equal(load("codes", tmp_path).y_train, codes)
    write_npz("codes", context_train=codes * 10**9, context_test=codes[:6])
    with pytest.raises(ValueError, match=r"codes\.npz.*`context_train` holds positions"):
        load("codes", tmp_path)


def test_splits_that_are_numbered_differently_are_refused(tmp_path, write_npz):
    write_npz("shifted", class_names=None, y_test=np.arange(6) % 3 + 1)
    with pytest.raises(
        ValueError, match=r"shifted\.npz.*classes \['0'\].*test images have \['3'\]"
    ):
        load("shifted", tmp_path)
    assert load("shifted", tmp_path, classes=[0, 1, 2, 3]).y_test.tolist() == [1, 2, 3] * 2


@pytest.mark.parametrize("order", ["C", "F"])
def test_chosen_rows_are_read_whole_across_blocks(tmp_path, write_npz, monkeypatch, order):
    monkeypatch.setattr(npz, "_BYTES_AT_ONCE", 150)
    x = np.random.default_rng(0).integers(0, 256, (30, 4, 5, 3), np.uint8)
    x[:, 0, 0, 0], y = np.arange(30), np.arange(30) // 10
    write_npz("set", (4, 5, 3), (30, 0), x_train=np.asarray(x, order=order), y_train=y)
    data = load("set", tmp_path, max_train=9)
    rows = data.x_train[:, 0, 0, 0]
    np.testing.assert_array_equal(data.x_train, x[rows])
    assert len(set(rows)) == 9 and (data.y_train == y[rows]).all() and not len(data.x_test)


def test_memory_follows_max_train(tmp_path):
    x, y = np.zeros((4000, 100, 100), np.uint8), np.arange(4000) % 2
    np.savez_compressed(tmp_path / "big.npz", x_train=x, y_train=y, x_test=x[:2], y_test=y[:2])
    tracemalloc.start()
    assert len(load("big", tmp_path, max_train=10).x_train) == 10
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 5


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("x_train", (50_000, 1000, 1000), "at most 16 GiB.*46.6 GiB"),
        ("x_train", (5_000, 1000, 1000), "cut short"),
        ("y_test", (10**9,), "at most 0.25 GiB"),
    ],
)
def test_a_header_is_checked_before_its_array_is_made(tmp_path, write_npz, key, shape, message):
    write_npz("huge", **{key: None})
    with zipfile.ZipFile(tmp_path / "huge.npz", "a") as file, file.open(f"{key}.npy", "w") as part:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(part, header)
    with pytest.raises(ValueError, match=rf"huge\.npz.*`{key}`.*{message}"):
        load("huge", tmp_path, max_train=10)


def test_images_are_not_enlarged_beyond_the_limit(tmp_path, write_npz):
    write_npz("small")
    with pytest.raises(ValueError, match=r"at most 16 GiB.*small\.npz"):
        load("small", tmp_path, image_size=10**5)
