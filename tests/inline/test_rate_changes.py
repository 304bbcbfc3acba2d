"""`orch resume` with a new learning rate, against `model.fit` with an assignment between epochs."""

import keras
import numpy as np
import pytest

import orchestrator as orch
from orchestrator.api import launch
from orchestrator.api.dry_run import drive_inline, run_inline
from orchestrator.errors import JobError
from orchestrator.runs.folder import ASKED_SPEC
from tests.support.agents import job_of
from tests.support.commands import events_of
from tests.support.inline import ROWS, X, assert_close, fitted, linear, weights_of

RATE = "train.optimizer.learning_rate"
IN_ORDER = {"shuffle": False}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """`orch.resume` and `orch.verify` then need no other process."""

    def start(folder, spec, *_):
        drive_inline(folder, spec)
        folder.write_spec(spec, ASKED_SPEC)
        accepted = folder.spec().train.rate_changes
        folder.write_spec(spec.replace("train", rate_changes=accepted))

    monkeypatch.setattr(launch, "start_supervisor", start)


def adam():
    return linear(optimizer=keras.optimizers.Adam(0.1))


def oracle(rates):
    """An epoch of 4 steps at each rate, with one optimizer."""
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: rates[epoch])
    return fitted(adam, X, ROWS["y"], epochs=len(rates), callbacks=[scheduler]).get_weights()


def test_the_optimizer_keeps_its_state_and_verify_holds_through_two_changes(train, turns):
    run = train(adam, IN_ORDER, {"epochs": 1, "log_every": 2}, checkpoint={"keep": 1})
    orch.resume(run, {"train.epochs": 2, RATE: 0.01})
    orch.resume(run, ["train.epochs=4", "train.schedule={decay: step, rate: 0.5, at: [12]}"])
    assert_close(weights_of(run), oracle([0.1, 0.01, 0.01, 0.005]))
    first, second = events_of(run, "settings")
    assert (first["step"], first["changes"]) == (4, {RATE: {"from": 0.1, "to": 0.01}})
    assert (second["step"], list(second["changes"])) == (8, ["train.schedule"])
    verdict = orch.verify(run)
    assert verdict["matches"] and verdict["stretches"] == [[0, 16]] and not verdict["caveats"]

    # The check can fail: with the change one step later, the replay differs.
    job = run.folder.store.read("job.yaml")
    run.folder.store.write("job.yaml", job.replace(b"step: 4,", b"step: 5,"))
    assert orch.verify(run)["first_difference"] == 6


def test_a_run_that_diverged_before_any_checkpoint_starts_again_at_the_new_rate(train):
    run = train(adam, IN_ORDER, {"epochs": 1, "optimizer": {"name": "adam", "lr": 1e30}})
    assert run.status()["state"] == "failed"
    assert "became" in run.folder.store.read("logs/failure.log").decode()
    orch.resume(run, ["train.optimizer={name: adam, learning_rate: 0.1}"])
    assert_close(weights_of(run), oracle([0.1]))
    assert run.status()["reproducible"]


def test_earlier_plateaus_do_not_lower_the_new_rate(train):
    plateau = {"patience": 1, "min_delta": 1e9, "factor": 0.5}  # every score but the first
    settings = {"epochs": 2, "reduce_lr_on_plateau": plateau}
    run = train(adam, IN_ORDER | {"eval": ROWS}, settings)
    orch.resume(run, {"train.epochs": 4, RATE: 0.02})
    assert_close(weights_of(run), oracle([0.1, 0.1, 0.02, 0.01]))


def test_a_callback_goes_on_lowering_the_new_rate(train, tmp_path):
    def callbacks():
        return [
            keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9),
            keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        ]

    settings = {"epochs": 2, "callbacks": callbacks}
    run = train(adam, IN_ORDER, settings)
    orch.resume(run, {"train.epochs": 4, RATE: 0.02})
    assert_close(weights_of(run), oracle([0.1, 0.1, 0.02, 0.01]))

    # In a job that lists the change from its start, the epoch before it still ends at the old rate.
    changes = run.folder.settings()["train"]["rate_changes"]
    again = train(adam, IN_ORDER, settings | {"epochs": 4, "rate_changes": changes})
    assert again.wait().weights_sha256 == run.wait().weights_sha256
    logged = np.genfromtxt(tmp_path / "log.csv", delimiter=",", names=True)["learning_rate"]
    assert logged[-4:] == pytest.approx([0.1, 0.1, 0.02, 0.01])


def test_a_refused_change_leaves_the_run_as_it_was(train):
    def decaying():
        return linear(
            optimizer=keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9))
        )

    run = train(decaying)
    with pytest.raises(JobError, match="has taken all its steps"):
        orch.resume(run, {RATE: 0.01})
    for overrides, message in [
        ({RATE: "fast"}, "give a number"),
        ({RATE: 0.1, "train.schedule": {"decay": "piecewise", "points": {0: 1}}}, "own values"),
        ({"train.schedule": "cosin"}, "train.schedule.decay: .*'cosine'"),
        ({"train.schedule": "mine.py:decay"}, "keeps the code"),
        ({"train.optimizer.momentum": 0.9}, "can't change|a mapping with"),
        ({"hparams.lr": 0.1}, f"can't change.*{RATE}"),
    ]:
        with pytest.raises(JobError, match=message):
            orch.resume(run, {"train.steps": 8} | overrides)
    with pytest.raises(JobError, match="follows a Keras schedule"):
        orch.resume(run, {"train.steps": 8, RATE: 0.01}).wait()
    assert orch.resume(run).wait().step == 8 and not events_of(run, "settings")


@pytest.mark.slow
def test_an_agent_takes_a_new_rate_in_environment_steps(tmp_path):
    job = job_of("ppo", "CartPole-v1", 256, {"envs": 2}, hparams={"rollout_steps": 64})
    run = run_inline(job, str(tmp_path / "run"))
    before = run.wait().load_model().trainable_weights
    orch.resume(run, {"rl.steps": 512, "hparams.lr": 0})
    assert run.folder.spec().train.rate_changes[0].step == 256
    assert run.wait().metrics["eval"]["env_steps"] == 512
    assert_close(run.wait().load_model().trainable_weights, before, 0)
    assert orch.verify(run)["matches"]


@pytest.mark.slow
def test_a_resumed_sequence_job_takes_a_new_rate_and_stays_reproducible(tmp_path):
    job = orch.Job(
        model="lstm",
        hparams={"width": 4, "layers": 1},
        problems=[{"name": "copy", "train": lambda: {"text": ["ab", "ba"]}, "target": "text"}],
        train={"steps": 1, "shards": 1, "log_every": 1},
    )
    run = run_inline(job, str(tmp_path / "run"))
    status = orch.resume(run, {"train.steps": 2, "hparams.lr": 0.5}).status()
    warmup = run.folder.spec().train.schedule.warmup  # the built-in model's schedule goes on
    assert status["metrics"]["train"]["learning_rate"] == 0.5 * 2 / warmup
    assert status["reproducible"]
