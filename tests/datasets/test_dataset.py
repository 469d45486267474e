import dataclasses

import numpy as np
import pytest

from keras_sbn.datasets import Dataset

pytestmark = pytest.mark.one_backend


def make(**changes):
    images = np.arange(4, dtype=np.uint8).reshape(4, 1, 1, 1)
    fields = {
        "x_train": images,
        "y_train": [0, 1, 1, 0],
        "context_train": [0, 1, 2, 0],
        "x_test": images[:2],
        "y_test": [1, 0],
        "context_test": [1, 2],
        "class_names": ["no", "yes"],
        "context_names": ["north", "south", "west"],
    }
    return Dataset(**fields | changes)


def test_fields_have_the_documented_types_and_cannot_be_rebound():
    dataset = make()
    assert dataset.y_train.dtype == dataset.context_test.dtype == np.int32
    assert dataset.class_names == ("no", "yes")
    assert "4 training and 2 test images" in repr(dataset)
    with pytest.raises(dataclasses.FrozenInstanceError):
        dataset.y_train = None


def test_select_keeps_rows_whole_and_numbers_contexts_in_the_order_given():
    chosen = make().select(["west", "north"])
    assert chosen.context_names == ("west", "north")
    assert chosen.x_train.ravel().tolist() == [0, 2, 3]
    assert chosen.y_train.tolist() == [0, 1, 0]
    assert chosen.context_train.tolist() == [1, 0, 1]
    assert (chosen.x_test.item(), chosen.y_test.item(), chosen.context_test.item()) == (1, 0, 0)


def test_select_takes_one_name_and_may_leave_a_split_empty():
    assert make().select("north").x_test.shape == (0, 1, 1, 1)


@pytest.mark.parametrize("contexts", ["east", [], ["west", "west"], 0])
def test_select_refuses_bad_names(contexts):
    with pytest.raises(ValueError, match="`contexts` must"):
        make().select(contexts)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_train": np.zeros((4, 1, 1, 1))}, "`x_train`.*uint8.*float64"),
        ({"x_test": np.zeros((2, 3, 3, 1), np.uint8)}, "one shape"),
        ({"y_train": [0, 1]}, "`y_train`.*4 images"),
        ({"y_test": [0.5, 1]}, "`y_test`.*integer"),
        ({"y_test": [0, 2]}, "`y_test`.*between 0 and 1"),
        ({"context_test": [-1, 0]}, "`context_test`.*from -1"),
        ({"class_names": ["no", "no"]}, "`class_names`.*distinct"),
    ],
)
def test_inconsistent_fields_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        make(**changes)
