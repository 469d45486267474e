import io
import re
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from keras_sbn.datasets import load, load_domains, load_images

pytestmark = [pytest.mark.one_backend, pytest.mark.filterwarnings("error::UserWarning")]
NESTED = {"layout": "context/class"}


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def fill(root, counts):
    """Writes flat grey images, each of its own level, and returns the folder of each level."""
    folders = [folder for folder, count in counts.items() for _ in range(count)]
    for level, folder in enumerate(folders):
        save(root / folder / f"{level}.png", Image.new("L", (4, 4), level))
    return folders


def levels(images):
    return images[:, 0, 0, 0].tolist()


def read_one(root, name, image, **options):
    save(root / "a" / name, image, **options)
    return load_images(root).x_train[0]


def test_labels_agree_across_contexts_when_one_lacks_a_class(tmp_path):
    folders = fill(
        tmp_path, {"lab/ant": 10, "lab/bee": 5, "lab/cat": 5, "park/bee": 10, "park/cat": 1}
    )
    (tmp_path / "park" / "ant").mkdir()
    data = load_images(tmp_path, **NESTED)
    assert data.class_names == ("ant", "bee", "cat")
    assert data.context_names == ("lab", "park")
    assert sorted(levels(data.x_train) + levels(data.x_test)) == list(range(31))
    for x, y, context in [
        (data.x_train, data.y_train, data.context_train),
        (data.x_test, data.y_test, data.context_test),
    ]:
        names = [
            f"{data.context_names[k]}/{data.class_names[c]}"
            for k, c in zip(context, y, strict=True)
        ]
        assert names == [folders[level] for level in levels(x)]
    # A fifth of each class in each context is held out, but never its only image.
    held_out = sorted(folders[level] for level in levels(data.x_test))
    assert held_out == ["lab/ant"] * 2 + ["lab/bee", "lab/cat"] + ["park/bee"] * 2
    assert (np.diff(data.y_train) < 0).sum() > 3


def test_the_split_does_not_depend_on_place_options_or_loader(tmp_path):
    fill(tmp_path / "here", {"lab/ant": 10, "lab/bee": 10, "park/ant": 10})
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    whole = load_images(tmp_path / "here", **NESTED)
    cut = load("there", tmp_path, max_train=5, image_size=2, **NESTED)
    assert levels(cut.x_train) == levels(whole.x_train)[:5]
    assert levels(cut.x_test) == levels(whole.x_test)
    domains = load_domains(["park", "lab"], tmp_path / "here")
    assert sorted(levels(domains.x_test)) == sorted(levels(whole.x_test))
    assert len(load_images(tmp_path / "here", **NESTED, test_fraction=0).x_train) == 30


def test_one_scene_captured_in_two_contexts_stays_on_one_side(tmp_path):
    fill(tmp_path / "day", {"ant": 20, "bee": 20})
    shutil.copytree(tmp_path / "day", tmp_path / "night")
    data = load_images(tmp_path, **NESTED)
    assert set(levels(data.x_train)).isdisjoint(levels(data.x_test))


@pytest.mark.parametrize(("train", "test"), [("Train", "val"), ("training_set", "test_set")])
def test_split_folders_are_followed(tmp_path, train, test):
    fill(tmp_path / "photos", {f"{train}/ant": 2, f"{test}/ant": 3})
    data = load_images(tmp_path / "photos")
    assert (data.context_names, data.class_names) == (("photos",), ("ant",))
    assert sorted(levels(data.x_test)) == [2, 3, 4]


def test_validation_images_beside_a_test_folder_are_left_out_aloud(tmp_path):
    fill(tmp_path, {"train/ant": 2, "val/ant": 2, "test/ant": 1})
    with pytest.warns(UserWarning, match="Skipped 2 .*validation"):
        data = load_images(tmp_path)
    assert (sorted(levels(data.x_train)), levels(data.x_test)) == ([0, 1], [4])


def test_a_class_may_be_called_train_and_numbers_sort_by_value(tmp_path):
    fill(tmp_path / "vehicles", {"train": 1, "bus": 1})
    fill(tmp_path / "numbers", {"10": 1, "9": 1})
    assert load("vehicles", tmp_path).class_names == ("bus", "train")
    assert load("numbers", tmp_path).class_names == ("9", "10")


