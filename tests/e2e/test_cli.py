"""The commands, as a new user meets them. Most share one real run of the digits template."""

import csv
import hashlib
import json
import os
import pty
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.commands import ORCH, Shell, eventually

pytestmark = pytest.mark.slow

JOB = "mes données/job.yaml"
SHORT = ["--set", "train.epochs=6", "--set", "checkpoint.keep=2"]


@pytest.fixture(scope="module")
def shell(tmp_path_factory, horovod):
    with Shell(tmp_path_factory.mktemp("cli")) as shell:
        shell.orch("init", "digits", Path(JOB).parent)
        (shell.folder / "workers.py").write_text("raise SystemExit('the wrong workers')")
        yield shell


@pytest.fixture(scope="module")
def digits(shell):
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "connect,bind,sendto,sendmsg", "-o", "trace"]
    command = [ORCH, "submit", JOB, *SHORT, "--json"]
    done = shell.run(*(trace if shutil.which("strace") else []), *command)
    done.status, done.left = json.loads(done.stdout), shell.processes()
    done.folder = Path(done.status["output"])
    return done


@pytest.fixture(scope="module")
def table(shell):
    return np.loadtxt(shell.folder / Path(JOB).with_name("digits.csv"), delimiter=",", skiprows=1)


@pytest.fixture(scope="module")
def model(digits):
    import keras

    return keras.saving.load_model(digits.folder / "model.keras")


def test_submit_trains_and_fills_the_run_folder(digits, shell, model):
    status = digits.status
    assert (status["state"], status["step"], status["reproducible"]) == ("succeeded", 72, True)
    assert status["metrics"]["eval"]["accuracy"] > 0.9
    assert digits.folder == shell.folder / "runs" / status["id"]
    assert {c["step"] for c in status["checkpoints"]} == {60, 72, status["best"]["step"]}
    assert (digits.folder / "code/model.py").exists() and (digits.folder / "job.yaml").exists()
    weights = b"".join(array.tobytes() for array in model.get_weights())
    assert status["weights_sha256"] == hashlib.sha256(weights).hexdigest()
    assert model.optimizer.iterations.numpy() == 72


def test_piped_progress_is_plain_lines_with_no_noise(digits):
    assert re.search(r"^step 72  loss \S+  accuracy \S+", digits.stderr, re.MULTILINE)
    assert "2 workers from step 0" in digits.stderr
    assert not re.search(r"\x1b|\r|WARNING|INFO|cuda|absl|ray", digits.stderr)


def test_the_embedded_ray_keeps_to_loopback_and_leaves_nothing(digits, shell):
    assert digits.left == []
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    trace = (shell.folder / "trace").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', trace))
    assert {"127.0.0.1"} <= addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace


def test_looking_needs_only_the_folder_and_imports_nothing_heavy(digits, shell):
    name = digits.status["id"]
    assert shell.json("status", name) == shell.json("wait", digits.folder) == digits.status
    assert digits.status in shell.json("list")
    assert re.search(rf"{name} +succeeded +72/72 +loss", shell.orch("list").stdout)
    assert "eval at step 72" in shell.orch("logs", name, "-f").stdout
    assert f"Did you mean '{name}'" in shell.orch("status", name[:-1], exits=2).stderr
    for arguments, heavy in (["status", name], "numpy|pydantic"), (["validate", JOB], "keras"):
        imports = shell.run(sys.executable, "-X", "importtime", ORCH, *arguments).stderr
        assert "click" in imports and not re.search(rf"\| +(tensorflow|ray|{heavy})\n", imports)


def test_eval_agrees_with_the_run_and_with_keras(digits, shell, table, model):
    best = shell.json("eval", digits.folder, "--checkpoint", "best")
    assert (best["step"], best["rows"]) == (digits.status["best"]["step"], 359)
    assert best["metrics"]["accuracy"] == digits.status["best"]["value"]
    whole = shell.json(
        "eval", digits.folder, "--data", Path(JOB).with_name("digits.csv"), "--workers", 2
    )
    expected = model.evaluate(table[:, :-1], table[:, -1], verbose=0, return_dict=True)
    assert whole["metrics"] == pytest.approx(expected, abs=1e-5)
    assert "The run has: " in shell.orch("eval", digits.folder, "--checkpoint", 7, exits=2).stderr


TALKING = """
import os, sys, keras

def build():
    print("building with", os.environ["KEY"])
    print("on stderr", file=sys.stderr)
    if os.environ.get("BREAK"):
        raise RuntimeError("broken")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model
"""


