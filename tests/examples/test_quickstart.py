import re
import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "quickstart.py"


@pytest.mark.one_backend
def test_adapting_rescues_the_new_camera_and_writes_no_file(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(SCRIPT))
    scores = re.findall(r"(?:adapted|labels): ([\d.]+)%$", capsys.readouterr().out, re.MULTILINE)
    before, unlabelled, labelled = map(float, scores)
    assert before < 30
    assert min(unlabelled, labelled) > 75
    assert not list(tmp_path.iterdir())
