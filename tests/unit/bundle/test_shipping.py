"""What leaves the user's machine, and what doesn't."""

import io
import json
import sys
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from ruamel.yaml import YAML

import orchestrator as orch
from orchestrator.api.job_bundle import JobBundle
from orchestrator.bundle import inclusion
from orchestrator.driver.plan import setup_of
from orchestrator.errors import RunFailed
from orchestrator.formats import images
from orchestrator.protocols import PartialScore, Report
from orchestrator.remote import wire
from orchestrator.runs.folder import RunFolder
from orchestrator.runtime import file_server, launcher, resources
from orchestrator.runtime.redactor import Redactor
from tests.support.commands import Shell

CLUSTER = Path(__file__).parents[3] / "cluster"
VALIDATE = """
import json, yaml
from ray.autoscaler._private import util
util.validate_config(config := util.prepare_config(yaml.safe_load(open("cluster.yaml"))))
print(json.dumps(config))
"""
FILES = {
    "model.py": "import helper\ndef build():\n    return open('conf/a.json').read()\n",
    "helper.py": "", "conf/a.json": "{}", "conf/old/b.json": "", "notes.md": "",
    "rows.csv": "x,y\n1,2\n", ".env": "", "conf/prod.env": "", ".git/HEAD": "",
    "runs/a/events.jsonl": "", "venv/pyvenv.cfg": "", "venv/lib/c.json": "",
}  # fmt: skip


@pytest.fixture
def job(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (path := tmp_path / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    monkeypatch.chdir(tmp_path / "job")
    plain = {"model": "model.py:build", "data": {"train": "rows.csv", "label": "y"}}
    return lambda **more: orch.Job(**plain | more, train={"steps": 1})


@pytest.mark.parametrize(
    ("code", "more"),
    [
        ({}, []),
        ({"include": "."}, ["conf/a.json", "conf/old/b.json", "notes.md"]),
        ({"include": "**/*.json"}, ["conf/a.json", "conf/old/b.json"]),
        ({"include": ["conf\\", "*.md"], "exclude": "old/"}, ["conf/a.json", "notes.md"]),
        ({"include": ".", "exclude": ["conf/old", "*.md"]}, ["conf/a.json"]),
        ({"include": ".", "exclude": "conf/*.json"}, ["conf/old/b.json", "notes.md"]),
        ({"include": ".", "exclude": "conf/**/*.json"}, ["notes.md"]),
        ({"include": ".", "exclude": ["*.json", "!b.json"]}, ["conf/old/b.json", "notes.md"]),
        ({"include": "**/*.json", "exclude": ["old/", "!b.json"]}, ["conf/a.json"]),
        ({"include": ".", "exclude": ["/old", "notes.md/", "./conf/a.json"]},
         ["conf/old/b.json", "notes.md"]),
        ({"include": ".", "exclude": ["conf\\*", "!rows.csv", "!.env", "!runs"]}, ["notes.md"]),
    ],
)  # fmt: skip
def test_only_code_ships_as_code(job, code, more):
    assert sorted(job(code=code).validate().files) == sorted(["helper.py", "model.py", *more])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ({"include": ".env"}, "never ships"),
        ({"include": "runs/a"}, "never ships"),
        ({"include": "cnof"}, "Did you mean 'conf'"),
        ({"include": "*.txt"}, "nothing in .* matches"),
        ({"exclude": "*.py"}, "the job needs .*model.py"),
        ({"include": "big.bin"}, "exceeds the limit of 32 MiB at .*big.bin"),
    ],
)
def test_what_cannot_ship_is_named(job, code, message):
    with open("big.bin", "wb") as file:
        file.truncate(inclusion.LIMIT + 1)
    with pytest.raises(orch.JobError, match=message):
        job(code=code).validate()


def test_too_much_data_is_refused_before_any_is_read(job):
    with open("more.csv", "w") as file:
        file.write("x,y\n" + "1,2\n" * 1_000_000)
        file.truncate(10 * wire.LIMIT)
    with pytest.raises(
        orch.JobError, match=r"5,120 MiB .* limit is 512 MiB\. Put \S*more.csv .*URI"
    ):
        JobBundle.to_send(job(data={"train": ["rows.csv", "more.csv"], "label": "y"}))


def test_a_sent_job_finds_its_files_and_images_where_its_own_machine_is_not(job, tmp_path):
    for name in "near.png", "../far.png", "unused.png":
        Image.new("L", (2, 2)).save(name)
    Path("conf/rows.csv").write_text(f"x,y\nnear.png,0\n{tmp_path}/far.png,1\n")
    data = {"train": "conf/rows.csv", "label": "y", "image": {"size": 2}}
    sent = JobBundle.to_send(job(data=data, code={"include": "conf/a.json"}))
    with tarfile.open(fileobj=io.BytesIO(sent.archive)) as archive:
        names = [Path(name).name for name in archive.getnames()]
    assert sorted(names) == ["a.json", "far.png", "helper.py", "model.py", "near.png", "rows.csv"]

    (tmp_path / "job").rename(tmp_path / "gone")
    (tmp_path / "far.png").unlink()
    bundle, folder = JobBundle.unpacked(sent.packed()), RunFolder(str(tmp_path / "run"))
    assert bundle == sent
    bundle.create_run(folder, "run", bundle.spec)
    setup = setup_of(folder, folder.spec(), embedded=False)
    assert Path(setup.spec.data.train[0]).read_text().startswith("x,y")
    assert all(
        images.located(p, [setup.code.folder]).exists() for p in ("near.png", f"{tmp_path}/far.png")
    )
    with setup.code.imported() as load, pytest.MonkeyPatch.context() as patch:
        patch.chdir(setup.code.folder)
        assert load(setup.spec.model)() == "{}"


