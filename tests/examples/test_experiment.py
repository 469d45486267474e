from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.one_backend

LABELS = np.array([0, 0, 0, 1])
RIGHT, HALF_RIGHT = np.eye(2)[LABELS], np.eye(2)[[0, 1, 1, 1]]


@pytest.fixture
def experiment(example):
    return example("experiment")


def test_scores_are_macro_percentages_with_the_last_epoch_last(experiment, tmp_path):
    run = experiment.Run("sbn", 4, 7)
    assert run.score(10, LABELS, HALF_RIGHT, context="usps") == 50
    run.score(2, LABELS, RIGHT, method="sbn-unknown")
    experiment.Results(tmp_path, {}).save(run)
    # Class 0 has precision 1 and recall 1/3, class 1 the reverse; both have an F1 of 1/2.
    assert (tmp_path / "results.csv").read_text().splitlines() == [
        "method,setting,seed,epoch,context,accuracy,precision,recall,f1",
        "sbn-unknown,4,7,2,all,100.0,100.0,100.0,100.0",
        "sbn,4,7,10,usps,50.0,66.6667,66.6667,50.0",
    ]


def test_a_diverged_model_has_no_score(experiment):
    assert np.isnan(experiment.Run("bn", "", 0).score(1, LABELS, RIGHT * np.nan))


def test_only_finished_runs_are_skipped_and_the_summary_takes_last_epochs(experiment, tmp_path):
    for seed, last in enumerate([RIGHT, HALF_RIGHT]):
        run = experiment.Run("bn", "", seed)
        run.score(1, LABELS, 1 - RIGHT)
        run.score(2, LABELS, last)
        experiment.Results(tmp_path, {"filters": (4, 8)}).save(run)
    results = experiment.Results(tmp_path, {"filters": (4, 8)})
    runs = [("bn", "", 0), ("bn", "", 1), ("bn", "", 2), ("bn", 2, 0), ("ln", "", 0)]
    pending = [results.should_train(experiment.Run(*run)) for run in runs]
    assert pending == [False, False, True, True, True]
    assert results.summary().splitlines()[1].split() == ["bn", "all", "2", "75.0", "+-", "35.4"]


def test_other_settings_are_refused_and_nothing_is_lost(experiment, tmp_path):
    experiment.Results(tmp_path, {"epochs": 1})  # no run finished, so it binds nobody
    run = experiment.Run("bn", "", 0)
    run.score(1, LABELS, RIGHT)
    experiment.Results(tmp_path, {"epochs": 2}).save(run)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SystemExit, match="epochs was 2 and is now 3"):
        experiment.Results(tmp_path, {"epochs": 3})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_interrupted_save_is_redone_without_duplicates(experiment, tmp_path, monkeypatch):
    results, run = experiment.Results(tmp_path, {}), experiment.Run("bn", "", 0)
    run.score(1, LABELS, RIGHT)
    run.trace("loss", 1, 0.5)
    replace = Path.replace

    def interrupt(source, target):
        if target.name == "results.csv":
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt)
        results.save(run)
    assert results.should_train(run)
    results.save(run)
    assert (tmp_path / "curves.csv").read_text().splitlines()[1:] == ["bn,,0,1,loss,0.5"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_fingerprint_follows_the_content(experiment):
    x = np.arange(6).reshape(2, 3)
    assert experiment.fingerprint(x.T) == experiment.fingerprint(x.T.copy())
    assert len({experiment.fingerprint(y) for y in (x, x + 1, x.reshape(3, 2), x[:0])}) == 4


def test_a_control_trains_its_method_once(experiment):
    assert experiment.methods_to_train(["sbn-unknown", "bn", "bn+mask"]) == ["sbn", "bn"]


@pytest.mark.parametrize(
    "flags", [["--methods", "batch"], ["--seeds", "-1"], ["--data", "absent"], ["--preset", "gpu"]]
)
def test_bad_flags_are_named(experiment, flags, capsys):
    with pytest.raises(SystemExit):
        experiment.make_parser("", ["bn"]).parse_args(flags)
    message = capsys.readouterr().err.splitlines()[-1]
    assert flags[0] in message and flags[1] in message
