"""One run's life on three hosts that share no disk, from `ray up` to after the cluster is gone.

The tests follow each other, as a user's commands would.
"""

import json
import re
import signal
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from tests.support import hosts as rig
from tests.support.commands import Shell, events_of, eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(rig.lacking()), reason=rig.lacking() or "")]

MODEL = """
import json, os, time
from pathlib import Path
import keras
from widths import WIDTH

def build():
    print("the key is", os.environ["API_KEY"])
    rate = json.loads(Path(__file__).with_name("settings.json").read_text())["rate"]
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(WIDTH),
                              keras.layers.BatchNormalization(), keras.layers.Dropout(0.2),
                              keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model

def pace(batch, rng, training):
    time.sleep(0.3 * (training and os.path.exists("/tmp/slow-orch-host")))
    return batch
"""
JOB = """
model: model.py:build
data: {train: rows.csv, eval_fraction: 0.1, label: y, transform: model.py:pace}
train: {batch_size: 48, steps: 1000, shards: 3, log_every: 1}
eval: {every: 500}
cluster: {workers: 3, heartbeat_timeout: 4}
code: {include: settings.json}
environment: {pip: requirements.txt, secrets: [API_KEY]}
"""
SCRIPT = """
import sys
import keras, numpy as np

rows = np.loadtxt("my job/rows.csv", delimiter=",", skiprows=1)
model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
print(model.fit(rows[:, :2], rows[:, 2], epochs=3, verbose=0).history)
model.save(sys.argv[1])
"""
RUN, CLUSTER = "runs/one", ("--cluster", "cluster.yaml")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, horovod):
    hosts = rig.Hosts(tmp_path_factory.mktemp("hosts"))
    try:
        hosts.up(horovod)
        write_job(hosts.home / "my job")
        yield hosts
    finally:
        hosts.do("down")


def write_job(folder):
    folder.mkdir()
    files = {"model.py": MODEL, "job.yaml": JOB, "settings.json": '{"rate": 0.01}',
             "requirements.txt": "./widths-1.0-py3-none-any.whl\nnumpy\n",
             ".env": "A=private-a"}  # fmt: skip
    for name, text in files.items():
        (folder / name).write_text(text)
    x = np.random.default_rng(0).normal(size=(500, 2))
    rows = np.c_[x, np.sin(x[:, 0])]
    np.savetxt(folder / "rows.csv", rows, delimiter=",", header="a,b,y", comments="")
    with zipfile.ZipFile(folder / "widths-1.0-py3-none-any.whl", "w") as wheel:
        about = {"METADATA": "Metadata-Version: 2.1\nName: widths\nVersion: 1.0\n", "RECORD": "",
                 "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"}  # fmt: skip
        wheel.writestr("widths.py", "WIDTH = 16\n")
        for name, text in about.items():
            wheel.writestr(f"widths-1.0.dist-info/{name}", text)


def slow(hosts, on):
    for node in rig.NODES:
        mark = hosts.state / node / "tmp/slow-orch-host"
        mark.touch() if on else mark.unlink()


def running(hosts, workers):
    """Watched on the head's disk, which costs no process."""
    from orchestrator import get_run

    stub = json.loads((hosts.home / RUN / "remote.json").read_text())
    run = get_run(hosts.state / "head/home/orch" / stub["there"])

    def reached():
        status = run.status()
        assert status["state"] not in ("failed", "succeeded"), status
        return (status["state"], status["workers"]) == ("running", workers) and status

    first = eventually(reached, 300)["step"]
    eventually(lambda: run.status()["step"] > first)
    return run


def get(hosts, url, on="head"):
    script = (
        "import os, sys, urllib.request as r; token = open('.ray/auth_token').read().strip();"
        "print(r.urlopen(r.Request(sys.argv[1], headers={'Authorization': 'Bearer ' + token}))"
        ".read().decode())"
    )
    return hosts.run("python", "-c", script, url, on=on).stdout


def test_a_run_outlives_its_client_and_its_workers_meet_on_their_ray_addresses(hosts):
    slow(hosts, True)
    with hosts.start("orch", "submit", "my job", *CLUSTER, "--output", RUN) as client:
        assert "~/orch/runs/my-job-" in client.stderr.readline()
        assert any("3 workers from step 0" in line for line in client.stderr)
        rig.innermost(client).send_signal(signal.SIGINT)
        assert "left as it is" in client.stderr.read()
    running(hosts, 3)
    workers = [a for a in hosts.json("status", RUN)["actors"] if a["role"] == "worker"]
    assert sorted(worker["node"] for worker in workers) == [*rig.NODES.values()]
    assert "still live" in hosts.orch("submit", "my job", *CLUSTER, "-o", RUN, exits=2).stderr


