"""`tracking.mlflow`, against a real MLflow server."""

import signal

import pytest

import orchestrator as orch
from orchestrator.bundle.code import Code
from orchestrator.runs import events
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.job import Spec
from orchestrator.tracking.mirror import Mirror
from orchestrator.tracking.mlflow_server import TrackerError
from tests.support import mlflow
from tests.support.commands import events_of, eventually

pytestmark = pytest.mark.slow

JOB = {"model": "m.py:build", "data": {"train": "rows.csv"}, "train": {"steps": 9}}
SCRIPT = """
import keras, numpy as np
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
x = np.ones((8, 2))
model.fit(x, x[:, 0], batch_size=4, epochs=2, validation_data=(x, x[:, 0]), verbose=0)
1 / 0
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlflow.serving(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


def curve_of(run, kind, name):
    return sorted({(event["step"], event["metrics"][name]) for event in events_of(run, kind)})


def test_one_run_has_each_point_once_through_an_outage_a_fault_and_a_resume(server, trial):
    server.is_up = False
    settings = (
        "train.steps=200",
        f"tracking.mlflow={server.url}",
        "name=faults",
        "cluster.workers=1",
    )
    trial.orch(*trial.submit(*settings), "--detach")
    trial.running()
    assert "can't log to" in events_of(trial.handle, "warning")[0]["message"]
    server.is_up = True
    eventually(lambda: b"up to date again" in trial.handle.folder.read("logs/supervisor.log"))
    (live,) = server.runs("faults").values()
    assert live["status"] == "RUNNING" and server.curve(live, "loss")

    trial.signal(signal.SIGKILL, "driver", 0)
    trial.running()
    trial.orch("pause", trial.output)
    assert server.runs("faults")[trial.handle.id]["status"] == "KILLED"
    trial.orch("resume", trial.output, "--set=train.steps=210", "--detach")
    trial.running()
    server.is_up = False
    status = trial.finish()
    assert "`orch resume` sends the rest" in events_of(trial.handle, "warning")[-1]["message"]
    assert "lacks some" in trial.orch("resume", trial.output).stderr
    server.is_up = True
    trial.orch("resume", trial.output)

    (run,) = server.runs("faults").values()
    assert (run["run_id"], run["status"]) == (live["run_id"], "FINISHED")
    assert server.curve(run, "loss") == curve_of(trial.handle, "step", "loss")
    assert len(server.curve(run, "loss")) == 210
    assert server.curve(run, "val_loss") == curve_of(trial.handle, "eval", "loss")
    assert (run["params"]["train.steps"], run["tags"]["now.train.steps"]) == ("200", "210")
    assert run["tags"]["orch.weights_sha256"] == status["weights_sha256"]


def test_a_sweep_of_agents_is_a_parent_with_a_child_for_each_trial(server, tmp_path):
    job = orch.Job(
        rl={"algorithm": "cem", "env": "CartPole-v1", "steps": 100},
        eval={"every": 100, "episodes": 2},
        sweep={"space": {"seed": [1, 2]}, "search": "grid", "parallel": 2},
        tracking={"mlflow": server.url, "experiment": "sweeps"},
    )
    sweep = orch.sweep(job, tmp_path / "sweep")
    sweep.wait()
    runs = server.runs("sweeps")
    parent = runs.pop(sweep.id)
    trials = sorted((trial["trial"], trial["value"]) for trial in sweep.status()["trials"])
    assert server.curve(parent, "trial_return_mean") == trials and parent["status"] == "FINISHED"
    assert sorted(run["params"]["seed"] for run in runs.values()) == ["1", "2"]
    for number, value in trials:
        child = runs[f"{sweep.id}-{number}"]
        assert child["tags"]["mlflow.parentRunId"] == parent["run_id"]
        assert child["metrics"]["val_return_mean"] == value


def test_a_scripts_fit_is_tracked_and_its_traceback_is_in_the_logs(server, trial):
    (trial.folder / "train.py").write_text(SCRIPT)
    trial.orch("run", "--output=run", f"--set=tracking.mlflow={server.url}", "train.py", exits=1)
    (run,) = server.runs("train").values()
    (fit,) = trial.handle.fits()
    assert run["status"] == "FINISHED"
    assert server.curve(run, "val_loss") == curve_of(fit, "eval", "loss") != []
    assert "[failure]     1 / 0" in trial.orch("logs", "run").stdout
    trial.orch("export", "run", "-o", "fit.onnx")
    assert (trial.folder / "fit.onnx").stat().st_size


def test_odd_names_large_runs_and_lost_answers(server, tmp_path):
    folder = RunFolder(str(tmp_path))
    hparams = {f"h{index}": index for index in range(150)} | {"prompt (ü)": "x" * 9000}
    folder.create("odd", Spec.parse(JOB | {"hparams": hparams}), Code("/", "/", {}, []), {})
    metrics = {"../f1@5%": 1, "loss": float("nan"), "per_class": [1, 2]}
    steps = [events.event("step", step=step, metrics=metrics) for step in range(1, 1001)]
    events.write(folder.store, [events.event("plan", steps=2000), *steps[:-1]])
    mirror = Mirror(folder, server.url, "odd")
    mirror.update()

    events.write(folder.store, steps[-1:])
    server.loses_answers = True
    with pytest.raises(TrackerError):
        mirror.update()
    server.loses_answers = False
    mirror.update()
    (run,) = server.runs("odd").values()
    assert server.curve(run, "_/f1_5_") == [(step, 1) for step in range(1, 1001)]
    assert run["metrics"] == {"_/f1_5_": 1, "loss": "NaN"}
    assert (
        run["params"]["hparams.h149"] == "149" and len(run["params"]["hparams.prompt _ü_"]) == 500
    )