def test_using_a_checkpoint_shows_the_codes_prints_once_and_without_secrets(tmp_path, horovod):
    (tmp_path / "model.py").write_text(TALKING)
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{i / 8},{i / 4}\n" for i in range(8)))
    (tmp_path / "job.yaml").write_text(
        "model: model.py:build\n"
        "data: {train: rows.csv, eval: rows.csv, label: y}\n"
        "train: {steps: 1, batch_size: 4, shards: 2}\n"
        "environment: {secrets: [KEY]}\n"
    )
    printed = ["building with <KEY>", "on stderr"]
    with Shell(tmp_path, KEY="open-sesame") as shell:
        shell.orch("submit", "job.yaml", "--output", "run")
        for workers in 1, 2:  # a lone worker has no process of its own
            done = shell.orch("eval", "run", "--workers", workers, "--json")
            assert done.stderr.splitlines() == printed
            assert json.loads(done.stdout)["rows"] == 8
        shell.environment["BREAK"] = "1"
        failed = shell.orch("export", "run", "-o", "served", exits=1)
        assert failed.stderr.splitlines()[:2] == printed
        assert "broken" in failed.stderr


def test_predict_keeps_the_order_of_rows_across_workers(digits, shell, table, model):
    pixels = np.tile(table[:, :-1], (6, 1))
    with (shell.folder / "new.csv").open("w") as file:  # no label, and the columns reversed
        header = ["id", *(f"p{i}" for i in reversed(range(64)))]
        csv.writer(file).writerows(
            [header, *([f"{i:05}", *row[::-1]] for i, row in enumerate(pixels))]
        )
    shell.orch("predict", digits.folder, "new.csv", "-o", "out.parquet", "--keep", "id")
    written = parquet.read_table(shell.folder / "out.parquet").to_pydict()
    assert written["id"] == [f"{i:05}" for i in range(len(pixels))]
    np.testing.assert_allclose(written["prediction"], model(pixels), atol=1e-5)
    assert shell.processes() == []
    refused = shell.orch(
        "predict", digits.folder, "new.csv", "-o", "x.csv", "--keep", "idd", exits=2
    )
    assert "Did you mean 'id'" in refused.stderr


def test_a_long_predict_survives_a_killed_worker_with_the_same_output(digits, shell, table):
    pixels = np.tile(table[:, :-1].astype(np.uint8), (300, 1))
    columns = {f"p{i}": pixels[:, i] for i in range(64)}
    parquet.write_table(pa.table(columns), shell.folder / "long.parquet")
    predict = [ORCH, "predict", digits.folder, "long.parquet", "-o"]
    shell.run(*predict, "undisturbed.parquet", "--workers", 1)
    events = (digits.folder / "events.jsonl").read_bytes()

    def drafts():
        return list(shell.folder.glob(".*.killed.parquet"))

    # A lone worker is in the driver's process.
    for workers, title in (2, "ray::ActorHost"), (1, "orchestrator.runtime.inference"):
        with shell.start(*predict, "killed.parquet", "--workers", workers) as process:
            eventually(lambda: drafts() or process.poll() is not None)
            assert process.poll() is None, process.communicate()[1]
            victims = [p for p in shell.processes() if title in " ".join(p.cmdline())]
            assert len(victims) == workers
            victims[0].kill()
            assert drafts(), "the prediction ended before the kill"
            _, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
        written = parquet.read_table(shell.folder / "killed.parquet")
        assert written.equals(parquet.read_table(shell.folder / "undisturbed.parquet"))
        assert not drafts() and shell.processes() == []
        (shell.folder / "killed.parquet").unlink()
    assert (digits.folder / "events.jsonl").read_bytes() == events


def test_export_gives_what_loads_without_orch(digits, shell, table, model):
    import keras
    import tensorflow as tf

    x = table[:5, :-1].astype("float32")
    shell.orch("export", digits.folder, "-o", "served")
    served = tf.saved_model.load(shell.folder / "served")
    np.testing.assert_allclose(served.serve(x), model(x), atol=1e-6)
    shell.orch("export", digits.folder, "-o", "early.keras", "--checkpoint", 60)
    assert keras.saving.load_model(shell.folder / "early.keras").optimizer.iterations.numpy() == 60


