import runpy
from pathlib import Path

import numpy as np
import pytest

from benchmarks import peers

SCRIPT = Path(__file__).parents[2] / "examples" / "new_subjects.py"
pytestmark = pytest.mark.one_backend


@pytest.fixture(scope="module")
def main():
    return runpy.run_path(str(SCRIPT))["main"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Six subjects, whose sensors have offsets far larger than the difference between classes."""
    rng, rows = np.random.default_rng(0), np.arange(6 * 96)
    subject, y = rows // 96, rows % 3
    x = 2 * np.eye(3)[y] + 8 * rng.normal(size=(6, 3))[subject]
    x = x[:, None] + 0.5 * rng.normal(size=(len(y), 24, 3))
    path = tmp_path_factory.mktemp("data") / "sensors.npz"
    np.savez(path, x=x, y=y, context=subject, session=rows // 48 % 2, context_names=list("abcdef"))
    return path


def test_adapting_recovers_the_held_out_subjects(main, path, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(peers, "COUNTS", (0, 1, 5))
    monkeypatch.delitem(peers.PEERS, "pyRiemann")  # tests/test_peers.py has it.
    main(["--data", str(path), "--steps", "20", "--picture", str(tmp_path / "subjects.png")])
    rows = {line[:22].strip(): line[22:].split() for line in capsys.readouterr().out.splitlines()}
    assert rows["labels of each class"] == ["0", "1", "5"] and rows["own LDA"][0] == "-"
    assert float(rows["ContextModel"][-1]) > 90 > float(rows["shared LDA"][-1])
    assert (tmp_path / "subjects.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--data", "no-such.zip"], "no-such.zip"), (["--steps", "0"], "--steps >= 1")],
)
def test_bad_arguments_end_with_a_message(main, capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
