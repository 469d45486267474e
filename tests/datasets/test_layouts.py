"""What the folders above an image mean, with `layout` and without it."""

import pytest

from keras_sbn.datasets import load, load_domains, load_images
from tests.datasets.test_image_folder import fill, levels

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("error::UserWarning")]


def tree(root, pattern, splits=("train", "test"), contexts=("lab", "park")):
    """Two images for each split, context and class. Returns those three for each grey level."""
    places = [(s, k, c) for s in splits for k in contexts for c in ("cat", "dog")]
    fill(root, {pattern.format(s=s, k=k, c=c): 2 for s, k, c in places})
    return [place for place in places for _ in range(2)]


def rows(data, split):
    x, y, context = (getattr(data, f"{field}_{split}") for field in ("x", "y", "context"))
    return {
        level: (data.context_names[k], data.class_names[c])
        for level, k, c in zip(levels(x), context, y, strict=True)
    }


@pytest.mark.parametrize(
    ("pattern", "splits", "layout"),
    [
        ("{s}/{k}/{c}", ("training_set", "test_set"), "split/context/class"),
        ("{c}/{k}/{s}", ("train", "eval"), "class/context/split"),
        ("{k}/{s}/{s}/{c}", ("segTrain", "segTest"), "context/split/*/class/"),
        ("{k}/Images/{c}/{s}", ("TRAIN2017", "val2017"), "domain/images/class/split"),
        ("{s}/{k}/{c}/raw/{c}", ("trainset", "holdout"), r"Split\Context\Class\**"),
        ("{s}/{k}/{c}", ("Monday", "Friday"), "Monday | Friday/context/class"),
        ("{s}/{k}/{c}", ("test", "train"), "test|train/context/class"),
    ],
)
def test_a_stated_layout_places_every_image(tmp_path, pattern, splits, layout):
    places = tree(tmp_path, pattern, splits)
    data = load_images(tmp_path, layout=layout)
    for split, name in zip(("train", "test"), splits, strict=True):
        assert rows(data, split) == {i: p[1:] for i, p in enumerate(places) if p[0] == name}


def test_without_a_split_level_a_share_is_held_out_and_every_loader_takes_it(tmp_path):
    tree(tmp_path / "office", "{k}/images/{c}", splits=[""])
    data = load("office", tmp_path, layout="context/images/class")
    assert sorted(rows(data, "test").values()) == sorted(rows(data, "train").values())
    domains = load_domains(["lab", "park"], tmp_path / "office", layout="images/class")
    assert rows(domains, "test") == rows(data, "test")


def test_images_outside_the_layout_are_skipped_aloud(tmp_path):
    fill(tmp_path, {"a/cat/images": 1, "b/cat/images": 1, "a/cat/masks": 1, "c/cat/images": 1})
    with pytest.warns(UserWarning, match=r"Skipped 2 .*masks.*not at a\|b/class/images"):
        data = load_images(tmp_path, layout="a|b/class/images")
    assert (levels(data.x_train), levels(data.x_test)) == ([0], [1])


@pytest.mark.parametrize(
    ("splits", "layout", "message"),
    [
        (("train", "test"), "split/class", "No image .* fits.*such as test.lab.cat"),
        (("train", "test"), "split/site/class", "No image .* fits.*folder's own name"),
        (("train", "test"), "class/split/context", r"\['lab', 'park'\], which do not say"),
        (("train", "test", "test_hard"), "split/context/class", "do not say"),
        (("train", "train_test"), "split/context/class", "do not say"),
    ],
)
def test_a_layout_that_does_not_fit_is_explained(tmp_path, splits, layout, message):
    tree(tmp_path, "{s}/{k}/{c}", splits)
    with pytest.raises(ValueError, match=message):
        load_images(tmp_path, layout=layout)


@pytest.mark.parametrize(
    "layout",
    ["", "context", "class/class", "split/a|b/class", "**/class", "a|a/class", "a//class", 3],
)
def test_a_malformed_layout_is_refused(tmp_path, layout):
    with pytest.raises(ValueError, match=r"`layout` must be like.*Received"):
        load_images(tmp_path, layout=layout)


@pytest.mark.parametrize(
    "folders",
    [
        "cat/day cat/night dog/day dog/night",
        "lab/cat lab/dog test_set/cat",
        "cat/train cat/test dog/train dog/test",
        "train/lab/cat test/lab/cat",
        "learn/cat learn/dog test/cat",
        "cat/video1 dog",
        "train test",
        "cat dog test1",
        "cat train val",
        ".",
    ],
)
def test_without_a_layout_only_a_folder_of_classes_is_read(tmp_path, folders):
    fill(tmp_path, dict.fromkeys(folders.split(), 2))
    with pytest.raises(ValueError, match=r"a folder for each class.*layout=.*Received.*png"):
        load_images(tmp_path)


@pytest.mark.parametrize(
    "folders", ["valid invalid", "A+ A- C++ C 0.5 0.05", "contest strain", "1 01"]
)
def test_ordinary_names_raise_no_doubt(tmp_path, folders):
    images = fill(tmp_path, dict.fromkeys(folders.split(), 2))
    data = load_images(tmp_path)
    assert len(data.x_train) + len(data.x_test) == len(images) == 2 * len(data.class_names)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("train/lab/Cats", "test/lab/cats"),
        ("train/lab/sea lion", "train/park/Sea_Lion"),
        ("train/lab/01", "test/lab/1"),
        ("train/Lab/cat", "test/lab/cat"),
    ],
)
def test_two_spellings_of_one_name_are_refused(tmp_path, first, second):
    for folder in (first, second):
        fill(tmp_path, {folder: 1, f"{folder.rpartition('/')[0]}/dog": 1})
    with pytest.raises(ValueError, match="spelled in several ways"):
        load_images(tmp_path, layout="split/context/class")


def test_splits_that_name_a_class_differently_are_refused(tmp_path):
    fill(tmp_path, {"train/cat": 1, "train/dog": 1, "test/cats": 1})
    with pytest.raises(ValueError, match=r"only test images have \['cats'\]"):
        load_images(tmp_path)


def test_contexts_that_count_from_0_and_from_1_are_refused(tmp_path):
    fill(tmp_path, dict.fromkeys(["lab/0", "lab/1", "park/1", "park/2"], 2))
    with pytest.raises(ValueError, match="'lab' numbers its classes from 0 to 1, and 'park'"):
        load_images(tmp_path, layout="context/class")
    assert len(load_images(tmp_path, layout="context/class", classes=[0, 1, 2]).x_train) == 4