def test_a_folder_takes_only_the_job_that_it_holds(digits, shell):
    again = ["submit", JOB, *SHORT, "--output", digits.folder]
    assert shell.json(*again, "--set", "cluster.workers=3") == digits.status
    assert "seed differs" in shell.orch(*again, "--set", "seed=1", exits=2).stderr
    assert (
        "seed can't change"
        in shell.orch("resume", digits.folder, "--set", "seed=1", exits=2).stderr
    )
    assert "not a run" in shell.orch("submit", JOB, "--output", ".", exits=2).stderr
    for name, complaint in (
        ("model.py", "model.py differs"),
        ("digits.csv", "digits.csv has changed"),
    ):
        path = shell.folder / Path(JOB).with_name(name)
        original = path.read_bytes()
        path.write_bytes(original + b"\n")
        assert complaint in shell.orch(*again, exits=2).stderr
        path.write_bytes(original)
    assert shell.json(*again) == digits.status


def test_an_extended_run_on_other_workers_ends_on_the_same_weights_and_shows_a_bar(digits, shell):
    shorter = ["--set", "train.steps=31", "--set", "cluster.workers=1", "--output", "moved"]
    shell.orch("submit", JOB, *shorter)
    os.rename(shell.folder / "moved", shell.folder / "longer")
    terminal, their_end = pty.openpty()
    shell.environment |= {"TERM": "xterm", "COLUMNS": "120"}
    command = [ORCH, "resume", "longer", "--set", "train.epochs=6", "--json"]
    with shell.start(*command, stderr=their_end) as process, open(terminal, "rb", 0) as screen:
        os.close(their_end)
        shown = b""
        with pytest.raises(OSError):  # which is how a terminal ends
            while True:
                shown += screen.read(4096)
        status = json.loads(process.stdout.read())
    assert status["weights_sha256"] == digits.status["weights_sha256"]
    assert re.search(r"running .*━.* \d+/72", shown.decode())


def test_a_dry_run_keeps_nothing_and_prints_only_its_document(shell, tmp_path):
    done = shell.orch("submit", JOB, "--dry-run", "--json", "--output", tmp_path / "unused")
    status = json.loads(done.stdout)
    assert (status["step"], set(status["metrics"]["eval"])) == (1, {"loss", "accuracy"})
    assert not list(tmp_path.iterdir()) and "cuda" not in done.stderr


def test_a_bad_job_exits_2_and_leaves_no_run(shell, tmp_path):
    done = shell.orch("submit", JOB, "--set", "data.label=lable", "-o", tmp_path / "run", exits=2)
    assert "Did you mean 'label'" in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())
    assert "already exists" in shell.orch("init", "digits", Path(JOB).parent, exits=2).stderr
    assert (
        "no Ray cluster answers"
        in shell.orch("submit", JOB, "--address", "127.0.0.1:1", exits=2).stderr
    )


def test_resources_that_can_never_be_had_exit_2_and_the_mended_job_may_take_the_folder(shell):
    many = ["cluster.workers=64", "train.shards=64", "cluster.gpus_per_worker=1"]
    done = shell.orch("submit", JOB, *(f"--set={each}" for each in many), "-o", "gpus", exits=2)
    assert re.search(r"asked for 64 GPU .* available are \d+ GPU", done.stderr)

    (shell.folder / "broken.py").write_text("def build():\n    print('hello')\n    return 1 / 0\n")
    done = shell.orch(
        "submit", JOB, f"--set=model={shell.folder}/broken.py:build", "-o", "gpus", exits=1
    )
    assert done.stderr.count("Traceback") == done.stderr.count("ZeroDivisionError") == 1
    assert 'broken.py", line 3, in build\n    return 1 / 0' in done.stderr
    assert re.search(r"\[worker-\d\] hello", shell.orch("logs", "gpus").stdout)
    assert shell.processes() == []


def test_doctor_passes_with_no_gpu_and_names_a_missing_compiler(shell, tmp_path):
    assert shell.json("doctor")["found"]["collectives"].startswith("working")
    bare = Shell(tmp_path, ORCH_CACHE=str(tmp_path), CXX="no-such-compiler")
    assert "apt install g++" in bare.orch("doctor", exits=1).stderr


def test_a_wheel_holds_the_templates_and_the_patch(tmp_path):
    Shell(Path(__file__).parents[2]).run(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path
    )
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert (tmp_path / "site/workers/comm/horovod.diff").exists()
    installed = Shell(tmp_path, PYTHONPATH=str(tmp_path / "site"))
    for example in (Path(__file__).parents[2] / "examples").iterdir():
        installed.orch("init", example.name, example.name)
        if not (example / "prepare.py").exists():
            installed.orch("validate", example.name)
        files = {path.name for path in example.iterdir() if path.is_file()}
        assert set(os.listdir(tmp_path / example.name)) == files
