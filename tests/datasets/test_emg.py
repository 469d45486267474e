import shutil

import keras
import numpy as np
import pytest

from keras_sbn.datasets import load_emg_gestures

pytestmark = pytest.mark.one_backend

HEADER = "\t".join(["time", *(f"channel{i}" for i in range(1, 9)), "class"])
FIELDS = ("x", "y", "context", "session", "class_names", "context_names")


def gesture(label, start, levels):
    """A line per millisecond. Channel c reads `level - c`."""
    return [
        "\t".join(map(str, [start + ms, *((level - c) / 1e5 for c in range(8)), label]))
        for ms, level in enumerate(levels)
    ]


def write(root, subject, series, lines, ending="\n", header=HEADER):
    path = root / "EMG_data_for_gestures-master" / subject / f"{series}_raw_data_1-2_3.04.16.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(ending.join([header, *lines, ""]).encode())


def test_windows_span_no_pause_no_change_of_gesture_and_no_repeated_reading(tmp_path):
    lines = [
        *gesture(0, 0, range(30)),
        *gesture(2, 30, np.repeat(range(30), 3)),
        *gesture(2, 700, range(40, 70)),
        *gesture(6, 730, range(69, 117)),
        *gesture(7, 800, range(30)),
        *gesture(1, 900, range(23)),
    ]
    write(tmp_path, "01", 1, lines)
    emg = load_emg_gestures(tmp_path)
    expected = np.add.outer([0, 40, 69, 93], np.arange(24))[..., None] - np.arange(8)
    np.testing.assert_array_equal(emg.x, expected.astype("int8"), strict=True)
    assert emg.class_names[emg.y].tolist() == ["fist"] * 2 + ["ulnar_deviation"] * 2


def test_the_archive_its_folder_and_the_cache_agree(tmp_path, monkeypatch):
    root = tmp_path / "unpacked"
    write(root, "34", 1, [*gesture(3, 0, range(24)), "24" + "\t0" * 8], ending="\r\n")
    write(root, "02", 2, gesture(1, 0, range(48)))
    write(root, "02", 1, gesture(4, 0, range(24)))
    (root / "README.txt").write_text("not a recording")
    archive = shutil.make_archive(tmp_path / "emg", "zip", root)
    monkeypatch.setattr(keras.utils, "get_file", lambda name, origin: archive)

    emg = load_emg_gestures(root)
    assert emg.context_names[emg.context].tolist() == ["subject_02"] * 3 + ["subject_34"]
    assert (emg.session.tolist(), emg.y.tolist()) == ([0, 1, 1, 0], [3, 0, 0, 2])
    for other in (load_emg_gestures(archive), load_emg_gestures()):
        for field in FIELDS:
            np.testing.assert_array_equal(getattr(other, field), getattr(emg, field))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "no readings"),
        (gesture(12, 0, range(24)), "from 0 to 7. Received: 12"),
        (gesture(1, 0, range(23)), "no gesture in it lasts"),
        (gesture(1, 0, [0, 200]), "between -0.00128 and 0.00127"),
        ([f"{line}\t0" for line in gesture(1, 0, [0, 1])], "11 columns"),
        (["1\t2", *gesture(1, 0, [0, 1])], "number of columns changed"),
        ([line.replace(".", ",") for line in gesture(1, 0, [0, 1])], "'0,0'"),
    ],
)
def test_a_bad_recording_is_named(tmp_path, lines, message):
    write(tmp_path, "05", 2, lines)
    with pytest.raises(ValueError, match=f"05/2_raw_data.*{message}"):
        load_emg_gestures(tmp_path)


@pytest.mark.parametrize("order", [[9, *range(9)], [0, 2, 1, *range(3, 10)]])
def test_moved_columns_are_refused(tmp_path, order):
    rows = [np.array(line.split())[order] for line in [HEADER, *gesture(1, 0, range(24))]]
    header, *lines = map("\t".join, rows)
    write(tmp_path, "05", 2, lines, header=header)
    with pytest.raises(ValueError, match=r"05/2_raw_data.*first line must name"):
        load_emg_gestures(tmp_path)


def test_a_wrong_path_is_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.zip"):
        load_emg_gestures(tmp_path / "absent.zip")
    with pytest.raises(ValueError, match="holds none"):
        load_emg_gestures(tmp_path)
    (tmp_path / "page.zip").write_text("<html>")
    with pytest.raises(ValueError, match=r"page\.zip is no zip archive"):
        load_emg_gestures(tmp_path / "page.zip")
    for copy in ("old", "new"):
        write(tmp_path / copy, "01", 1, gesture(1, 0, range(24)))
    with pytest.raises(ValueError, match="subject 01 twice"):
        load_emg_gestures(tmp_path)


def test_a_failed_download_says_what_to_do(monkeypatch):
    def fail(name, origin):
        raise Exception("URL fetch failure")

    monkeypatch.setattr(keras.utils, "get_file", fail)
    with pytest.raises(OSError, match=r"URL fetch failure.*pass the file as `path`"):
        load_emg_gestures()


def test_a_real_subject_gives_the_prepared_windows(data_folder):
    emg = load_emg_gestures(data_folder / "uci_emg_subject_01.zip")
    with np.load(data_folder / "uci_emg.npz") as prepared:
        rows = prepared["context"] == 0
        for field in ("x", "y", "context", "session"):
            np.testing.assert_array_equal(getattr(emg, field), prepared[field][rows])
        np.testing.assert_array_equal(emg.class_names, prepared["class_names"])
        assert emg.context_names.tolist() == [prepared["context_names"][0]]
