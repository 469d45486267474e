import numpy as np
import pytest

from keras_sbn.federated import partition

pytestmark = pytest.mark.one_backend

LABELS = np.arange(20_000) % 200


@pytest.mark.parametrize("alpha", [None, 0.1])
def test_every_row_is_dealt_once_by_the_seed(alpha):
    parts = partition(LABELS, 7, alpha=alpha)
    np.testing.assert_array_equal(np.sort(np.concatenate(parts)), np.arange(len(LABELS)))
    assert np.array_equal(parts[0], partition(LABELS[:, None], 7, alpha=alpha)[0])
    assert not np.array_equal(parts[0], partition(LABELS, 7, alpha=alpha, seed=1)[0])
    assert alpha or np.ptp([len(part) for part in parts]) == 1


@pytest.mark.parametrize("alpha", [0.1, 1])
def test_shares_have_the_dirichlet_variance(alpha):
    parts = partition(LABELS, 10, alpha=alpha)
    shares = np.array([np.bincount(LABELS[part], minlength=200) for part in parts]) / 100
    # The Dirichlet-multinomial's, for 100 rows a class.
    expected = 0.1 * 0.9 * (100 + 10 * alpha) / (100 * (1 + 10 * alpha))
    assert shares.var() == pytest.approx(expected, rel=0.1)


def test_no_client_falls_short():
    assert min(map(len, partition(np.arange(200) % 10, 10, alpha=0.1, min_samples=8))) >= 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": np.eye(8)}, r"one class a row.*\(8, 8\)"),
        ({"alpha": 0}, "`alpha` must be a positive"),
        ({"num_clients": 9}, "must not exceed the 8 rows"),
        ({"num_clients": 8, "alpha": 1e-3}, "None of 1000 draws.*Raise `alpha`"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        partition(**{"labels": np.zeros(8), "num_clients": 2} | arguments)