def test_rays_own_pages_show_its_figures_and_name_its_actors(hosts):
    metrics = eventually(lambda: "ray_orch_metric{" in (t := get(hosts, rig.METRICS)) and t)
    assert re.search(r'^ray_orch_workers\{.*run="my-job-\w+".*\} 3', metrics, re.MULTILINE)
    actors = get(hosts, "http://127.0.0.1:8265/api/v0/actors")
    assert re.search(r'"my-job-\w+/worker-2"', actors)


def test_the_dashboard_follows_it_from_the_client(hosts):
    with hosts.start("orch", "dashboard") as server:
        try:
            url = server.stdout.readline().strip()

            def ask(query):
                return json.loads(get(hosts, f"{url}api/{query}", on="client"))

            eventually(lambda: [run["state"] for run in ask("runs")["runs"]] == ["running"], 30)
            first = ask("run?run=one")
            assert first["run"]["workers"] == 3
            nodes = {event["node"] for event in first["events"] if event["event"] == "actor"}
            assert nodes == {*rig.NODES.values()}
            later = f"run?run=one&cursor={first['cursor']}"
            steps = eventually(lambda: ask(later)["series"]["step"]["step"], 30)
            assert steps[0] == first["series"]["step"]["step"][-1] + 1
            assert ask("job?run=one")["settings"]["train.batch_size"] == 48
            assert "driver.log" in ask("logs?run=one")["names"]
            assert rig.SECRET not in ask("log?run=one&log=driver.log")["text"]
        finally:
            rig.innermost(server).terminate()


def test_a_host_that_goes_silent_is_dropped_in_time_and_comes_back(hosts):
    hosts.do("cut", "worker2")
    run = running(hosts, 2)
    (fault,) = (event for event in run.events() if event["event"] == "fault")
    assert fault["reason"] in ("it did not answer for 4 s", "its node was lost")
    hosts.do("mend", "worker2")
    events = running(hosts, 3).events()
    assert not [event for event in events if event["event"] == "rollback"]


def test_a_dead_link_between_two_hosts_leaves_one_of_them_out_until_it_is_back(hosts):
    hosts.do("part", "worker1", "worker2")
    run = running(hosts, 2)
    fault = events_of(run, "fault")[-1]
    assert re.search(r"node 10\.77\.0\.1[12] can't reach 10\.77\.0\.1[12]", fault["reason"])
    eventually(lambda: events_of(run, "actor")[-1]["time"] > fault["time"])  # its replacement
    assert running(hosts, 2).status()["recoveries"] == 2
    hosts.do("join", "worker1", "worker2")
    running(hosts, 3)
    assert len(events_of(run, "fault")) == 2 and not events_of(run, "rollback")


def test_a_spot_notice_and_orch_drain_each_empty_a_host_with_no_fault(hosts):
    assert "A head can't be drained" in hosts.run("orch", "drain", on="head", exits=2).stderr
    run = running(hosts, 3)
    faults = len(events_of(run, "fault"))
    hosts.give_notice("worker1")
    hosts.run("orch", "drain", on="worker2")
    assert not hosts.has_ray("worker2")
    eventually(lambda: not hosts.has_ray("worker1"))
    running(hosts, 1)
    assert len(events_of(run, "fault")) == faults and not events_of(run, "rollback")
    with ThreadPoolExecutor() as threads:  # later tests need all three hosts
        list(threads.map(hosts.restart_ray, rig.CLOUDS))


def test_after_a_pause_and_a_resume_the_fetched_weights_are_an_undisturbed_runs(hosts):
    assert hosts.json("pause", RUN)["state"] == "paused"
    slow(hosts, False)
    (hosts.home / "my job/rows.csv").rename(hosts.home / "rows.csv")  # the cluster has its own
    ended = hosts.json("resume", RUN, "--set", "cluster.workers=2")
    assert ended["reproducible"] and ended["recoveries"] >= 1
    (hosts.home / "rows.csv").rename(hosts.home / "my job/rows.csv")

    assert hosts.json("fetch", RUN)["weights_sha256"] == ended["weights_sha256"]
    assert zipfile.ZipFile(hosts.home / RUN / "model.keras").testzip() is None
    with Shell(hosts.home / "my job", API_KEY="another") as shell:
        alone = shell.json("submit", ".", "--set", "cluster.workers=1")
    assert alone["weights_sha256"] == ended["weights_sha256"]