def test_mixed_sizes_formats_and_upper_case_extensions(tmp_path):
    sizes = {"a.JPG": (40, 30), "b.Png": (8, 6), "c.bmp": (9, 50), "d.TIFF": (20, 10)}
    sizes |= {"e.gif": (12, 12), "f.webp": (30, 9), "g.ppm": (5, 20)}
    for name, size in sizes.items():
        save(tmp_path / "a" / name, Image.new("RGB", size, (200, 100, 50)))
    images = load_images(tmp_path, test_fraction=0).x_train
    assert images.shape == (7, 12, 12, 3)
    np.testing.assert_allclose(images, np.broadcast_to([200, 100, 50], images.shape), atol=3)
    grey = load_images(tmp_path, image_size=(3, 5), channels=1, test_fraction=0).x_train
    np.testing.assert_allclose(grey, np.full((7, 3, 5, 1), 124), atol=2)


def test_large_photos_shrink_by_default(tmp_path):
    assert read_one(tmp_path, "a.jpg", Image.new("RGB", (1200, 600))).shape == (128, 256, 3)


def test_one_colour_image_makes_the_set_colour(tmp_path):
    save(tmp_path / "a" / "grey.png", Image.new("L", (2, 2), 7))
    save(tmp_path / "a" / "red.png", Image.new("RGB", (2, 2), "red"))
    pixels = load_images(tmp_path, test_fraction=0).x_train[:, 0, 0]
    assert sorted(pixels.tolist()) == [[7, 7, 7], [255, 0, 0]]


@pytest.mark.parametrize(
    ("name", "mode", "colour", "options", "expected"),
    [
        ("a.png", "1", 1, {}, [255]),
        ("a.png", "LA", (0, 0), {}, [255]),
        ("a.png", "RGBA", (10, 20, 30, 255), {}, [10, 20, 30]),
        ("a.png", "RGBA", (0, 0, 255, 51), {}, [204, 204, 255]),
        ("a.png", "P", (10, 20, 30), {}, [10, 20, 30]),
        ("a.png", "P", (10, 20, 30), {"transparency": 0}, [255, 255, 255]),
        ("a.tif", "CMYK", (0, 255, 255, 0), {}, [255, 0, 0]),
        ("a.tif", "F", 0.2, {}, [51]),
    ],
)
def test_colour_modes(tmp_path, name, mode, colour, options, expected):
    image = read_one(tmp_path, name, Image.new(mode, (2, 2), colour), **options)
    assert image[0, 0].tolist() == expected


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.pgm", "<i4")]
)
def test_16_bit_images_are_scaled_not_clipped(tmp_path, name, dtype):
    deep = Image.fromarray(np.array([[0, 257, 25700, 65535]], dtype))
    assert read_one(tmp_path, name, deep).ravel().tolist() == [0, 1, 100, 255]


def test_12_bit_images_keep_their_range_once_it_is_stated(tmp_path):
    ramp = np.arange(4096, dtype="uint16").reshape(64, 64)
    with pytest.raises(ValueError, match=r"reach only 4095.*bit_depth=12"):
        read_one(tmp_path, "a.png", Image.fromarray(ramp))
    (image,) = load_images(tmp_path, bit_depth=12).x_train
    np.testing.assert_allclose(image[..., 0], ramp / 4095 * 255, atol=0.5)
    with pytest.raises(ValueError, match=r"a\.png.*between 0 and 1023"):
        load_images(tmp_path, bit_depth=10)


def test_12_bit_colour_is_refused(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)  # Pillow cannot write these.
    pixel = b"IDAT" + zlib.compress(struct.pack(">BHHH", 0, 4095, 2000, 0))
    (tmp_path / "a").mkdir()
    content = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixel, b"IEND")))
    (tmp_path / "a" / "a.png").write_bytes(content)
    for bit_depth, message in ((None, "reach only"), (12, "grey images only")):
        with pytest.raises(ValueError, match=message):
            load_images(tmp_path, bit_depth=bit_depth)


