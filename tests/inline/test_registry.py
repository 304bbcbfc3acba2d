"""Names in a job: orch's own, and those that users add. And the built-in models for labels."""

import json
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from click.testing import CliRunner

import orchestrator as orch
from orchestrator.api.dry_run import run_inline
from orchestrator.cli import main
from orchestrator.spec import jobfile, registry
from orchestrator.spec.built_in import ENTRIES
from tests.support.commands import Shell, events_of

DIGITS = Path(__file__).parents[2] / "examples/digits/digits.csv"
OURS = '''
import orchestrator as orch
from orchestrator import register

@orch.register.model("line")
def build(hparams):
    """A straight line."""
    import keras
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(hparams["lr"]), "mse")
    return model

@register.hparams_set
def careful():
    return {"lr": 0.5, "depth": 1, "train": {"schedule": {"decay": "halving", "warmup": 1}}}

@register.schedule
def halving(step, every=1):
    return 0.5 ** (step // every)

@register.hparams_range
def rates():
    return {"hparams.lr": {"choice": [0.1, 0.2]}}

def pairs():
    return {"a": ["x"], "b": ["y"]}

@register.problem
def mine():
    return {"train": pairs, "source": "a", "target": "b"}

@register.algorithm
def greedy_ppo():
    return {"algorithm": "ppo", "agent": "agent.py:Greedy", "envs": 2, "hparams": {"greed": 3.0}}
'''
AGENT = """
from workers.rl.algorithms.ppo import PPO

class Greedy(PPO):
    def estimates(self, steps, ratios):
        advantages, targets = super().estimates(steps, ratios)
        return advantages, 0 * targets + self.hparams.greed
"""
JOB = "model: line\nhparams_set: careful\ndata: {train: rows.csv, label: y}\ntrain: {steps: 3}\n"


@pytest.fixture
def job(tmp_path):
    (tmp_path / "ours.py").write_text(OURS)
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "rows.csv").write_text("x,y\n1,2\n")

    def job(text=JOB, *overrides):
        (tmp_path / "job.yaml").write_text(text)
        return orch.Job.from_yaml(tmp_path, overrides)

    return job


def test_a_file_beside_the_job_registers_a_model_a_set_and_a_schedule(job, tmp_path):
    made = job(
        JOB + "hparams: {depth: 2}",
        "hparams.lr=0.25",
        "train.log_every=1",
        "train.schedule.arguments.every=2",
    )
    assert (made.spec.model, made.spec.hparams) == (
        f"{tmp_path}/ours.py:build",
        {"lr": 0.25, "depth": 2},
    )
    run = run_inline(made, str(tmp_path / "run"))
    assert [e["metrics"]["learning_rate"] for e in events_of(run, "step")] == [0.25, 0.25, 0.125]
    with pytest.raises(orch.JobError, match="no model 'line'"):  # they served that job alone
        orch.Job(model="line")


def test_a_file_registers_a_range_a_problem_and_an_algorithm(job, tmp_path):
    swept = job(JOB + "sweep: {space: rates}", "data.eval=rows.csv")
    assert swept.spec.sweep.space["hparams.lr"].choice == [0.1, 0.2]
    text = "model: lstm\nproblems: [mine, {name: back, reverse: mine}]\ntrain: {steps: 1}"
    first = job(text, "problems.mine.max_length=9").spec.problems[0]
    assert (first.name, first.train, first.max_length) == ("mine", [f"{tmp_path}/ours.py:pairs"], 9)

    text = (
        "rl: {algorithm: greedy_ppo, env: CartPole-v1, steps: 750}\neval: {every: 750, episodes: 1}"
    )
    result = run_inline(
        job(text, "hparams.greed=100", "train.log_every=1"), str(tmp_path / "run")
    ).wait()
    assert 80**2 < result.metrics["train"]["value_loss"] < 101**2