def test_a_fetch_of_a_large_file_goes_on_from_the_part_that_is_here(hosts):
    (there,) = (hosts.state / "head/home/orch/runs").glob("my-job-*")
    data = np.random.default_rng(0).bytes(60 << 20)
    (there / "logs/large").write_bytes(data)
    (hosts.home / RUN / "logs/large").write_bytes(data[: 40 << 20])
    before = hosts.bytes_sent("head")
    hosts.orch("fetch", RUN)
    assert hosts.bytes_sent("head") - before < 30 << 20
    assert (hosts.home / RUN / "logs/large").read_bytes() == data
    for folder in there, hosts.home / RUN:
        (folder / "logs/large").unlink()


def test_predict_and_export_take_and_give_the_clients_files(hosts):
    (hosts.home / "new.csv").write_text("id,a,b\nx,0,1\ny,1,0\n")
    done = hosts.json("predict", RUN, "new.csv", "-o", "out/p.csv", "--keep", "id", "--workers", 2)
    assert (done["rows"], done["output"]) == (2, "/home/node/out/p.csv")
    lines = [line.split(",") for line in (hosts.home / "out/p.csv").read_text().split()[1:]]
    assert [name.strip('"') for name, _ in lines] == ["x", "y"]
    predicted = [float(value) for _, value in lines]
    np.testing.assert_allclose(predicted, np.sin([0, 1]), atol=0.3)
    exported = hosts.json("export", RUN, "-o", "m.keras")
    assert exported["weights_sha256"] == hosts.json("status", RUN)["weights_sha256"]
    wanted = keras.saving.load_model(hosts.home / "m.keras")(np.array([[0.0, 1], [1, 0]]))
    np.testing.assert_allclose(predicted, np.ravel(wanted), atol=1e-5)


def test_no_secret_is_kept_anywhere_and_no_dotenv_has_left_the_client(hosts):
    assert "the key is <API_KEY>" in hosts.orch("logs", RUN).stdout
    assert rig.SECRET not in get(hosts, "http://127.0.0.1:8265/api/jobs/")
    search = ["grep", "-rlF", "--devices=skip", "-e", rig.SECRET, "-e", "private-a"]
    found = subprocess.run([*search, *rig.NODES, "client/home/runs"], cwd=hosts.state,
                           capture_output=True, text=True)  # fmt: skip
    assert sorted(found.stdout.split()) == [f"{node}/home/.bashrc" for node in rig.NODES]


def test_a_script_runs_there_as_it_does_here_and_its_files_come_back(hosts):
    (hosts.home / "train.py").write_text(SCRIPT)
    command = "--output", "runs/script", "train.py", "saved.keras"
    there = hosts.orch("run", *CLUSTER, "--workers", 3, *command)
    assert "training on 3 workers" in there.stderr
    hosts.orch("fetch", "runs/script")
    fetched = hosts.home / "runs/script"
    assert [path.name for path in (fetched / "files").rglob("*")] == ["saved.keras"]
    with Shell(hosts.home) as shell:
        assert shell.orch("run", "train.py", "saved.keras").stdout == there.stdout
        assert [fit["step"] for fit in shell.json("status", fetched)["fits"]] == [48]


def test_what_the_cluster_refuses_is_one_line(hosts):
    said = hosts.run("env", "RAY_AUTH_TOKEN=0", "orch", "status", RUN, exits=2).stderr
    assert "refused the token in RAY_AUTH_TOKEN" in said and said.count("\n") == 1
    gpus = "cluster.gpus_per_worker=1", "cluster.workers=4", "train.shards=4"
    said = hosts.orch("submit", "my job", *CLUSTER, *(f"--set={s}" for s in gpus), exits=2).stderr
    assert "asked for 4 GPU (4 x 1 GPU), but available are 0 GPU" in said


def test_once_the_cluster_is_gone_what_was_fetched_still_reads(hosts):
    def states_of_jobs(runs):
        return [run["state"] for run in runs if not run["id"].startswith("train-")]

    assert states_of_jobs(hosts.json("list", *CLUSTER)) == ["succeeded", "failed"]
    hosts.run("ray", "stop", "--force", on="head")
    listed = hosts.orch("list", "--json")
    assert states_of_jobs(json.loads(listed.stdout)) == ["succeeded", "unknown"]
    assert "using the fetched copy" in listed.stderr
    assert "Ray is not running there" in hosts.orch("resume", RUN, exits=2).stderr