@given(st.lists(st.integers(0, 3 * file_server._LOAD), min_size=1, max_size=8))
def test_a_file_server_sends_each_byte_once_in_order_and_never_too_many(sizes):
    reached = {}
    for load in file_server._loads({str(i): (size, 0) for i, size in enumerate(sizes)}):
        assert sum(size for _, _, size in load) <= file_server._LOAD
        for path, offset, size in load:
            assert reached.get(path, 0) == offset
            reached[path] = offset + size
    assert list(reached.values()) == sizes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_keeps_the_lines_of_its_requirements_however_they_were_saved(job, encoding):
    text = "# ours\r\n\r\neinops==0.8.1 \\\r\n  --hash=sha256:00  # why\r\n-r conf/more.txt\r\n"
    Path("requirements.txt").write_bytes(text.encode(encoding))
    Path("conf/more.txt").write_text("six\n-r ../requirements.txt\n")
    assert job(environment={"pip": "requirements.txt"}).spec.environment.pip == [
        "einops==0.8.1",
        "six",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [("-e .", "can't work on a node"), ("einops 0.8", "neither a requirement"),
     ("-i https://me:hunter2@index.example/simple", "a URL holds a password")],
)  # fmt: skip
def test_a_requirement_that_cannot_work_is_refused_with_its_line(job, line, message):
    Path("requirements.txt").write_text(f"six\n{line}\n")
    with pytest.raises(orch.JobError, match=f"requirements.txt:2: .*{message}") as raised:
        job(environment={"pip": "requirements.txt"})
    assert "hunter2" not in str(raised.value)


def test_a_heartbeat_keeps_its_partial_scores_on_a_node_with_a_copy_of_the_job():
    report = Report(1, 2, "reading /cache/1/a.csv", [], scored={3: PartialScore(4, b"sums")})
    assert Redactor([], ["/cache/1"])(report) == replace(report, activity="reading /a.csv")


def test_a_secret_is_hidden_in_errors_and_in_the_last_words_of_a_process(monkeypatch, tmp_path):
    monkeypatch.setenv("KEY", "first line\nback\\slash")
    error = Redactor(["KEY"], ["/cache/1"])(
        RunFailed("/cache/1/job/a.py: 'first line\\nback\\\\slash'")
    )
    assert str(error) == "/job/a.py: '<KEY>\\n<KEY>'"
    script = (
        "import os; from orchestrator.runtime.redactor import Redactor;"
        "Redactor(['KEY']).cover_output();"
        "os.write(2, os.environb[b'KEY'] + b' \\xc3\\xa9'); os.kill(os.getpid(), 9)"
    )
    assert Shell(tmp_path).run(sys.executable, "-c", script, exits=-9).stderr == "<KEY>\n<KEY> é"


# The files that start clusters


@pytest.mark.parametrize("name", ["own-machines", "aws", "gcp"])
def test_a_file_for_ray_up_fits_rays_schema_and_asks_for_a_token(name, tmp_path, monkeypatch):
    Shell(tmp_path).orch("init", name, ".")
    monkeypatch.chdir(tmp_path)
    config = json.loads(Shell(tmp_path).run(sys.executable, "-c", VALIDATE).stdout.splitlines()[-1])
    assert config["auth_mode"] == "token"
    assert all(config[f"{kind}_setup_commands"][-1] == "orch doctor" for kind in ("head", "worker"))
    (wheel,) = Path(config["file_mounts"]["~/orch-dist"]).glob("orch-*.whl")
    assert "workers/comm/horovod.diff" in zipfile.ZipFile(wheel).namelist()

    # While such a cluster can grow a run waits, and what it can never have is refused.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    resources.check_room({"GPU": 1, "CPU": 1}, 4, launcher._autoscaler_v1(alive=1))
    with pytest.raises(orch.JobError, match="asked for 9 GPU"):
        resources.check_room({"GPU": 1, "CPU": 1}, 9, launcher._autoscaler_v1(alive=3))


def test_kuberays_volume_and_pods_fit_the_schemas_of_kubernetes():
    from importlib.metadata import version

    from kubernetes_validate import validate

    *others, cluster = YAML(typ="safe").load_all(CLUSTER / "kuberay.yaml")
    spec = cluster["spec"]
    assert (spec["rayVersion"], spec["authOptions"]) == (version("ray"), {"mode": "token"})
    for accounts_or_volume in others:
        validate(accounts_or_volume, "1.34", strict=True)
    for group in spec["headGroupSpec"], *spec["workerGroupSpecs"]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}} | group["template"]
        validate(pod, "1.34", strict=True)
