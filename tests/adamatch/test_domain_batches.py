import numpy as np
import pytest

from keras_sbn import DomainBatches
from tests.adamatch import cases

pytestmark = pytest.mark.one_backend

SOURCE, LABELS, TARGET = np.arange(10.0)[:, None], np.arange(10) % 3, 20 + np.arange(7.0)[:, None]


def epochs(batches, count):
    for _ in range(count):
        yield from (batches[i] for i in range(len(batches)))
        batches.on_epoch_end()


def test_sets_of_different_lengths_are_used_evenly():
    batches = DomainBatches(SOURCE, LABELS, TARGET, batch_size=4, target_batch_size=14, seed=0)
    x, y = zip(*epochs(batches, 5), strict=True)
    source, target = (np.ravel([b[key] for b in x]) for key in ("labelled", "unlabelled"))
    assert len(batches) == 3 and set(x[0]) == {"labelled", "unlabelled"}
    np.testing.assert_array_equal(np.ravel(y), source % 3)
    passes = source.reshape(6, 10)
    assert (np.sort(passes) == np.arange(10)).all() and len(np.unique(passes, axis=0)) == 6
    assert np.unique(target, return_counts=True)[1].tolist() == [30] * 7


def test_labelled_target_rows_are_marked():
    x, y = DomainBatches(SOURCE, LABELS, TARGET, labelled_target=(-SOURCE[1:2], [7]), batch_size=8)[
        0
    ]
    assert x["from_target"].tolist() == [False] * 8 + [True] * 2
    assert x["labelled"][8:].ravel().tolist() == [-1, -1] and y[8:].tolist() == [7, 7]


def test_each_source_has_an_equal_part_of_a_batch():
    ids = np.where(np.arange(10) < 8, 0, 3)
    batches = DomainBatches(SOURCE, np.eye(3)[LABELS], TARGET, source_contexts=ids, batch_size=8)
    x, y = zip(*epochs(batches, 2), strict=True)
    rows = np.ravel([batch["labelled"] for batch in x]).astype(int)
    np.testing.assert_array_equal(np.ravel([batch["context"] for batch in x]), ids[rows])
    np.testing.assert_array_equal(np.concatenate(y), np.eye(3)[LABELS[rows]])
    assert np.bincount(rows).tolist() == [2] * 8 + [8] * 2


def test_views_made_on_the_host_replace_the_models():
    xs, ys, xt = cases.domains()
    views = {"weak": cases.weak, "strong": cases.strong}
    on_host = DomainBatches(xs, ys, xt, seed=0, **views)[0]
    unused = cases.trainer(cases.classifier(), weak=lambda x: 0 * x, strong=lambda x: 0 * x)
    usual = cases.trainer(cases.classifier()).train_on_batch(*DomainBatches(xs, ys, xt, seed=0)[0])
    np.testing.assert_allclose(unused.train_on_batch(*on_host), usual, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_target": (TARGET, LABELS[:7])}, "belong in `labelled_target`"),
        ({"x_target": np.zeros((3, 2))}, r"shape of the source's, \(1,\)"),
        ({"x_target": TARGET[:0]}, "at least one row"),
        ({"x_target": np.array([[0], [np.nan]])}, "row 1"),
        ({"y_source": LABELS[:9]}, "each of the 10 rows"),
        ({"y_source": 2 * np.eye(3)[LABELS]}, "as integers or one-hot"),
        ({"labelled_target": (TARGET, np.eye(7))}, "both integers or both one-hot"),
        ({"x_target": SOURCE / 255}, "one scale.*5.34 in x_source, 0.0209 in x_target"),
        ({"x_target": SOURCE, "labelled_target": (255 * SOURCE, LABELS)}, "one scale"),
        ({"source_contexts": LABELS[:9]}, "`source_contexts` must hold.*10 rows"),
        ({"source_contexts": LABELS, "batch_size": 5}, "`batch_size`.*at least 6"),
        ({"y_source": LABELS - 1}, "labels from 0"),
        ({"y_source": LABELS.astype(str)}, "labels from 0"),
        ({"labelled_target": TARGET}, "a pair"),
        ({"target_batch_size": 0}, "target_batch_size=0"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DomainBatches(**{"x_source": SOURCE, "y_source": LABELS, "x_target": TARGET, **changes})
