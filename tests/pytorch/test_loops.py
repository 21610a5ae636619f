"""`watch`, as people really call it."""

import copy
import math
import os
import re
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn

from onmt_gradlog import GradlogError, NonFiniteGradient, open_run, watch
from onmt_gradlog.cli.main import main
from onmt_gradlog.store.reader import Run
from tests.support import events, slow

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def options(tmp_path):
    return {"gradlog_dir": tmp_path / "run", "log_gradients": True, "log_updates": True}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def step(model, *optimizers, factor=1.0, watcher=None):
    model.zero_grad()
    loss = (model(X) - X).square().mean() * factor
    loss.backward()
    if watcher:
        watcher.log_loss(loss)
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm()
    for optimizer in optimizers:
        optimizer.step()
    return norm.item()


def test_a_layer_added_later_is_recorded_guarded_and_edited(model, options):
    optimizer, edited = sgd(model), []
    edit = {"use": lambda grads, context: edited.append(len(context.history)), "history": 1}
    with watch(model, optimizer, **options, gradlog_edits=[edit]):
        step(model, optimizer)
        model.append(late := nn.Linear(4, 4))
        optimizer.add_param_group({"params": late.parameters()})
        norm = step(model, optimizer)
        late.bias.register_hook(lambda grad: grad * math.nan)
        with pytest.raises(NonFiniteGradient, match=r"3\.bias"):
            step(model, optimizer)
    run = open_run(options["gradlog_dir"])
    assert run.steps()["grad_norm"][1] == pytest.approx(norm)
    assert run.scalars("update", "3", "norm")["step"].tolist() == [2]
    assert (edited, len(run.info["parameters"])) == ([4, 6], 6)
    assert late.bias.isfinite().all()


