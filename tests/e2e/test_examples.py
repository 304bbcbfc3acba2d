"""The examples of the guide, as a user runs them."""

import itertools
import os
import signal
import sys

import keras
import numpy as np
import pytest

import orchestrator as orch
from orchestrator.api.dry_run import run_inline
from tests.support.commands import Shell, events_of, eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def example(tmp_path, horovod):
    with Shell(tmp_path) as shell:

        def example(name):
            shell.orch("init", name, ".")
            return shell

        yield example


def test_the_fine_tune_freezes_and_then_unfreezes(example, tmp_path):
    (shell := example("fine_tune")).run(sys.executable, "prepare.py")
    frozen = shell.json("submit", "job.yaml", "--output", "runs/frozen")
    assert len((tmp_path / "history.csv").read_text().splitlines()) == 1 + frozen["step"] // 23
    whole = run_inline(
        orch.Job.from_yaml(tmp_path / "unfreeze.yaml"), str(tmp_path / "runs/whole")
    ).status()
    assert frozen["metrics"]["eval"]["loss"] > whole["metrics"]["eval"]["loss"]
    assert whole["metrics"]["eval"]["accuracy"] > 0.95 and whole["reproducible"]
    paths = "base.keras", "runs/frozen/model.keras", "runs/whole/model.keras"
    kernels = [
        keras.saving.load_model(tmp_path / p).get_layer("base").get_weights()[0] for p in paths
    ]
    assert np.array_equal(*kernels[:2]) and not np.array_equal(*kernels[1:])


def test_the_tabular_model_learns_both_outputs_beside_a_sidecar_that_dies(example, tmp_path):
    shell = example("tabular")
    assert (
        "classes of species  Adelie: 152, Chinstrap: 68, Gentoo: 124"
        in shell.orch("stats", ".").stdout
    )
    job = orch.Job.from_yaml(tmp_path, {"eval.sidecar": True})
    wanted = run_inline(job, str(tmp_path / "alone")).wait()
    shell.orch("submit", ".", "--set", "eval.sidecar=true", "--output", "run", "--detach")
    run = orch.get_run(tmp_path / "run")
    eventually(lambda: events_of(run, "eval"))
    os.kill(
        next(a["pid"] for a in run.status()["actors"] if a["role"] == "evaluator"), signal.SIGKILL
    )
    result = run.wait(300)
    assert (result.step, result.weights_sha256) == (wanted.step, wanted.weights_sha256)
    scores = result.metrics["eval"]
    assert scores["species_accuracy"] > 0.95 and scores["mass_loss"] < 300
    assert run.status()["recoveries"] == 1
    assert shell.json("eval", "run")["metrics"] == scores


@pytest.mark.filterwarnings("ignore:`compile")
def test_the_gan_draws_what_is_like_digits(example, tmp_path):
    example("gan")
    model = run_inline(orch.Job.from_yaml(tmp_path), str(tmp_path / "run")).wait().load_model()
    real = np.loadtxt(tmp_path / "digits.csv", delimiter=",", skiprows=1)[:, :64] / 16
    drawn = model(real).numpy().reshape(-1, 64)
    assert np.corrcoef(real.mean(0), drawn.mean(0))[0, 1] > 0.9
    assert drawn.std(0).mean() > real.std(0).mean() / 2


def test_the_mixture_finds_the_species(example, tmp_path):
    example("mixture")
    run = run_inline(orch.Job.from_yaml(tmp_path), str(tmp_path / "run"))
    flippers = np.sort(run.wait().load_model().means.numpy()[:, 2])
    assert flippers == pytest.approx([190, 196, 217], abs=3)  # the species' own means
    assert not events_of(run, "warning")[1:]


def test_the_hidden_markov_model_stops_once_it_has_found_the_vowels(example, tmp_path):
    example("hmm")
    result = run_inline(orch.Job.from_yaml(tmp_path), str(tmp_path / "run")).wait()
    model = result.load_model()
    start, transitions, emissions = model.get_weights()
    with_e = emissions.argmax(0) == emissions[:, 5].argmax()
    assert set(np.array(list(" abcdefghijklmnopqrstuvwxyz"))[with_e]) >= set("aeio")
    assert not with_e[[2, 4, 12, 14, 18]].any() and result.step < 1000  # b, d, l, n and r

    # Its E step, against a sum over every path of states.
    objective = type(model).get_config.__globals__["BaumWelch"](model)
    letters, moves, total = [20, 8, 5, 0], np.zeros((2, 2)), 0
    for path in map(np.array, itertools.product([0, 1], repeat=4)):
        steps = path[:-1], path[1:]
        chance = start[path[0]] * transitions[steps].prod() * emissions[path, letters].prod()
        np.add.at(moves, steps, chance)
        total += chance
    batch = {"letters": np.array([letters])}
    assert objective.compute(batch, None)["transitions"] == pytest.approx(moves / total)
    assert objective.evaluate(batch)["loss"] == pytest.approx(-np.log(total) / 4)
