"""Schedules against values worked by hand, and what a job may say of its training."""

import keras
import pytest

import orchestrator as orch
from orchestrator.spec import jobfile
from orchestrator.spec.job import Spec
from orchestrator.spec.job_defaults import OPTIMIZERS

JOB = {"model": "m.py:build", "data": {"train": "rows.csv"}, "hparams": {"width": 16, "mix": 0.5}}


def parsed(**train):
    return Spec.parse(JOB | {"train": {"steps": 100, "batch_size": 64} | train})


def values(schedule, steps, **train):
    curve = parsed(schedule=schedule, **train).train.schedule.curve(2, 64, 10, None)
    return [curve(step) for step in steps]


@pytest.mark.parametrize(
    "schedule, wanted",
    [
        ({"warmup": 4}, {0: 0.5, 1: 1, 3: 2, 99: 2}),
        ({"warmup": 4, "decay": "inverse_sqrt"}, {1: 1, 3: 2, 15: 1, 63: 0.5}),
        # 16 ** -0.5 * min(n ** -0.5, n * 4 ** -1.5), for the n-th step
        ({"warmup": 4, "decay": "noam"}, {0: 1 / 32, 3: 1 / 8, 15: 1 / 16, 99: 1 / 40}),
        ({"warmup": 4, "decay": "noam", "width": 64, "base": 3}, {3: 3 / 16}),
        ({"decay": "exponential", "rate": 0.25, "every": 10, "start": 20},
         {0: 2, 20: 2, 25: 1, 30: 0.5}),
        ({"decay": "step", "rate": 0.5, "every": 10}, {9: 2, 10: 1, 19: 1, 20: 0.5}),
        ({"decay": "step", "rate": 0.1, "at": [5, 50]}, {4: 2, 5: 0.2, 49: 0.2, 50: 0.02}),
        ("cosine", {0: 2, 50: 1, 100: 0, 500: 0}),
        ({"decay": "cosine", "warmup": 10, "end": 0.5}, {4: 1, 10: 2, 40: 1.75, 100: 1}),
        ({"decay": "linear", "steps": 40, "start": 20, "end": 0.1}, {20: 2, 30: 1.1, 90: 0.2}),
        ({"decay": "linear", "epochs": 2}, {5: 1.5, 20: 0}),
        ({"decay": "piecewise", "points": {"10": 1, "20": 3, "60": 1}},
         {0: 1, 15: 2, 20: 3, 30: 2.5, 99: 1}),
        ({"batch_scaling": "linear", "base_batch": 16}, {0: 8}),
        ({"batch_scaling": "sqrt", "base_batch": 16, "warmup": 2}, {0: 2, 1: 4}),
    ],
)  # fmt: skip
def test_a_schedule_gives_the_values_worked_by_hand(schedule, wanted):
    assert values(schedule, wanted) == pytest.approx(list(wanted.values()), abs=1e-12)


def test_decays_count_steps_as_keras_s_do():
    ours = [{"decay": "cosine", "end": 0.1}, {"decay": "exponential", "rate": 0.9, "every": 7}]
    theirs = keras.optimizers.schedules.CosineDecay(2.0, 100, 0.1)
    for schedule, oracle in zip(
        ours, [theirs, keras.optimizers.schedules.ExponentialDecay(2.0, 7, 0.9)], strict=True
    ):
        wanted = [float(oracle(step)) for step in range(0, 120, 9)]
        assert values(schedule, range(0, 120, 9)) == pytest.approx(wanted, rel=1e-5)


def test_extending_a_run_moves_no_schedule():
    stored = jobfile.load(
        jobfile.dump(parsed(schedule="cosine", schedules={"mix": "linear"}).values())
    )
    longer = Spec.parse(jobfile.Settings(stored).override(["train.steps=900"]).values)
    assert longer.train.schedule.steps == longer.train.schedules["mix"].steps == 100


@pytest.mark.parametrize(
    "train, key, message",
    [
        ({"schedule": "cosin"}, "train.schedule.decay", "Did you mean 'cosine'"),
        ({"schedule": {"warmup_steps": 5}}, "train.schedule.warmup_steps", "mean 'warmup'"),
        ({"schedule": {"decay": "cosine", "rate": 0.5}}, "train.schedule.rate", "doesn't take"),
        ({"schedule": {"end": 0.5}}, "train.schedule.end", "Name a decay"),
        ({"schedule": {"decay": "step", "rate": 0.5}}, "train.schedule.every", "needs this key"),
        ({"schedule": "noam"}, "train.schedule.warmup", "needs this key"),
        ({"schedule": {"decay": "cosine", "warmup": 100}}, "train.schedule.warmup", "leaves none"),
        ({"schedule": {"decay": "piecewise", "points": [[5, 1], [5, 0]]}},
         "train.schedule.points", "rise"),
        ({"schedule": {"batch_scaling": "sqrt"}}, "train.schedule.base_batch", "needs this key"),
        ({"schedule": {"base": -1}}, "train.schedule", "rate of -1"),
        ({"schedule": {"decay": "piecewise", "points": {0: 1, 9: -2}}}, "train.schedule", "of -2"),
        ({"schedules": {"mx": "linear"}}, "train.schedules.mx", "Did you mean 'mix'"),
        ({"schedules": {"mix": {"edn": 1}}}, "train.schedules.mix.edn", "Did you mean 'end'"),
        ({"optimizer": "adm"}, "train.optimizer", "Did you mean 'adam'"),
        ({"clip_norm": 1, "clip_value": 1}, "train.clip_value", "one way only"),
        ({"batch_tokens": 9}, "train.batch_tokens", "only a job with problems"),
    ],
)  # fmt: skip
def test_a_setting_that_can_t_work_is_refused(train, key, message):
    with pytest.raises(orch.JobError, match=message) as refusal:
        parsed(**train)
    assert refusal.value.key == key


def test_every_optimizer_that_a_job_may_name_is_keras_s():
    assert all(issubclass(getattr(keras.optimizers, n), keras.Optimizer) for n in OPTIMIZERS)


@pytest.mark.parametrize(
    "name, schedule, message",
    [
        ("width", "cosine", "fixed once the model is built. Choose from: dropout, label_smoothing"),
        ("lr", "cosine", "train.schedule moves the learning rate"),
        ("dropout", {"decay": "piecewise", "points": {0: 0, 9: 2}}, "gives 2, but dropout must"),
        ("label_smoothing", {"decay": "linear", "base": -0.5}, "gives -0.5"),
    ],
)
def test_a_schedule_that_a_built_in_model_can_t_follow_is_refused(name, schedule, message):
    train = {"steps": 9, "schedules": {name: schedule}}
    with pytest.raises(orch.JobError, match=f"train.schedules.{name}: .*{message}"):
        orch.Job(model="lstm", problems=["add_numbers"], train=train)