@pytest.mark.slow
def test_without_a_block_it_records_until_the_exit_and_needs_no_framework(tmp_path):
    script = """
import sys, torch, onmt_gradlog
sys.modules.update(onmt=None, eole=None)
model = torch.nn.GRU(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model.spare = torch.nn.Linear(1, 1)
onmt_gradlog.watch(model, optimizer, log_hidden_states=True)
model(torch.ones(3, 2))[0].sum().backward()
optimizer.step()
from onmt_gradlog.cli import main, train
for command in (train.main, train.main_for_eole, lambda: main.main(["translate"])):
    try:
        command()
    except SystemExit as stop:
        assert stop.code == 2
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("which cannot be imported") == 3
    run = open_run(tmp_path / "gradlog")
    assert run.state_steps == [1]
    assert [(f.rule, f.name) for f in run.findings()] == [("not_optimized", "spare.weight")]


def test_a_caught_stop_leaves_the_next_row_clean(model, options):
    optimizer = sgd(model)
    with watch(model, optimizer, **options) as watcher:
        with pytest.raises(NonFiniteGradient):
            step(model, optimizer, factor=math.nan, watcher=watcher)
        step(model, optimizer, watcher=watcher)
    row = open_run(options["gradlog_dir"]).steps().iloc[1]
    assert (row["micro_batches"], row["skipped"], math.isfinite(row["loss"])) == (1, False, True)


def test_start_step_continues_a_run_and_validation_follows_its_step(model, options):
    optimizer = sgd(model)
    for epoch in range(3):
        watcher = watch(model, optimizer, **options, start_step=1 + 2 * epoch)  # None is closed.
        step(model, optimizer)
        step(model, optimizer)
        watcher.log_validation(accuracy=torch.tensor(epoch / 4))
    watcher.close()
    run = open_run(options["gradlog_dir"])
    assert run.steps()["step"].tolist() == [1, 2, 3, 4, 5, 6]
    assert run.validation().to_numpy().tolist() == [
        [2, "accuracy", 0],
        [4, "accuracy", 0.25],
        [6, "accuracy", 0.5],
    ]
    assert [
        e.step for e in events.read(run.path / "tensorboard").Scalars("0_overview/accuracy")
    ] == [2, 4, 6]
    assert "step" not in vars(optimizer)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.cell = nn.LSTM(4, 4, 2), nn.GRUCell(4, 4)

    def forward(self, x):
        return self.cell(self.rnn(x[None])[0][0])


@pytest.mark.slow
def test_a_compiled_model_and_a_compiled_step(options):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    net = Net()
    model, twin = (torch.compile(own, backend=backend) for own in (net, copy.deepcopy(net)))
    optimizer, plain = sgd(model), sgd(twin)
    with watch(model, optimizer, **options, log_hidden_states=True, gradlog_state_every=3):
        optimizer.step = torch.compile(optimizer.step, backend=backend)
        for _ in range(7):
            step(model, optimizer)
            step(twin, plain)
    run = open_run(options["gradlog_dir"])
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    assert set(run.scalars(level="group")["name"]) == {"model", "_orig_mod", "rnn", "cell"}
    assert set(run.scalars(level="parameter")["name"]) == dict(model.named_parameters()).keys()
    assert set(run.scalars(level="layer")["name"]) == {"rnn.l0", "rnn.l1", "cell"}
    assert run.state_steps == [1, 3, 6]
    assert {"rnn.l1.dc", "cell.l0.dh"} <= run.sentences(6)[0].states.keys()
    assert any("add_" in code for code in graphs)  # The optimizer's own work is still compiled.
    assert not any("norm" in code or "numpy" in code for code in graphs)


def test_a_lazy_layer(options):
    model = nn.Sequential(nn.LazyLinear(4))
    optimizer = sgd(model)
    with watch(
        model, optimizer, **options, gradlog_edits=[{"use": "scale", "options": {"factor": 2}}]
    ):
        norm = step(model, optimizer)
    norms = (
        open_run(options["gradlog_dir"])
        .scalars(name="model", stat="norm")
        .set_index("kind")["value"]
    )
    assert norms[["grad", "applied_grad", "update"]].tolist() == pytest.approx(
        [norm, 2 * norm, 0.2 * norm]
    )


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", ["csr", "conjugate"])
def test_unusual_gradients(options, form):
    values = torch.tensor([[1.0, 0.0], [0.0, -3.0]])
    gradient = values.to_sparse_csr() if form == "csr" else torch.complex(values, values + 1).conj()
    model = nn.ParameterDict({"w": nn.Parameter(gradient.clone())})
    optimizer = sgd(model)
    with watch(model, optimizer, **options, gradlog_tensor_every=1, gradlog_cosines=True):
        model["w"].grad = gradient
        optimizer.step()
    run, dense = open_run(options["gradlog_dir"]), gradient.to_dense().resolve_conj()
    real = torch.view_as_real(dense) if dense.is_complex() else dense
    slow.assert_statistics(slow.by_name(run.scalars("grad"))["w"], real)
    assert run.scalars("update", "w", "ratio")["value"].item() == pytest.approx(0.1)
    if form == "csr" or torch.__version__ >= "2.3":
        assert torch.equal(run.tensors(1)["grad/w"], dense)


@pytest.mark.parametrize("second_is_watched", [False, True])
def test_a_layer_that_another_optimizer_trains_is_no_finding(model, tmp_path, second_is_watched):
    optimizers = [sgd(model[0]), sgd(model[2])]
    watchers = [
        watch(model, optimizer, log_gradients=True, gradlog_dir=tmp_path / str(number))
        for number, optimizer in enumerate(optimizers[: 1 + second_is_watched])
    ]
    for _ in range(3):
        step(model, *optimizers)
    for number, watcher in enumerate(watchers):
        watcher.close()
        assert open_run(tmp_path / str(number)).findings() == []


@pytest.mark.parametrize(
    ("optimizer", "cure"),
    [([], "call it for each"), (object(), "the torch optimizer that it wraps")],
)
def test_what_is_no_optimizer(model, options, optimizer, cure):
    with pytest.raises(GradlogError, match=cure):
        watch(model, optimizer, **options)


@pytest.mark.parametrize("clips", [False, True])
def test_a_loop_that_clips_by_itself_is_told_once(model, options, caplog, clips):
    optimizer = sgd(model)
    with watch(model, optimizer, **options):
        for _ in range(20):
            step(model)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1 if clips else 100)
            optimizer.step()
    assert caplog.text.count("keeps sitting at 0.1,") == caplog.text.count("keeps sitting") == clips


def test_layers_partition_the_parameters(options):
    model = nn.Sequential(Net(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    with watch(model, optimizer := sgd(model), **options, gradlog_include="1.0.bias"):
        step(model, optimizer)
    found = open_run(options["gradlog_dir"]).scalars("grad", stat="norm", level="layer")
    rnn = model[0].rnn.all_weights
    members = {
        "0.rnn.l0": rnn[0],
        "0.rnn.l1": rnn[1],
        "0": model[0].cell.parameters(),
        "1": model[1].parameters(),
    }
    expected = {
        k: torch.cat([p.grad.flatten() for p in own]).norm().item() for k, own in members.items()
    }
    assert dict(zip(found["name"], found["value"], strict=True)) == pytest.approx(expected)


def as_ranks(workspace, body):
    def run(rank):
        rendezvous = f"file://{workspace / 'rendezvous'}"
        distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
        torch.manual_seed(0)
        body(rank, Net())
        distributed.barrier()

    for process in [workspace.start(lambda rank=rank: run(rank)) for rank in (0, 1)]:
        process.wait()


@pytest.mark.parametrize("averages", [True, False])
def test_ranks_share_a_folder_and_skip_and_stop_together(workspace, averages):
    def body(rank, net):
        model = nn.parallel.DistributedDataParallel(net) if averages else net
        options = {"log_gradients": True, "log_hidden_states": True, "gradlog_max_skips": 2}
        with watch(model, optimizer := sgd(model), gradlog_on_nonfinite="skip", **options):
            for factor in (1, math.nan, 1, math.nan):
                step(model, optimizer, factor=factor if rank else 1)
            with pytest.raises(NonFiniteGradient):
                step(model, optimizer, factor=math.nan if rank else 1)
        torch.save(net.state_dict(), f"{rank}.pt")

    as_ranks(workspace, body)
    run = open_run(workspace / "gradlog")
    assert run.steps()["skipped"].tolist() == [False, True, False, True, True]
    assert {"rnn", "cell"} <= set(run.scalars(level="group")["name"])
    assert "rnn.l0.h" in run.sentences(1)[0].states
    torch.testing.assert_close(*(torch.load(workspace / f"{n}.pt") for n in (0, 1)), atol=0, rtol=0)
    assert sorted(os.listdir(run.path)) == [
        ".lock",
        "launch-0001-step-1",
        "manifest.json",
        "tensorboard",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("watched", [[0], [0, 1]])
def test_ranks_with_their_own_folder_or_none_wait_for_nobody(workspace, watched):
    def body(rank, net):
        optimizer = sgd(model := nn.parallel.DistributedDataParallel(net))
        if rank in watched:
            watch(model, optimizer, log_hidden_states=True, gradlog_dir=f"rank-{rank}")
        step(model, optimizer)

    as_ranks(workspace, body)
    assert [open_run(workspace / f"rank-{rank}").state_steps for rank in watched] == [[1]] * len(
        watched
    )


@pytest.mark.parametrize(("late_loss", "rules"), [(2.5, []), (3.7, ["spike"])])
def test_a_converged_loss_spikes_when_it_is_worse_than_at_the_start(tmp_path, late_loss, rules):
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, log_gradients=True, gradlog_dir=tmp_path) as watcher:
        for loss in [0.1 + 2.7 * 0.9**step for step in range(100)] + [late_loss]:
            model.weight.grad = torch.ones(1, 1)
            watcher.log_loss(loss)
            optimizer.step()
    assert [finding.rule for finding in open_run(tmp_path).findings()] == rules


def test_a_validation_loss_has_a_tag_of_its_own(model, options):
    optimizer = sgd(model)
    with watch(model, optimizer, **options) as watcher:
        step(model, optimizer, watcher=watcher)
        watcher.log_validation(loss=7.0, grad_norm=8.0, accuracy=0.5)
    board = events.read(options["gradlog_dir"] / "tensorboard")
    training_loss = open_run(options["gradlog_dir"]).steps()["loss"].item()
    assert [e.value for e in board.Scalars("0_overview/loss")] == [pytest.approx(training_loss)]
    for tag, value in {"validation/loss": 7, "validation/grad_norm": 8, "accuracy": 0.5}.items():
        assert [event.value for event in board.Scalars(f"0_overview/{tag}")] == [value]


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


def test_update_ratios_leave_out_frozen_weights(options):
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].weight.detach().mul_(1e4)
    model[0].weight.requires_grad_(False)
    optimizer, before = torch.optim.SGD(model.parameters(), 1e-9), model[0].bias.detach().clone()
    with watch(model, optimizer, **options):
        step(model, optimizer)
        expected = ((model[0].bias - before).norm() / before.norm()).item()
        for _ in range(4):
            step(model, optimizer)
    run = open_run(options["gradlog_dir"])
    for level, name in (("group", "model"), ("layer", "0")):
        assert run.scalars("update", name, "ratio", level)["value"][0] == pytest.approx(expected)
    assert run.findings() == []


def test_only_a_container_whose_contents_do_not_train_is_a_finding(options):
    model = nn.utils.weight_norm(nn.LSTM(4, 4), "weight_hh_l0")
    model.trained, model.forgotten = [nn.Linear(4, 4)], [nn.Linear(4, 4)]
    optimizer, other = sgd(model), sgd(model.trained[0])
    with watch(model, optimizer, **options):
        for _ in range(2):
            model.zero_grad()
            model.forgotten[0](model.trained[0](model(X)[0])).square().mean().backward()
            optimizer.step()
            other.step()
    findings = open_run(options["gradlog_dir"]).findings()
    assert [(finding.rule, finding.name) for finding in findings] == [
        ("not_optimized", "forgotten")
    ]


@pytest.mark.parametrize("later_steps", [1, 30])
def test_a_swapped_optimizer_gets_one_warning(model, options, caplog, later_steps):
    optimizer, successor = sgd(model), torch.optim.Adam(model.parameters())
    with watch(model, optimizer, **options):
        step(model, optimizer)
        for _ in range(later_steps):
            step(model, successor)
        assert bool(caplog.messages) == (later_steps == 30)
    (warning,) = caplog.messages
    assert "another optimizer (Adam)" in warning
    assert "Call watch() again" in warning


def test_optimizers_that_take_turns_get_no_warning(model, options, caplog):
    optimizer, other = sgd(model), sgd(model)
    with watch(model, optimizer, **options):
        for _ in range(30):
            step(model, optimizer, other)
    assert caplog.messages == []


def test_a_loop_that_never_steps_gets_a_warning(model, options, caplog):
    with watch(model, sgd(model), **options):
        step(model)
    (warning,) = caplog.messages
    assert "Call optimizer.step()" in warning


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
