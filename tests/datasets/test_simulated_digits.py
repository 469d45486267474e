import numpy as np
import pytest
from sklearn.datasets import load_digits

from keras_sbn.datasets import load_simulated_digits

pytestmark = pytest.mark.one_backend


def test_each_digit_is_in_one_split_under_every_condition():
    dataset, digits = load_simulated_digits(), load_digits()
    assert dataset.x_train.shape == (4800, 16, 16, 1)
    assert dataset.context_names == ("clean", "dim", "glare", "paper")
    for name in dataset.context_names:
        part = dataset.select(name)
        assert sorted(part.y_train) == sorted(digits.target[:1200])
        assert sorted(part.y_test) == sorted(digits.target[1200:])

    # Halving a clean image leads back to its scan, which must be a test digit of that label.
    clean = dataset.select("clean")
    halved = clean.x_test.reshape(-1, 8, 2, 8, 2).mean(axis=(2, 4)).reshape(-1, 64)
    blur = 0.75 * np.eye(8) + 0.125 * (np.eye(8, k=1) + np.eye(8, k=-1))
    blur[0, 0] = blur[7, 7] = 0.875
    scans = (blur @ digits.images @ blur).reshape(-1, 64) * 255 / 16
    nearest = ((scans**2).sum(axis=1) - 2 * halved @ scans.T).argmin(axis=1)
    assert sorted(nearest) == list(range(1200, 1797))
    np.testing.assert_array_equal(digits.target[nearest], clean.y_test)


def test_conditions_differ_and_rows_are_mixed():
    dataset = load_simulated_digits()
    levels = sorted(dataset.select(name).x_train.mean() for name in dataset.context_names)
    assert np.diff(levels).min() > 5
    assert set(dataset.context_train[:32]) == {0, 1, 2, 3}


def test_the_seed_decides_everything():
    first, again, other = (load_simulated_digits(seed=seed).x_train for seed in (3, 3, 4))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    with pytest.raises(ValueError, match=r"`seed`.*-1"):
        load_simulated_digits(seed=-1)
