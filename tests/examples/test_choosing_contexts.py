import keras
import numpy as np
import pytest

from keras_sbn import SupervisedBatchNormalization, datasets

pytestmark = pytest.mark.one_backend


def test_compare_contexts_on_a_table(example, tmp_path, capsys):
    rows = [
        f"{'ab'[i % 2]},{i % 3 or ''},{i % 5 * 50},{i % 4 // 2},{i % 4 // 2}" for i in range(100)
    ]
    (tmp_path / "heart_disease.csv").write_text("\n".join(["site,age,chol,num,disease", *rows]))
    script = example("compare_contexts")
    x, _, _ = script.read_heart(tmp_path / "heart_disease.csv")
    assert x.shape == (100, 2) and not x[::3, 0].any() and not x[::5, 1].any()
    flags = ["--data", str(tmp_path), "--epochs", "1", "--repeats", "2"]
    script.main(["heart", *flags, "--picture", str(tmp_path / "report.png")])
    assert "sbn-unknown" in capsys.readouterr().out and (tmp_path / "report.png").is_file()


def test_with_one_norm_the_shared_posterior_is_the_layers_own(example):
    script = example("unknown_context")
    images, context = keras.Input((2, 2, 1)), keras.Input((), dtype="int32")
    norm = SupervisedBatchNormalization(2, momentum=0.0, priors=[1, 3])
    model = keras.Model([images, context], norm([images * 2, context]))
    x, ids = np.random.default_rng(0).normal(size=(8, 2, 2, 1)), np.arange(8) % 2
    model([x + ids[:, None, None, None] / 2, ids], training=True)
    shared = script.with_memberships(model, 2).predict(
        [x, script.shared_posterior(model, x)], verbose=0
    )
    np.testing.assert_allclose(shared, model.predict([x, np.full(8, -1)], verbose=0), atol=1e-4)


def test_the_spread_is_the_sample_deviation_over_seeds(example, capsys):
    example("unknown_context").print_table(["a", "b"], {"bn": [[1, 10], [2, 20], [3, 30]]})
    assert " ".join(capsys.readouterr().out.split()).endswith("bn 2.0 +- 1.0 20.0 +- 10.0")


def test_both_methods_start_from_the_same_kernels(example):
    data, kernels = datasets.load_simulated_digits(), []
    for method in ("bn", "sbn"):
        keras.utils.set_random_seed(0)
        layers = example("unknown_context").build(method, data).layers
        kernels.append([layer.kernel.numpy() for layer in layers if hasattr(layer, "kernel")])
    assert len(kernels[0]) == 5
    for bn, sbn in zip(*kernels, strict=True):
        np.testing.assert_array_equal(bn, sbn)
