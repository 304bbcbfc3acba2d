"""Job files, and all that is checked before anything starts."""

import sys
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestrator as orch
from orchestrator import machine
from orchestrator.driver.plan import cores_per_worker, with_arithmetic
from orchestrator.protocols import RoleSpec
from orchestrator.runtime.resources import check_room, check_together
from orchestrator.spec import jobfile
from orchestrator.spec.job import Spec
from orchestrator.spec.jobfile import Settings

JOB = """\
name: no
model: model.py:build
hparams: {lr: 1e-3, since: 2020-01-01}
data:
  train: rows.csv
  label: label
  shuffle: no
train:
  steps: 10_000
"""


@pytest.fixture
def check(tmp_path):
    (tmp_path / "model.py").write_text("def build():\n    raise SystemExit('never run')\n")
    (tmp_path / "rows.csv").write_text("width,height,label\n1,2,0\n")

    def check(text=JOB, *overrides):
        (tmp_path / "job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        job = orch.Job.from_yaml(tmp_path / "job.yaml", overrides)
        job.code = job.validate()
        return job

    return check


def test_values_are_read_as_the_user_meant(check, tmp_path):
    spec = check().spec
    assert (spec.name, spec.train.steps, spec.data.shuffle) == ("no", 10_000, False)
    assert spec.hparams == {"lr": 0.001, "since": "2020-01-01"}
    assert spec.data.train == [str(tmp_path / "rows.csv")]
    assert Spec.parse(jobfile.load(jobfile.dump(spec.values()))) == spec


@pytest.mark.parametrize(
    "text",
    [
        JOB.replace("\n", "\r\n").encode("utf-8-sig"),
        JOB.encode("utf-16"),
        JOB.replace("\n", " \t\n"),
    ],
)
def test_a_job_file_reads_the_same_however_it_was_saved(check, text):
    assert check(text).spec == check().spec


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "stpes", "job.yaml:9: train.stpes: unknown key. Did you mean 'steps'"),
        ("model:", "modle:", "job.yaml:2: modle: unknown key. Did you mean 'model'"),
        ("name: no", "epochs: 3", "job.yaml:1: epochs: unknown key. Did you mean 'train.epochs'"),
        ("10_000", "many", "job.yaml:9: train.steps: this should be an integer, not 'many'"),
        ("10_000", "true", "job.yaml:9: train.steps: this should be an integer"),
        ("10_000", "0", "job.yaml:9: train.steps: .* greater than or equal to 1"),
        ("steps: 10_000", "batch_size: 8", "job.yaml:8: train: set train.epochs or train.steps"),
        ("  shuffle: no", "  label: x", "job.yaml:7: duplicate key 'label', first set at .*:6"),
        ("  steps", "\tsteps", "job.yaml:9: YAML doesn't allow a tab"),
        ("rows.csv", "row.csv", "job.yaml:5: data.train: .* exist. Did you mean 'rows.csv'"),
        ("label: label", "label: lable", "job.yaml:6: data.label: .* Did you mean 'label'"),
        ("  shuffle: no", "  features:\n  - width\n  - hieght", "job.yaml:9: .* mean 'height'"),
        (":build", ":biuld", "job.yaml:2: model: .* no function 'biuld'. Did you mean 'build'"),
        ("model.py", "modl.py", "job.yaml:2: model: .* Did you mean 'model.py'"),
        ("model.py:build", "absent.nets:build", "there is no module 'absent.nets'"),
        ("model.py:build", "model.py", "job.yaml:2: model: write FILE:FUNCTION"),
        ("name: no", "cluster: {workers: {min: 1, mxa: 2}}", "cluster.workers.mxa: .* mean 'max'"),
        ("name: no", "cluster: {workers: two}", "job.yaml:1: cluster.workers: this should be"),
        ("name: no", "cluster: {memory_per_worker: 4}", "a size with its unit"),
        ("name: no", "checkpoint: {best: loss}", "needs rows to evaluate on"),
        ("name: no", "environment: {pip: a.txt}", "job.yaml:1: environment.pip: .*a.txt doesn't"),
        ("name: no", "name: !!python/object/apply:os.getcwd []", "job.yaml:1: the tag"),
        (JOB, "- a list", "job.yaml:1: a job file holds keys and values"),
        ("1e-3", "[" * 5000 + "]" * 5000, "job.yaml:3: nesting is limited to 16 levels"),
        ("1e-3", "&a [*a]", "job.yaml:3: nesting is limited"),
        ("name: no", "#" * 70_000, "limited to 64 KiB"),
        ("name: no", "".join(f"{i + 1}: &{i + 1} [{f'*{i}, ' * 9 * bool(i)}]\n" for i in range(9)),
         "limited to 10,000 values"),
    ],
    ids=lambda text: text[:20],
)  # fmt: skip
def test_a_flaw_is_refused_with_its_line_and_its_fix(check, old, new, message):
    with pytest.raises(orch.JobError, match=message):
        check(JOB.replace(old, new))