def test_an_unreadable_format_is_left_out_only_beside_its_copy(tmp_path):
    fill(tmp_path, {"ant": 1})
    (tmp_path / "ant" / "0.CR2").touch()
    assert len(load_images(tmp_path).x_train) == 1
    (tmp_path / "ant" / "phone.HEIC").touch()
    with pytest.raises(ValueError, match=r"phone\.HEIC.*Convert"):
        load_images(tmp_path)


def test_pixels_of_unknown_scale_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"scan\.tif.*between 0 and 1.*300"):
        read_one(tmp_path, "scan.tif", Image.new("F", (2, 2), 300.0))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone(tmp_path, name, orientation, turns):
    upright = np.kron([[0, 50], [100, 150], [200, 250]], np.ones((8, 8))).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = read_one(tmp_path, name, Image.fromarray(np.rot90(upright, turns)), exif=exif)
    np.testing.assert_allclose(image[..., 0].astype(int), upright, atol=2)


def test_hidden_and_stray_files_are_ignored(tmp_path):
    fill(tmp_path, {"lab/ant": 3, ".cache/ant": 1, "lab/ant/.ipynb_checkpoints": 1})
    fill(tmp_path, {"__MACOSX/ant": 1})
    for name in ("README.md", "lab/labels.csv", "lab/ant/Thumbs.db", "lab/ant/._0.png"):
        (tmp_path / name).write_text("not an image")
    (tmp_path / "empty").mkdir()
    data = load_images(tmp_path, **NESTED, test_fraction=0)
    assert (data.context_names, data.class_names, len(data.x_train)) == (("lab",), ("ant",), 3)


@pytest.mark.parametrize("stray", ["preview.png", "lab/preview.png", "lab/ant/thumbs/0.png"])
def test_images_that_cannot_be_used_are_skipped_aloud(tmp_path, stray):
    fill(tmp_path, {"lab/ant": 3})
    save(tmp_path / stray, Image.new("L", (4, 4)), format="png")
    with pytest.warns(UserWarning, match=re.escape(str(tmp_path / stray))):
        assert len(load_images(tmp_path, test_fraction=0, **NESTED).x_train) == 3


def test_links_are_followed_but_not_in_circles(tmp_path):
    fill(tmp_path, {"set/lab/ant": 1, "set/lab/bee": 1, "elsewhere/bee": 1})
    (tmp_path / "set" / "park").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set" / "lab" / "back").symlink_to(tmp_path / "set")
    data = load_images(tmp_path / "set", **NESTED)
    assert (data.context_names, len(data.x_train)) == (("lab", "park"), 3)


@pytest.mark.parametrize("format", ["jpeg", "png"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7])
def test_a_corrupt_file_is_named(tmp_path, format, share):
    fill(tmp_path, {"ant": 2, "bee": 1})
    whole = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(whole, format)
    path = tmp_path / "bee" / f"broken.{format}"
    path.write_bytes(whole.getvalue()[: int(share * whole.tell())])
    with pytest.raises(ValueError, match=re.escape(str(path))):
        load_images(tmp_path)
    # Classes that are not asked for are never opened.
    assert load_images(tmp_path, classes=["ant"]).class_names == ("ant",)


def test_a_folder_without_images_is_explained(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        load_images(tmp_path)


def test_other_images_never_stand_in_for_a_named_set(tmp_path):
    fill(tmp_path, {"ant": 2, "bee": 2})
    with pytest.raises(FileNotFoundError, match=r"cifar10\.npz.*\['ant', 'bee'\].*load_images"):
        load("cifar10", tmp_path)


def test_an_image_folder_joins_an_npz_file(tmp_path, write_npz):
    write_npz("arrays")
    fill(tmp_path / "files", {"c": 5})
    data = load_domains(["arrays", "files"], tmp_path)
    assert data.x_train.shape == (16, 6, 6, 1)
    assert data.select("files").y_train.tolist() == [2] * 4


def test_unlabelled_test_images_do_not_become_a_class(tmp_path):
    fill(tmp_path, {"train/cat": 5, "train/dog": 5, "test": 12})
    with pytest.warns(UserWarning, match="Skipped 12 image.*not at split/class"):
        data = load_images(tmp_path)
    assert data.class_names == ("cat", "dog")
    assert sorted(levels(data.x_train) + levels(data.x_test)) == list(range(10))
    assert len(data.x_test) == 2
