"""Runs that a release stored open with today's code, and go on to what that release reached."""

import json

import pytest

import orchestrator as orch
from orchestrator.remote.folder import RemoteFolder
from orchestrator.spec import jobfile
from tests.released import running
from tests.released.interface import broken_values
from tests.released.recording import RUNS
from tests.released.releases import each_release, each_run
from tests.released.running import PLACEHOLDER, in_this_process
from tests.support.commands import Shell, events_of
from tests.support.dashboards import serving


@each_run()
def test_it_opens(release, name, work):
    run = orch.get_run(work / "stored" / name)
    status = json.loads(json.dumps(run.status()).replace(str(work), PLACEHOLDER))
    assert not [*broken_values(release.about["runs"][name]["status"], status)]

    lines = (work / "stored" / name / "events.jsonl").read_text().splitlines()
    assert run.events() == [json.loads(line) for line in lines]
    assert run.wait().state == status["state"]
    stored = jobfile.load((work / "stored" / name / "job.yaml").read_text())
    assert not [*broken_values(stored, run.folder.spec().values())]
    for step in run.folder.checkpoints.steps():
        checkpoint = run.folder.checkpoints.at(step)
        assert checkpoint.progress["step"] == step
        assert all(run.folder.checkpoints.segment(each) for _, each in checkpoint.segments)


@each_release
def test_all_are_listed(release, work):
    ids = {run["status"]["id"] for run in release.about["runs"].values()}
    listed = orch.list_runs(work / "stored")
    assert len(listed) == len(release.about["runs"])
    assert {run.id for run in listed} == ids


@each_release
def test_the_dashboard_shows_them(release, work):
    states = {name: run["status"]["state"] for name, run in release.about["runs"].items()}

    def has_all(listing):
        return states.items() <= {run["name"]: run["state"] for run in listing["runs"]}.items()

    with serving(work / "stored") as client:
        client.once(has_all, "runs")
        news = client.once(lambda news: news.get("series"), "run", run="compiled")
        assert "loss" in news["series"]["step"]["values"]
        assert "plants.csv" in json.dumps(client.get("job", run="compiled"))
        assert "parameters.log" in client.get("logs", run="compiled")["names"]
        assert "hidden" in json.dumps(client.get("log", run="compiled", log="parameters.log"))


@each_release
def test_a_stub_opens(release, work):
    folder = RemoteFolder.of_stub(str(work / "stub"))  # which asks the cluster nothing
    id_ = release.about["runs"]["uploaded"]["status"]["id"]
    assert folder.about["id"] == id_
    assert folder.remote == {"cluster": "http://127.0.0.1:8265", "location": f"~/orch/runs/{id_}"}


@each_run("paused")
def test_it_resumes_to_what_the_release_reached(release, name, work):
    release.require_same_python(name)
    location = work / "stored" / name
    roles = {event["role"] for event in events_of(orch.get_run(location), "actor")}
    before = len(orch.get_run(location).events())
    with in_this_process():
        run = orch.resume(location)
    release.assert_reached(name, running.trained(run))

    # A run that ignored its checkpoint, and began again, would reach the same weights.
    if name == "sweep":
        restored = events_of(orch.get_run(location / "trials/1"), "restore")
        assert [event["step"] for event in restored] == [3]
    else:
        paused_at = release.about["runs"][name]["status"]["step"]
        assert [event["step"] for event in events_of(run, "restore")] == [paused_at]
    assert {e["role"] for e in run.events()[before:] if e["event"] == "actor"} == roles
    if not release.other_arithmetic:
        assert run.status()["reproducible"], run.status()["reproducible_reason"]


@each_run(quick=["finished"])
def test_it_evaluates_predicts_and_exports_as_in_the_release(release, name, work):
    release.require_same_python(name)
    about, location = release.about["runs"][name], work / "stored" / name
    with in_this_process():
        is_paused = about["status"]["state"] == "paused"
        run = orch.resume(location) if is_paused else orch.get_run(location)
        found = running.used(run, about["rows"] and work / "jobs" / about["rows"], work)
    release.assert_reached(f"{name}.used", found)


@each_release
def test_a_finished_run_s_model_loads(release, work):
    run = orch.get_run(work / "stored/finished")
    release.assert_reached("finished", running.trained(run))
    weights = [number for array in run.wait().load_model().get_weights() for number in array.flat]
    assert weights == [*release.reached("finished.used")["export"]]


@each_run(only=["compiled"])
def test_submitting_the_same_job_again_resumes_it(release, name, work):
    with in_this_process():
        run = orch.submit(running.job_of(name, work / "jobs"), work / "stored" / name)
    assert len(events_of(run, "restore")) == 1
    release.assert_reached(name, running.trained(run))


@pytest.mark.slow
# Some were begun by commits that were not released. A new run would mix the rows of `windows`.
@each_run(only=[name for name in [*RUNS, "finished"] if name != "windows"])
def test_a_new_run_of_its_job_reaches_the_same(release, name, work, monkeypatch):
    monkeypatch.chdir(work / "jobs")
    job = running.job_of(name, work / "jobs")
    if name in ("compiled", "finished"):  # a new run would give their batch norm the whole batch
        job = orch.Job.from_yaml(f"{name}.yaml", {"train.whole_batch": False})
    if name in ("on_policy", "off_policy", "continuous"):  # a new run would do both of these
        job = orch.Job.from_yaml(f"{name}.yaml", {"train.xla": False, "rl.overlap": False})
    with in_this_process():
        run = (orch.sweep if job.spec.sweep else orch.submit)(job, work / "new")
    release.assert_reached(name, running.trained(run))


@pytest.mark.slow
@each_run(only=["parameter_servers", "sequences", "on_policy"])
def test_it_can_warm_start_a_new_run_once_it_has_finished(release, name, work, monkeypatch):
    """The release wrote no `layers.json` for these kinds of job, so its model is used."""
    monkeypatch.chdir(work / "jobs")
    source = work / "stored" / name
    job = orch.Job.from_yaml(f"{name}.yaml", {"init_from": str(source)})
    with in_this_process():
        with pytest.raises(orch.JobError, match="Let that run finish"):
            job.validate()
        orch.resume(source).wait()
        run = orch.submit(job, work / "new")
    assert run.wait().state == "succeeded"
    report = (work / "new/logs/init_from.log").read_text()
    new = [line.split()[0] for line in report.splitlines() if line.split()[1] == "new"]
    value_network = ["functional/dense_2", "functional/dense_3"]  # a policy's file lacks it
    assert new == (value_network if name == "on_policy" else [])


@pytest.mark.slow
@each_run(only=["uploaded", "sweep"])
def test_the_command_resumes_it_on_real_processes(release, name, work, horovod):
    with Shell(work) as shell:
        workers = 1 if name == "sweep" else 2
        shell.orch("resume", f"stored/{name}", "--set", f"cluster.workers={workers}")
    release.assert_reached(name, running.trained(orch.get_run(work / "stored" / name)))


@pytest.mark.slow
@each_run(only=["sequences"])
def test_it_decodes_as_in_the_release(release, name, work):
    with in_this_process():
        run = orch.resume(work / "stored" / name)
    assert run.decode()["outputs"] == release.about["runs"][name]["decoded"]
