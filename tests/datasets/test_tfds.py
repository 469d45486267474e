"""tensorflow-datasets, offline: its mocks, and its real builders on files made here."""

import numpy as np
import pytest
import scipy.io

from keras_sbn.datasets import load, load_domains

tfds = pytest.importorskip("tensorflow_datasets")


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        pytest.fail("A test tried to download.")

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    # It also reads that variable once, on import; made-up rows must never reach the user's cache.
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path / "tfds"))
    for method in ("download", "download_and_extract"):
        monkeypatch.setattr(tfds.download.DownloadManager, method, refuse)
    with tfds.testing.disable_gcs_access():
        yield


def test_each_set_has_its_shape_and_classes():
    with tfds.testing.mock_data(num_examples=3):
        cifar10 = load("cifar10", max_test=2)
        digits = load_domains(["mnist", "svhn"])
    assert cifar10.x_test.shape == (2, 32, 32, 3)
    assert (len(cifar10.class_names), cifar10.context_names) == (10, ("cifar10",))
    assert digits.x_train.shape == (6, 32, 32, 3)
    assert digits.class_names == tuple("0123456789")
    assert digits.context_test.tolist() == [0, 1] * 3


def test_cifar100_is_built_with_its_superclasses_and_then_cached(tmp_path, monkeypatch):
    folder = tmp_path / "cifar-100-binary"
    folder.mkdir()
    for kind, count in (("coarse", 20), ("fine", 100)):
        names = "\n".join(f"{kind}{i}" for i in range(count))
        (folder / f"{kind}_label_names.txt").write_text(names)
    labels = {"train": [7, 42, 99], "test": [13, 60]}
    images = np.random.default_rng(0).integers(0, 256, (100, 32, 32, 3), dtype=np.uint8)
    for split, rows in labels.items():
        records = [bytes([y // 5, y]) + images[y].transpose(2, 0, 1).tobytes() for y in rows]
        (folder / f"{split}.bin").write_bytes(b"".join(records))

    with monkeypatch.context() as patch:
        patch.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: tmp_path)
        built = load("cifar100")
    assert (tmp_path / "tfds" / "cifar100").is_dir()
    for dataset in (built, load("cifar100")):
        assert (dataset.class_names[42], dataset.context_names[8]) == ("fine42", "coarse8")
        for split, rows in labels.items():
            y = getattr(dataset, f"y_{split}")
            assert sorted(y) == rows
            np.testing.assert_array_equal(getattr(dataset, f"context_{split}"), y // 5)
            np.testing.assert_array_equal(getattr(dataset, f"x_{split}"), images[y])


def test_svhn_gives_zero_label_0_and_leaves_out_the_extra_split(tmp_path, monkeypatch):
    files = {}
    for split, rows in {"train": [10, 3], "test": [5], "extra": [7]}.items():
        files[split] = tmp_path / f"{split}.mat"
        images = np.zeros((32, 32, 3, len(rows)), np.uint8)
        scipy.io.savemat(files[split], {"X": images, "y": np.array(rows)[:, None]})
    monkeypatch.setattr(tfds.download.DownloadManager, "download", lambda *_: files)
    dataset = load("svhn")
    assert (sorted(dataset.y_train), dataset.y_test.tolist()) == ([0, 3], [5])