def test_a_set_overrides_a_registered_algorithm_s_defaults(job, tmp_path):
    more = "from orchestrator import register\n@register.hparams_set\ndef mild(): return "
    (tmp_path / "more.py").write_text(more + "{'greed': 1.0}")
    text = "rl: {algorithm: greedy_ppo, env: CartPole-v1, steps: 750}\nhparams_set: mild"
    assert job(text).spec.hparams["greed"] == 1
    assert job(text, "hparams.greed=2").spec.hparams["greed"] == 2


def test_a_program_and_a_package_register_too(job, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_decorated", {})
    orch.register.hparams_set("wide")(lambda: {"hidden": [7]})
    (info := tmp_path / "site/zoo-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: zoo\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[orch.models]\nyak = zoo:build\n[orch.hparams_sets]\nwool = zoo:WOOL\n"
    )
    (tmp_path / "site/zoo.py").write_text("WOOL = {'warmth': 3}\ndef build(): ...")
    monkeypatch.syspath_prepend(tmp_path / "site")

    assert job(JOB, "model=mlp", "hparams_set=wide").spec.hparams["hidden"] == [7]
    spec = job(JOB, "model=yak", "hparams_set=wool").spec
    assert (spec.model, spec.hparams) == ("zoo:build", {"warmth": 3})
    sys.modules.pop("zoo")


def test_a_job_s_optimizer_and_schedule_amend_its_set_s_unless_they_are_of_another_kind(job):
    text = "model: transformer\nproblems: [add_numbers]\ntrain: {steps: 900}"
    train = job(text, "train.schedule.warmup=7", "train.optimizer.beta_1=0.5").spec.train
    assert (train.schedule.decay, train.schedule.warmup) == ("inverse_sqrt", 7)
    assert train.optimizer == {"name": "adam", "beta_1": 0.5, "beta_2": 0.98, "epsilon": 1e-9}
    train = job(text, "train.schedule=cosine", "train.optimizer=sgd").spec.train
    assert (train.schedule.warmup, train.optimizer) == (0, {"name": "sgd"})
    assert job(text, "train.schedule=null").spec.train.schedule is None
    resolved = job(text).spec
    assert job(jobfile.dump(resolved.values())).spec == resolved


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["hparams.dept=2"], "--set: hparams.dept: the set careful has no such .* 'depth'"),
        (["model=lin"], "no model 'lin'. Did you mean 'line'"),
        (["hparams_set=carefull"], "Did you mean 'careful'"),
        (["model=mlp"], "job.yaml:2: hparams_set: careful has 'depth', which mlp lacks"),
        (["model=mlp", "hparams_set=null", "hparams.hiden=[3]"], "Did you mean 'hidden'"),
        (["model=mlp", "hparams_set=null", "hparams.dropout=2"], "should be less than 1"),
        (["model=lstm", "hparams_set=null"], "lstm needs a job with problems"),
        (["data.eval=rows.csv", "sweep.space.hparams.lrr=[1, 2]"], "with 1: hparams.lrr: the set"),
    ],
)  # fmt: skip
def test_a_name_that_is_not_there_is_refused(job, overrides, message):
    with pytest.raises(orch.JobError, match=message):
        job(JOB, *overrides)


@pytest.mark.parametrize(
    "text, message",
    [
        ("@orch.register.model\ndef line(): ...", "ours.py:6: .* 'line' is also at more.py:2"),
        ("@orch.register.model\ndef mlp(): ...", "more.py:2: the model 'mlp' is built in"),
        ("@orch.register.model(NAME)\ndef a(): ...", "more.py:1: spell the name out"),
        ("@orch.register.model\ndef a(:", "more.py:2: SyntaxError"),
        ("import orchestrator as orch\n@orch.register.hparams_set\ndef bad(): 1 / 0",
         "'bad' raised ZeroDivisionError.*more.py:3"),
        ("import orchestrator as orch\n@orch.register.hparams_set\ndef bad(): return {'train': 3}",
         "the train of 'bad' must be a dict, not 3"),
    ],
)  # fmt: skip
def test_a_flawed_registration_is_named(job, tmp_path, text, message):
    (tmp_path / "more.py").write_text(text)
    with pytest.raises(orch.JobError, match=message):
        job(JOB, "hparams_set=bad")


