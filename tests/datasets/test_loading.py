import sys

import numpy as np
import pytest

from keras_sbn.datasets import load, load_domains

pytestmark = pytest.mark.one_backend


def test_classes_are_chosen_before_rows_are_counted(tmp_path, write_npz):
    arrays = write_npz("one")
    dataset = load("one", tmp_path, classes=["c", "a"], max_train=3, max_test=100)
    assert dataset.class_names == ("c", "a")
    assert dataset.y_train.tolist() == [1, 0, 1]
    np.testing.assert_array_equal(dataset.x_train, arrays["x_train"][[0, 2, 3]])
    assert len(dataset.x_test) == 4


@pytest.mark.parametrize(
    ("y", "limit", "counts"),
    [
        (np.repeat([0, 1, 2], 100), 30, [10, 10, 10]),
        (np.repeat([2, 0, 1], 100), 270, [90, 90, 90]),
        (np.concatenate([np.arange(200) % 2, np.full(100, 2)]), 60, [20, 20, 20]),
        (np.repeat([0, 1, 2], [149, 150, 1]), 9, [4, 4, 1]),
    ],
)
def test_a_cut_of_ordered_rows_keeps_every_class_in_its_share(
    tmp_path, write_npz, y, limit, counts
):
    write_npz("one", rows=(300, 6), y_train=y)
    first, second = (load("one", tmp_path, max_train=limit) for _ in range(2))
    assert np.bincount(first.y_train).tolist() == counts
    np.testing.assert_array_equal(first.x_train, second.x_train)


def test_a_cut_keeps_the_contexts_of_a_file_sorted_by_them(tmp_path, write_npz):
    contexts = {"context_train": np.arange(300) // 100, "context_test": np.zeros(6, int)}
    write_npz("one", rows=(300, 6), **contexts)
    assert np.bincount(load("one", tmp_path, max_train=90).context_train, minlength=3).min() > 15


def test_domains_share_a_shape(tmp_path, write_npz):
    grey, colour = write_npz("grey", (8, 6, 1)), write_npz("colour", (4, 4, 3), rows=(6, 3))
    dataset = load_domains(["grey", "colour"], tmp_path)
    assert dataset.context_names == ("grey", "colour")
    assert dataset.x_train.shape == (18, 8, 6, 3)
    assert dataset.context_train.tolist() == [0, 1, 0] * 6
    np.testing.assert_array_equal(dataset.select("grey").x_test, grey["x_test"].repeat(3, -1))
    np.testing.assert_array_equal(dataset.select("colour").y_train, colour["y_train"])

    small = load_domains(["colour", "grey"], tmp_path, image_size=4, channels=1, max_train=8)
    assert small.x_train.shape == (14, 4, 4, 1)
    assert np.bincount(small.context_train).tolist() == [6, 8]


def test_domains_match_classes_by_name(tmp_path, write_npz):
    write_npz("one")
    write_npz("two", class_names=np.array(["c", "d", "a"]))
    dataset = load_domains(["one", "two"], tmp_path)
    assert dataset.class_names == ("a", "b", "c", "d")
    assert dataset.select("two").y_test.tolist() == [2, 3, 0, 2, 3, 0]
    assert load_domains(["one", "two"], tmp_path, classes=["d"]).context_test.tolist() == [1, 1]


def test_domains_of_different_tasks_are_refused(tmp_path, write_npz):
    write_npz("one")
    write_npz("two", class_names=np.array(["x", "y", "z"]))
    with pytest.raises(ValueError, match="'one' shares no class"):
        load_domains(["one", "two"], tmp_path)


def test_domains_that_spell_a_class_differently_are_refused(tmp_path, write_npz):
    write_npz("one")
    write_npz("two", class_names=np.array(["a", "B ", "c"]))
    with pytest.raises(ValueError, match=r"several ways, so \['B ', 'b'\]"):
        load_domains(["one", "two"], tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_domains_that_count_from_0_and_from_1_are_refused(tmp_path, write_npz):
    for name, labels in {"zero": [0, 1, 2], "one": [1, 2, 3], "all": [0, 3]}.items():
        y = np.resize(labels, 12)
        write_npz(name, class_names=None, y_train=y, y_test=y[:6])
    with pytest.raises(ValueError, match=r"'zero' .* from 0 to 2, and 'one' from 1 to 3"):
        load_domains(["one", "zero"], tmp_path)
    assert load_domains(["one", "zero"], tmp_path, classes=[1, 2]).class_names == ("1", "2")
    assert len(load_domains(["zero", "one", "all"], tmp_path).class_names) == 4


@pytest.mark.parametrize("names", ["one", [], ["one", "one"]])
def test_bad_domain_names(tmp_path, names):
    with pytest.raises(ValueError, match="`names` must be a list"):
        load_domains(names, tmp_path)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("image_size", 0),
        ("image_size", 2.5),
        ("image_size", (4, 4, 3)),
        ("channels", 2),
        ("classes", "a"),
        ("classes", ["z"]),
        ("bit_depth", 17),
        ("max_train", 0),
        ("max_test", -1),
        ("data_format", "NCHW"),
        ("test_fraction", 1),
        ("test_fraction", float("nan")),
    ],
)
def test_bad_options_are_named(tmp_path, write_npz, option, value):
    write_npz("one")
    with pytest.raises(ValueError, match=f"`{option}` must .*Received"):
        load("one", tmp_path, **{option: value})


def test_a_missing_set_or_folder_is_explained(tmp_path, write_npz):
    write_npz("mnist")
    with pytest.raises(FileNotFoundError, match=r"usps\.npz.*holds \['mnist'\]"):
        load("usps", tmp_path)
    for folder in (tmp_path / "absent", ""):
        with pytest.raises(FileNotFoundError, match="`data` must be a folder"):
            load("mnist", folder)
    with pytest.raises(NotADirectoryError, match=r"`data` must be a folder.*mnist\.npz"):
        load("mnist", tmp_path / "mnist.npz")
    with pytest.raises(ValueError, match="`load_domains` takes several"):
        load(["mnist"], tmp_path)


def test_without_tensorflow_datasets_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ImportError, match="`datasets` extra"):
        load("cifar10")
    # Every name is checked before the first download starts.
    with pytest.raises(ValueError, match=r"'usps'.*pass `data`"):
        load_domains(["mnist", "usps"])


def test_the_real_digit_domains_join(data_folder):
    names = ["mnist", "usps", "svhn", "mnist_m"]
    dataset = load_domains(names, data_folder, image_size=28, max_train=100, max_test=100)
    assert dataset.x_train.shape == (400, 28, 28, 3)
    assert dataset.class_names == tuple("0123456789")
    with np.load(data_folder / "mnist.npz") as mnist:
        np.testing.assert_array_equal(dataset.x_test[::4, ..., :1], mnist["x_test"][:100])
        np.testing.assert_array_equal(dataset.y_test[::4], mnist["y_test"][:100])


def test_real_cifar100_has_five_classes_a_superclass(data_folder):
    dataset = load("cifar100", data_folder)
    pairs = np.unique([dataset.context_train, dataset.y_train], axis=1)
    assert np.bincount(pairs[0]).tolist() == [5] * 20
