"""The job file's JSON Schema, under the validator that editors' own follow."""

import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from orchestrator.spec import jobfile
from orchestrator.spec.job import Spec
from orchestrator.spec.schema import job_schema

ROOT = Path(__file__).parents[3]
VALIDATOR = Draft202012Validator(job_schema())
JOB = "model: mlp\ndata: {train: rows.csv, label: y}\ntrain: {epochs: 1}"


def errors_in(values):
    return [f"{error.json_path}: {error.message}" for error in VALIDATOR.iter_errors(values)]


def _has_alternatives(text):
    keys = re.findall(r"(?m)^\w+:", text)
    return len(set(keys)) < len(keys)


def test_it_is_a_schema():
    Draft202012Validator.check_schema(job_schema())


def test_it_takes_every_job_of_the_examples_and_the_manual():
    files = ROOT.glob("examples/*/*.yaml")
    jobs = {str(path): jobfile.read(path).values for path in files}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for index, text in enumerate(re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text())):
            values = YAML(typ="safe", pure=True).load(text) if not _has_alternatives(text) else {}
            if values.keys() & Spec.model_fields.keys():
                jobs[f"{page.name} {index}"] = values
    assert len(jobs) > 50
    assert {name: found for name, job in jobs.items() if (found := errors_in(job))} == {}


@pytest.mark.parametrize(
    "setting",
    ["train.optimizer=adam", "train.optimizer={name: sgd, momentum: 0.9}", "train.schedule=cosine",
     "train.schedule={decay: piecewise, points: {0: 1, 9: 0.1}}", "train.max_time=1h30m",
     "data.eval={a: x.csv, b: [y.csv, z.csv]}", "data.eval=[x.csv]", "data.shuffle=no",
     "data.image={size: 8}", "data.audio=true", "data.dtypes={a: str}", "data.class_weight=[1, 2]",
     "data.label={out: y}", "data.normalize=yes", "cluster.memory_per_worker=4GiB", "name=7",
     "cluster.workers={max: 2}", "init_from=runs/a", "train.steps=1e3", "eval=null",
     "tracking.mlflow=http://localhost:5000"],
)  # fmt: skip
def test_it_takes_each_short_form_and_its_stored_form(setting):
    values = jobfile.parse(JOB, "job").override([setting]).values
    assert errors_in(values) == errors_in(Spec.parse(values).values()) == []


@pytest.mark.parametrize(
    "setting",
    ["trian.epochs=1", "train.epoch=1", "train.epochs=0", "train.epochs=many", "train.shards=5000",
     "train.schedule={decay: cosine, warmp: 3}", "train.precision=half", "train.max_time=soon",
     "data.shuffle=maybe", "data.eval={a: {b: c}}", "data.image={size: 99999}", "init_from={}",
     "cluster.memory_per_worker=lots", "seed=4294967296", "tracking={experiment: a}"],
)  # fmt: skip
def test_it_refuses_a_wrong_key_or_value(setting):
    assert errors_in(jobfile.parse(JOB, "job").override([setting]).values)
