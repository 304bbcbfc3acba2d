"""Sweeps: their logic over fake trials, and then one on real processes."""

import json
import math
import os
import signal
import threading
import time

import keras
import pytest

import orchestrator as orch
from orchestrator.api import launch
from orchestrator.runs.folder import ASKED_SPEC, RunFolder
from orchestrator.sweeps.sweeper import Sweeper
from tests.support.commands import ORCH, Shell, events_of, eventually

MODEL = """
import keras

def build(hparams):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1 / hparams["slowness"]), "mse")
    return model
"""
JOB = """
model: model.py:build
hparams: {slowness: 1000, x: 0}
data: {train: rows.csv, eval: rows.csv, label: y}
train: {steps: 30, schedule: cosine}
eval: {every: 10}
checkpoint: {every: 10}
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "rows.csv").write_text("x,y\n1,3\n-1,-1\n")

    def job(sweep, *overrides):
        (tmp_path / "job.yaml").write_text(f"{JOB}sweep: {json.dumps(sweep)}")
        return orch.Job.from_yaml(tmp_path, overrides)

    return job


class FakeLauncher:
    """In place of `launch.start`: sweeps run in this thread, and trials report a formula."""

    def __init__(self, score, pace=0.0):
        self.score = score
        self.pace = pace
        self.specs = []  # of the trials that were started
        self.variables = []
        self.most_live = 0  # the most trials that ran at once
        self._live = set()

    def __call__(self, folder, spec, address, detach, variables=None):
        folder.begin()
        folder.write_spec(spec, ASKED_SPEC)
        if spec.sweep:
            Sweeper(folder, address, pace=0.002).attend()
        else:
            self.specs.append(spec)
            self.variables.append(variables)
            threading.Thread(
                target=self._train, args=(folder, spec, self._hold_lease(folder))
            ).start()
        return orch.Run(folder)

    def _hold_lease(self, folder):
        self._live.add(folder)
        self.most_live = max(self.most_live, len(self._live))
        return os.dup(int(folder.lease.share_with_child()[0]))

    def _train(self, folder, spec, lease):
        folder.record("plan", steps=3)
        try:
            for step in 1, 2, 3:
                folder.record("eval", step=step, metrics={"loss": self.score(spec, step)})
                time.sleep(self.pace)
                if stop := folder.wanted().stop:
                    return folder.end(stop)
            folder.record("export", weights_sha256=folder.location)
            folder.end("succeeded")
        except ArithmeticError as error:
            folder.end("failed", reason=str(error))
        finally:
            self._live.remove(folder)
            os.close(lease)


@pytest.fixture
def sweep(job, tmp_path, monkeypatch):
    def sweep(settings, score, *overrides, output="sweep", pace=0.0):
        launcher = FakeLauncher(score, pace)
        monkeypatch.setattr(launch, "start", launcher)
        run = orch.sweep(job(settings, *overrides), tmp_path / output)
        run.launcher = launcher
        return run

    return sweep


def tried(run):
    return [t["params"] for t in sorted(run.status()["trials"], key=lambda t: t["trial"])]


def test_a_grid_tries_each_point_once_and_ranks_them_past_a_failure(sweep):
    space = {"hparams.x": {"int_uniform": [0, 2]}, "train.steps": [50, 70]}
    settings = {"search": "grid", "space": space, "parallel": 2}
    run = sweep(settings, lambda spec, _: spec.train.steps / spec.hparams["x"], pace=0.05)
    status = run.status()
    assert (status["state"], status["step"], run.launcher.most_live) == ("succeeded", 6, 2)
    assert [(t["state"], t["value"]) for t in status["trials"]] == [
        *(("succeeded", value) for value in (25, 35, 50, 70)), *[("failed", None)] * 2,
    ]  # fmt: skip
    assert status["best"]["params"] == {"hparams.x": 2, "train.steps": 50}
    assert run.best_trial().output == status["weights_sha256"] == status["best"]["output"]
    assert all(spec.train.schedule.steps == spec.train.steps for spec in run.launcher.specs)


@pytest.mark.parametrize(("workers", "shown"), [(1, ["4", "5"]), (2, ["4,5", "6,7"])])
def test_trials_side_by_side_get_gpus_of_their_own(sweep, monkeypatch, workers, shown):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    settings = {"search": "grid", "space": {"hparams.x": [1, 2]}, "parallel": 2}
    cluster = f"cluster={{workers: {workers}, gpus_per_worker: 1}}"
    together = threading.Barrier(2, timeout=60)
    run = sweep(settings, lambda *_: together.wait(), cluster)
    assert run.launcher.most_live == 2
    assert [each["CUDA_VISIBLE_DEVICES"] for each in run.launcher.variables] == shown


def test_a_model_based_search_closes_in_where_a_random_one_does_not(sweep):
    def score(spec, step):
        return abs(math.log10(spec.hparams["x"]) + 3)

    late = {}
    for search in "random", "tpe":
        space = {"hparams.x": {"log_uniform": [1e-9, 1]}}
        run = sweep({"search": search, "space": space, "trials": 24}, score, output=search)
        late[search] = sorted(score(spec, 0) for spec in run.launcher.specs[12:])[6]
    assert late["tpe"] < late["random"] / 2


def test_a_sweep_that_is_extended_tries_what_a_longer_one_would(sweep, tmp_path):
    space = {
        "hparams.x": {"uniform": [0, 1]},
        "hparams.sizes": [[1], [2, 3]],
        "seed": {"int_log_uniform": [1, 99]},
    }

    def score(spec, step):
        return spec.hparams["x"]

    whole = sweep({"space": space, "trials": 9}, score, output="whole")
    short = sweep({"space": space, "trials": 7}, score)
    (tmp_path / "model.py").write_text("def build(): ...")
    assert tried(orch.resume(short, ["sweep.trials=9"])) == tried(whole)
    assert RunFolder(f"{short.output}/trials/8").code().files == {"model.py": MODEL.encode()}
    with pytest.raises(orch.JobError, match=r"train.steps can't change when a sweep resumes"):
        orch.resume(short, ["train.steps=99"])
    with pytest.raises(orch.JobError, match=r"holds another job: model.py differs"):
        sweep({"space": space, "trials": 9}, score)


def test_a_trial_below_the_median_is_pruned_and_never_wins(sweep):
    settings = {
        "search": "grid",
        "space": {"hparams.x": [2, 4, 9, 1]},
        "prune": True,
        "mode": "min",
    }
    run = sweep(settings, lambda spec, step: spec.hparams["x"] / step, pace=0.3)
    assert [(t["trial"], t["state"]) for t in run.status()["trials"]] == [
        (3, "succeeded"), (0, "succeeded"), (1, "succeeded"), (2, "pruned"),
    ]  # fmt: skip
    assert len(events_of(orch.get_run(f"{run.output}/trials/2"), "eval")) < 3


def test_a_sweep_fails_if_every_trial_does_or_its_metric_is_unknown(sweep):
    with pytest.raises(orch.RunFailed, match=r"no trial succeeded. The first: division by zero"):
        sweep({"space": {"seed": [1, 2]}, "trials": 2}, lambda *_: 1 / 0).wait()
    with pytest.raises(orch.JobError, match=r"job.yaml:8: sweep.metric: .* Did you mean 'loss'"):
        sweep({"space": {"seed": [1, 2]}, "metric": "val_loss"}, lambda *_: 1).wait()


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"trials": 3}, "sweep.space: this key is required"),
        ({"space": {"lr": [1]}}, "Did you mean 'hparams.lr'"),
        ({"space": {"cluster.workers": [1, 2]}}, "searches only these keys"),
        ({"space": {"hparams.x": {"loguniform": [1, 2]}}}, "Did you mean 'log_uniform'"),
        ({"space": {"hparams.x": {"log_uniform": [0, 2]}}}, "must lie above 0"),
        ({"space": {"hparams.x": {"uniform": [2, 1]}}}, "first end must be below"),
        ({"space": {"hparams.x": {"uniform": [1, 2]}}, "search": "grid"}, "a grid needs choice"),
        ({"space": {"hparams.x": {"int_uniform": [1, 10**9]}}, "search": "grid"}, "at most 10,000"),
        ({"space": {"train.batch_size": {"uniform": [8, 64]}}}, "whole numbers.*int_uniform"),
        ({"space": {"train.batch_size": [8, 0]}}, "job.yaml:8: .* with 0: train.batch_size"),
        ({"space": {"train.batchsize": [8]}}, "Did you mean 'batch_size'"),
        ({"space": {"seed": [8]}, "metric": "fitness"}, "whether more 'fitness' is better"),
    ],
)
def test_a_flawed_sweep_is_refused_before_any_trial(job, tmp_path, settings, message):
    with pytest.raises(orch.JobError, match=message):
        orch.sweep(job(settings), tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_a_real_sweep_is_interrupted_resumed_and_exported(job, tmp_path):
    job({"search": "grid", "space": {"hparams.slowness": [1000, 0, 4]}, "parallel": 2})
    with Shell(tmp_path) as shell:
        with shell.start(ORCH, "sweep", "job.yaml", "-o", "runs/s") as first:
            eventually(lambda: (tmp_path / "runs/s/trials/1/events.jsonl").exists())
            first.send_signal(signal.SIGINT)
            assert first.wait(120) == 3
        assert {t["state"] for t in shell.json("status", "s")["trials"]} == {"paused"}

        table = [line.split() for line in shell.orch("resume", "s").stdout.splitlines()]
        assert table[0] == ["RANK", "TRIAL", "STATE", "loss", "hparams.slowness"]
        assert [row[:3] for row in table[1:]] == [
            ["1", "2", "succeeded"],
            ["2", "0", "succeeded"],
            ["-", "1", "failed"],
        ]
        shell.orch("export", "s", "-o", "best.keras")
        assert not shell.processes()
    kernel, bias = keras.saving.load_model(tmp_path / "best.keras").get_weights()
    assert (kernel.item(), bias.item()) == pytest.approx((2, 1), abs=0.01)


@pytest.mark.parametrize(
    "key, value", [("optimizer", {"lr": 0.1}), ("schedule", {"decay": "noam", "warmup": 5})]
)
def test_a_search_of_a_rate_that_another_key_replaces_is_refused(key, value):
    job = {"model": "lstm", "problems": ["add_numbers"], "sweep": {"space": "learning_rate"}}
    orch.Job(**job, train={"steps": 9})
    with pytest.raises(orch.JobError, match=f"train.{key} sets the learning rate in its place"):
        orch.Job(**job, train={"steps": 9, key: value})
