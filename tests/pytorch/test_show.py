"""`onmt-gradlog show`."""

import re

from onmt_gradlog import watch
from onmt_gradlog.cli.main import main
from onmt_gradlog.store.reader import Run
from tests.support.small_loop import sgd, step


def test_the_best_score_follows_the_metrics_direction(model, options, capsys):
    optimizer, names = sgd(model), ["mse", "val_MAE", "BLEU", "f1", "jitter", "tokens_per_second"]
    with watch(model, optimizer, **options) as watcher:
        for value in (2, 1, 4, 3):
            step(model, optimizer)
            watcher.log_validation(**dict.fromkeys(names, value))
    main(["show", str(options["gradlog_dir"])])
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert rows["last"].split() == ["last", "best", "lowest", "highest"]
    found = [re.findall(r"(\d) \(step \d\)|-", rows[name]) for name in names]
    assert found == [["3", "1", "", ""]] * 2 + [["3", "4", "", ""]] * 2 + [["3", "", "1", "4"]] * 2


def test_show_gives_one_finished_step_while_training_goes_on(model, options, monkeypatch, capsys):
    optimizer, read = sgd(model), Run.scalars

    def step_and_read(*args, **kwargs):
        step(model, optimizer)
        return read(*args, **kwargs)

    with watch(model, optimizer, **options):
        step(model, optimizer)
        monkeypatch.setattr(Run, "scalars", step_and_read)
        main(["show", str(options["gradlog_dir"])])
    assert re.search(
        r"at step 1\b.*\n +grad norm +weight norm +update ratio", capsys.readouterr().out
    )


def test_show_compares_runs_whose_options_are_the_same(model, tmp_path, capsys):
    for name in "ab":
        with watch(model, optimizer := sgd(model), gradlog_dir=tmp_path / name, log_gradients=True):
            step(model, optimizer)
    main(["show", str(tmp_path / "a"), str(tmp_path / "b")])
    assert "No recorded option differs" in capsys.readouterr().out
