"""The promise in one quick test: real Ray, two Horovod workers, and a kill."""

import signal

import orchestrator as orch
from orchestrator.api.dry_run import run_inline
from tests.support.commands import events_of


def test_a_killed_worker_costs_no_step_and_no_bit(trial):
    trial.orch(*trial.submit("train.steps=150"), "--detach")
    trial.running(2)
    trial.signal(signal.SIGKILL, "worker", 0)
    status = trial.finish()
    assert status["recoveries"] == 1 and not events_of(trial.handle, "rollback")
    printed = [event["text"] for event in events_of(trial.handle, "print")]
    assert [text.split()[0] for text in printed] == ["threads"], "three workers built the model"
    assert events_of(trial.handle, "fault")[0]["step"] > 0

    job = orch.Job.from_yaml(trial.folder / "job.yaml", {"train.steps": 150})
    alone = run_inline(job, str(trial.folder / "alone")).wait()
    assert status["weights_sha256"] == alone.weights_sha256
