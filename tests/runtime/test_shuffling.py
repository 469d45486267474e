import numpy as np
import pytest

from keras_sbn.runtime.shuffling import OrderedBatches, ShuffledBatches

pytestmark = pytest.mark.one_backend
ROWS = np.arange(10)


def targets(batches):
    return [batches[index][1].tolist() for index in range(len(batches))]


def test_no_batch_spans_two_orders():
    batches = OrderedBatches((ROWS, ROWS), 2, [np.array([4, 0, 2]), np.array([2, 4, 0])])
    assert targets(batches) == [[4, 0], [2], [2, 4], [0]]


def test_every_epoch_and_seed_has_its_own_order_of_all_rows():
    batches, again, other = (ShuffledBatches(([ROWS, -ROWS], ROWS), 4, s) for s in (0, 0, 1))
    first = targets(batches)
    assert first == targets(again) != targets(other)
    batches.on_epoch_end()
    assert first != targets(batches)
    for epoch in (first, targets(batches)):
        assert list(map(len, epoch)) == [4, 4, 2] and sorted(np.concatenate(epoch)) == list(ROWS)
    (same, negated), y = batches[0]
    assert same.tolist() == (-negated).tolist() == y.tolist()
