"""The scripts that repeat the SBN paper's experiments, on small made-up data."""

import csv

import numpy as np
import pytest
from sklearn.metrics import f1_score

pytestmark = pytest.mark.one_backend


def write_noise(path, classes):
    """Images that say nothing, and a context a class, which therefore gives the label away."""
    rng = np.random.default_rng(0)
    arrays = {}
    for split, rows in (("train", 64), ("test", 32)):
        arrays[f"x_{split}"] = rng.integers(0, 256, (rows, 32, 32, 3), "uint8")
        arrays[f"y_{split}"] = arrays[f"context_{split}"] = np.arange(rows) % classes
    names = np.arange(classes).astype(str)
    np.savez(path, **arrays, class_names=names, context_names=names)


def run_twice(script, tmp_path, monkeypatch, *flags):
    """The rows of a smoke run, having checked that starting it again trains nothing."""
    out = tmp_path / "out"
    argv = ["--data", str(tmp_path), "--preset", "smoke", "--out", str(out), *flags]
    script.main(argv)
    text = (out / "results.csv").read_text()
    monkeypatch.setattr(
        script, "train", lambda *_, **__: pytest.fail("a finished run was repeated")
    )
    script.main(argv)
    assert (out / "results.csv").read_text() == text
    assert (out / "curves.png").is_file()
    return list(csv.DictReader(text.splitlines()))


def assert_scored(rows, logits, classes=4):
    """Each row holds the scores of one array of logits, on the labels of `write_noise`."""
    for row, values in zip(rows, logits, strict=True):
        labels, guesses = np.arange(len(values)) % classes, values.argmax(axis=1)
        f1 = f1_score(labels, guesses, average="macro")
        assert float(row["accuracy"]) == pytest.approx(100 * np.mean(labels == guesses), abs=1e-3)
        assert float(row["f1"]) == pytest.approx(100 * f1, abs=1e-3)


def test_cnn_kmeans(example, tmp_path, monkeypatch, predicted):
    write_noise(tmp_path / "cifar10.npz", 4)
    flags = ["--methods", "sbn", "--contexts", "3", "--seeds", "5"]
    rows = run_twice(example("cnn_kmeans"), tmp_path, monkeypatch, *flags)
    assert [tuple(row.values())[:5] for row in rows] == [
        (method, "3", "5", epoch, "all") for epoch in "12" for method in ("sbn", "sbn-unknown")
    ]
    assert_scored(rows, [logits for _, _, logits in predicted])
    (model, _, _), (by_hand, (_, context), _) = predicted[-2:]
    norm = model.get_layer("norm_1")
    assert by_hand.get_layer("norm_1") is norm and (context == -1).all()
    priors, seen = norm.get_weights()[-2:]
    np.testing.assert_allclose(priors, seen / (2 * 64), atol=1e-6)  # the clusters' shares


def test_vit_cifar100(example, tmp_path, monkeypatch, predicted):
    write_noise(tmp_path / "cifar100.npz", 4)
    flags = ["--methods", "bn", "sbn"]
    rows = run_twice(example("vit_cifar100"), tmp_path, monkeypatch, *flags)
    accuracy = {(row["method"], row["setting"]): float(row["accuracy"]) for row in rows}
    assert list(accuracy) == [("bn", ""), ("bn+mask", ""), ("sbn", "4"), ("sbn-unknown", "4")]
    assert accuracy["bn+mask", ""] == 100 and accuracy["bn", ""] < 60
    assert_scored([rows[0], *rows[2:]], [logits for _, _, logits in predicted])
    (_, (_, known), _), (_, (_, unknown), _) = predicted[-2:]
    assert (known == np.arange(32) % 4).all() and (unknown == -1).all()
    curves = (tmp_path / "out" / "curves.csv").read_text()
    assert curves.count("training error") == curves.count("validation error") == 4


def test_adamatch_never_reads_the_targets_training_labels(
    example, tmp_path, monkeypatch, predicted
):
    for name in ("home", "away"):
        write_noise(tmp_path / f"{name}.npz", 4)
        with np.load(tmp_path / f"{name}.npz") as file:
            arrays = {key: file[key] for key in file if "context" not in key}
        np.savez(tmp_path / f"{name}.npz", **arrays)
    script, flags = example("adamatch"), ["--source", "home", "--target", "away"]
    first = tmp_path / "first"
    script.main([*f"--data {tmp_path} --preset smoke --out {first} --methods sbn".split(), *flags])

    np.savez(tmp_path / "away.npz", **{**arrays, "y_train": arrays["y_train"][::-1]})
    rows = run_twice(script, tmp_path, monkeypatch, *flags, "--methods", "sbn", "source-only")
    assert [(row["method"], row["setting"], row["epoch"], row["context"]) for row in rows] == [
        (method, "home to away", epoch, context)
        for method in ("sbn", "source-only")
        for epoch in "12"
        for context in ("home", "away")
    ]
    assert_scored(rows, [logits for _, _, logits in predicted[-8:]])
    assert [set(inputs[1]) for _, inputs, _ in predicted[:2]] == [{0}, {1}]
    curves = (tmp_path / "out" / "curves.csv").read_text()
    assert curves.startswith((first / "curves.csv").read_text())
    assert curves.count("pseudo-labels kept") == 2