@given(st.text(":-[]{}&*!|>'\"#%@`?,<= \n\t\0a1._", max_size=30), st.integers(0, len(JOB)))
def test_no_text_makes_the_parser_crash(noise, place):
    try:
        spec = Spec.parse(jobfile.parse(JOB[:place] + noise + JOB[place:], "job.yaml").values)
    except orch.JobError as error:
        assert str(error)
    else:
        assert Spec.parse(jobfile.load(jobfile.dump(spec.values()))) == spec


def test_names_and_variables_stay_as_written_and_hparams_keep_their_keys(check):
    extra = "environment: {variables: {V: 1.10, Z: 007, T: true}}\n"
    spec = check(JOB + extra, "name=1.50", "hparams.by_class={0: 1, b: null}").spec
    assert (spec.name, spec.environment.variables) == (
        "1.50",
        {"V": "1.10", "Z": "007", "T": "true"},
    )
    assert spec.hparams["by_class"] == {0: 1, "b": None}
    assert Spec.parse(jobfile.load(jobfile.dump(spec.values()))) == spec


def test_overrides_are_typed_checked_and_blamed(check):
    spec = check(JOB, "hparams.lr=1e-2", "train.epochs=2", "cluster.workers={max: 3}").spec
    assert (spec.hparams["lr"], spec.train.epochs, spec.train.steps) == (0.01, 2, None)
    assert (spec.cluster.at_start, spec.cluster.most) == (1, 3)
    with pytest.raises(orch.JobError, match=r"^--set: train\.step: unknown key"):
        check(JOB, "train.step=1")
    with pytest.raises(orch.JobError, match="3 workers are more than the job's 2 shards"):
        check(JOB, "train.shards=2", "cluster.workers=3")


def test_a_transform_may_make_a_column_but_a_typo_is_still_caught(check, tmp_path):
    (tmp_path / "t.py").write_text("def f(batch, rng, training):\n    batch['area'] = 0\n")
    assert check(JOB, "data.transform=t.py:f", "data.features=area").spec.data.features == ["area"]
    with pytest.raises(orch.JobError, match="no column 'aera'"):
        check(JOB, "data.transform=t.py:f", "data.features=aera")


