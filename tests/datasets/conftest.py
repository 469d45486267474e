import numpy as np
import pytest


@pytest.fixture
def write_npz(tmp_path):
    """Writes a small random set as `tmp_path/name.npz`, and returns its arrays."""

    def write(name, shape=(6, 6, 1), rows=(12, 6), **changes):
        rng = np.random.default_rng(list(name.encode()))
        arrays = {"class_names": np.array(["a", "b", "c"])}
        for split, count in zip(("train", "test"), rows, strict=True):
            arrays[f"x_{split}"] = rng.integers(0, 256, (count, *shape), dtype=np.uint8)
            arrays[f"y_{split}"] = (np.arange(count) % 3).astype(np.uint8)
        arrays = {key: value for key, value in (arrays | changes).items() if value is not None}
        np.savez(tmp_path / f"{name}.npz", **arrays)
        return arrays

    return write