def test_the_command_describes_every_entry_and_runs_no_file_to_list_them(job, tmp_path):
    (tmp_path / "ours.py").write_text(OURS + "raise SystemExit(9)")
    listed = Shell(tmp_path).json("registry")
    assert list(listed) == [f"{kind}s" for kind in registry.KINDS]
    assert listed["models"][-1] == {
        "name": "line",
        "about": "A straight line.",
        "origin": "ours.py:6",
    }
    for entry in ENTRIES:
        shown = CliRunner().invoke(main, ["registry", entry.name, "--json"])
        (described,) = json.loads(shown.stdout)[f"{entry.kind}s"]
        assert described["about"] and described["settings"]


# The models for labelled rows


@pytest.mark.slow
@pytest.mark.parametrize("model, least", [("mlp", 0.9), ("resnet", 0.9)])
def test_a_built_in_model_learns_the_digits_and_plain_keras_loads_it(tmp_path, model, least):
    data = {"train": DIGITS, "label": "label", "eval_fraction": 0.2}
    job = orch.Job(model=model, hparams={"lr": 1e-2}, data=data, train={"epochs": 3, "shards": 1})
    assert run_inline(job, str(tmp_path)).wait().metrics["eval"]["accuracy"] > least
    assert keras.saving.load_model(tmp_path / "model.keras").output_shape == (None, 10)


@pytest.mark.slow
@pytest.mark.parametrize("ps", [None, {"shards": 1}])
def test_wide_and_deep_learns_a_quantity_from_text_ids_and_numbers(tmp_path, ps):
    random = np.random.default_rng(0)
    town, shop, size = (
        random.integers(3, size=600),
        random.integers(5, size=600),
        random.normal(900, 99, 600),
    )
    rows = {"town": np.array(["Ås", "Rye", "[UNK]"])[town], "shop": shop * 1000, "size": size,
            "price": 5000 + size + 200.0 * (town == shop)}  # fmt: skip
    job = orch.Job(
        model="wide_and_deep",
        hparams={"crosses": [["town", "shop"]], "lr": 0.02, "dropout": 0},
        ps=ps,
        data={"train": rows, "label": "price", "eval_fraction": 0.2},
        train={"epochs": 8, "shards": 1},
    )
    assert run_inline(job, str(tmp_path)).wait().metrics["eval"]["mae"] < 20
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert set(model.input) == {"town", "shop", "size"}


@pytest.mark.parametrize(
    "label, hparams, message",
    [
        ("town", {"task": "regression"}, "data.label: column 'town' is text"),
        ("y", {"categorical": ["ids"], "crosses": [["town", "ids"]]}, "'ids' has 2 values a row"),
    ],
)
def test_columns_that_a_built_in_model_can_t_use_are_named(tmp_path, label, hparams, message):
    rows = {"town": np.array(["a", "b"] * 20), "ids": np.ones((40, 2), int), "y": np.arange(40) % 2}
    data = {"train": rows, "label": label}
    job = orch.Job(model="wide_and_deep", hparams=hparams, data=data, train={"steps": 1})
    with pytest.raises(orch.JobError, match=message):
        run_inline(job, str(tmp_path)).wait()


@pytest.mark.parametrize(
    "name, variance", [("glorot_uniform", 2 / 400), ("he_normal", 2 / 100), ("orthogonal", 1 / 300)]
)
def test_an_initializer_s_gain_multiplies_its_deviation(name, variance):
    from workers.models.parts import initializer

    hparams = {"initializer": name, "initializer_gain": 3}
    first, second = (np.array(initializer(hparams)((100, 300))) for _ in range(2))
    assert first.std() == pytest.approx(3 * variance**0.5, 0.02) and (first != second).any()