def test_only_the_code_that_is_used_is_kept_and_later_edits_do_not_reach_it(check, tmp_path):
    files = {
        "model.py": "import nets.small\ndef build():\n    return nets.small.size(), __file__\n",
        "nets/__init__.py": "",
        "nets/small.py": "from . import sizes\ndef size():\n    return 1 // sizes.ZERO\n",
        "nets/sizes.py": "ZERO = 0\n",
    }
    for name, text in (files | {"unused.py": "", ".venv/lib.py": "", ".env": "KEY=1"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    job = check()
    assert {name: text.decode() for name, text in job.code.files.items()} == files

    (tmp_path / "nets/small.py").write_text("def size():\n    return 'edited'\n")
    with job.code.imported() as load, pytest.raises(ZeroDivisionError) as raised:
        load(job.spec.model)()
    last = traceback.extract_tb(raised.tb)[-1]
    assert (last.filename, last.line) == (f"{tmp_path}/nets/small.py", "return 1 // sizes.ZERO")
    assert "nets" not in sys.modules


def test_a_users_own_workers_module_runs_or_is_named(check, tmp_path):
    import workers

    (tmp_path / "workers.py").write_text("def build():\n    return 'theirs'\n")
    job = check(JOB.replace("model.py", "workers.py"))
    with job.code.imported() as load:
        assert load(job.spec.model)() == "theirs" and sys.modules["workers"] is workers
    (tmp_path / "model.py").write_text("from workers import build\n")
    with pytest.raises(orch.JobError, match=r"workers\.py clashes"):
        check()


@pytest.mark.parametrize(
    ("cores", "train", "workers", "expected"),
    [
        (2, {"batch_size": 128}, 1, (2, 1)),
        (2, {"batch_size": 32}, 1, (1, 2)),
        (2, {"batch_size": 8}, 3, (3, 1)),
        (16, {"batch_size": 1024}, 8, (16, 1)),
        (16, {"batch_size": 1024, "threads": 4}, 1, (4, 4)),
        (16, {"shards": 4}, 1, (4, 1)),
        (16, {"shards": 4}, 4, (4, 1)),
        (8, {"batch_size": 4096}, "{max: 8}", (32, 1)),
        (8, {"batch_size": 256}, "{min: 4, max: 8}", (16, 1)),
        (32, {"batch_size": 128}, "{max: 8}", (16, 4)),
        (8, {"batch_size": 64}, "{max: 8}", (8, 1)),
    ],
)
def test_shards_and_threads_fill_the_cores_and_no_more(
    check, monkeypatch, cores, train, workers, expected
):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    spec = check(
        JOB, f"cluster.workers={workers}", *(f"train.{k}={v}" for k, v in train.items())
    ).spec
    chosen = with_arithmetic(spec, embedded=True).train
    assert (chosen.shards, chosen.threads) == expected
    most = spec.cluster.most
    assert cores_per_worker(spec, embedded=True) * most == max(cores, most)


def test_room_is_counted_node_by_node():
    small, large = {"CPU": 3}, {"CPU": 8, "GPU": 1}
    check_room({"CPU": 2}, 6, [(small, 2), (large, 1)])
    check_room({"CPU": 1, "GPU": 1}, 4, [(small, 1), (large, float("inf"))])
    with pytest.raises(orch.JobError, match=r"asked for 4 GPU .* available are 2 GPU"):
        check_room({"CPU": 1, "GPU": 1}, 4, [(small, 9), (large, 2)])
    with pytest.raises(orch.JobError, match="available are 6 CPU, at most 3 CPU on one node"):
        check_room({"CPU": 2}, 3, [(small, 2)])


def test_a_sidecar_for_which_no_gpu_is_left_is_refused():
    each = {"CPU": 1, "GPU": 1}
    roles = {RoleSpec("worker", 2): each, RoleSpec("evaluator", 1): each}
    check_together(roles, [({"CPU": 8, "GPU": 3}, 1)])
    with pytest.raises(orch.JobError, match=r"3 GPU .*2 for workers, 1 for evaluators.* are 2"):
        check_together(roles, [({"CPU": 8, "GPU": 2}, 1)])


def test_an_override_keeps_what_a_shorthand_said():
    problems = [
        {"source": "a", "target": "b", "tokens": "words"},
        {"target": "b", "tokens": "words"},
    ]
    given = Settings({"train": {"schedules": {"dropout": "cosine"}}, "problems": problems})
    changes = [
        "train.schedules.dropout.warmup=2",
        "problems.0.tokens.source=subwords",
        "problems.1.tokens.target=subwords",
    ]
    values = given.override(changes).values
    assert values["train"]["schedules"]["dropout"] == {"decay": "cosine", "warmup": 2}
    assert [each["tokens"] for each in values["problems"]] == [
        {"source": "subwords", "target": "words"},
        {"target": "subwords"},
    ]


def test_the_axes_of_a_transpose_stay_numbers_where_names_stay_text():
    text = "init_from: {path: 007, transpose: {w: [1, 0]}}"
    assert jobfile.parse(text, "job").values["init_from"] == {
        "path": "007",
        "transpose": {"w": [1, 0]},
    }
