"""`check` on what only OpenNMT-py does, in each of its generations."""

import pytest

from tests.support.project import SIZE_KEY, TRANSFORMER, VERSION


def found(run):
    return {(finding.rule, finding.name, finding.severity) for finding in run.findings()}


@pytest.mark.core
def test_the_options_and_the_first_steps_are_checked(project):
    result, run = project.check(0, batch_size=8)
    assert result.lines("No problem found in this config")
    assert len(run.steps()) == 10
    counts = run.checks().set_index("rule").loc["line_counts_differ", "outcome"]
    assert counts == ("passed" if VERSION >= (2,) else "not_run")
    _, run = project.check(4, **TRANSFORMER | {"position_encoding": False})
    assert {"bad_initialization", "bad_schedule", "order_ignored"} <= {f[0] for f in found(run)}


@pytest.mark.core
def test_a_resume_keeps_the_rate(project):
    project.stock()
    _, run = project.check(4, train_from="stock_step_3.pt", train_steps=30, learning_rate=0.5)
    assert found(run) == {("option_ignored", "learning_rate", "problem")}
    assert run.steps()["learning_rate"].unique().tolist() == [1]


def test_keys_that_have_no_effect(project):
    keys = {SIZE_KEY: None, "rnn_size": 16, "tracker_token": "s3cret", "src_seq_length_trunc": 4}
    result, run = project.check(4, **keys, enc_layers=1, src_seq_length=100)
    assert found(run) == {
        ("option_ignored", "rnn_size", "problem"),
        ("option_ignored", "enc_layers", "problem"),
        ("option_ignored", "tracker_token", "note"),
        ("option_ignored", "src_seq_length_trunc", "note"),
        ("option_ignored", "src_seq_length", "note"),
    }
    assert "s3cret" not in result.log


def test_a_vocabulary_with_windows_line_ends(project):
    (project / "vocab.src").write_bytes(project.read("vocab.src").replace("\n", "\r\n").encode())
    (finding,) = project.check(4)[1].findings()
    assert finding.rule == "unknown_tokens" and "vocab.src has Windows line ends" in finding.message


def test_stocks_own_crash_shows_under_its_cause(project):
    _, run = project.check(4, truncated_decoder=3)
    assert [finding.rule for finding in run.findings()] == ["known_crash", "crashed"]
    assert "truncated_decoder" in run.verdict()


def test_flags_reach_the_framework_and_bad_usage_is_refused(project):
    config = project.config()
    assert project.command("check", "-config", config, "-optim", "adam", expect=4).lines("for SGD")
    assert project.command("check", expect=2).lines("give -config, or -model")
    project.command("check", "-config", "none.yaml", expect=2)
    (project / "vocab.src").unlink()
    assert project.command("check", "-config", config, expect=2).lines("onmt_build_vocab")
