"""The table of features and kinds of job is what is refused, and what the docs say."""

from pathlib import Path

import pytest

from orchestrator.errors import JobError
from orchestrator.spec import capabilities
from orchestrator.spec.job import Spec

DATA = {"model": "m.py:build", "data": {"train": "a.csv", "eval": "b.csv"}, "train": {"steps": 1}}
PROBLEM = {"name": "p", "train": "a.txt", "eval": "b.txt"}
JOBS = {
    capabilities.COMPILED: DATA,
    capabilities.OWN_STEP: DATA,
    capabilities.OBJECTIVE: DATA | {"train": {"steps": 1, "objective": "m.py:objective"}},
    capabilities.PS_SYNC: DATA | {"ps": {}},
    capabilities.PS_ASYNC: DATA | {"ps": {"mode": "async"}},
    capabilities.SEQUENCES: {"model": "transformer", "problems": [PROBLEM], "train": {"steps": 1}},
    capabilities.RL: {"rl": {"algorithm": "ppo", "env": "CartPole-v1", "steps": 9999}, "train": {}},
}
ASKING = {
    "callbacks": {"train": {"callbacks": "m.py:callbacks"}},
    "warm start": {"init_from": "earlier"},
    "histograms": {"tensorboard": {"histograms": True}},
    "sidecar": {"eval": {"sidecar": True}},
    "recomputing": {"train": {"recompute": True}},
    "optimizer settings": {"train": {"clip_norm": 1.0, "gradient_noise": 0.1}},
    capabilities.KFAC: {"train": {"optimizer": "kfac"}},
    "plateaus": {"train": {"reduce_lr_on_plateau": {}}},
    "mixed precision": {"train": {"precision": "mixed_bfloat16"}},
    "a cap on evaluation rows": {"eval": {"max_rows": 5}},
    "the whole batch": {"train": {"whole_batch": True}},
    "audits": {"cluster": {"audit": 0.01, "workers": 2}},
    capabilities.NCCL: {"cluster": {"collectives": "nccl", "gpus_per_worker": 1}},
    capabilities.XLA: {"train": {"xla": True}},
}


def test_a_job_is_refused_exactly_where_the_table_says():
    refused = set()
    for feature in capabilities.FEATURES:
        for kind in capabilities.KINDS:
            job, asking = JOBS[kind], ASKING[feature]
            train = job["train"] | asking.get("train", {})
            try:
                spec = Spec.parse(job | asking | {"train": train})
                capabilities.check(spec, kind)
            except JobError as error:
                assert error.key in (*capabilities.FEATURES[feature], "train.optimizer")
                refused.add((feature, kind))
            else:
                assert Spec.parse(spec.values()) == spec  # as a stored job is read
    assert refused == capabilities.refused()
    of_traced_steps = capabilities.NCCL, capabilities.XLA, capabilities.KFAC, "the whole batch"
    assert len({each for each in refused if each[0] not in of_traced_steps}) <= 13


def test_the_docs_have_the_table():
    page = Path(__file__).parents[3] / "docs/job-file.md"
    assert capabilities.markdown() in page.read_text()


def test_images_stay_with_jobs_that_have_a_whole_model_and_rows():
    for kind in capabilities.PS_SYNC, capabilities.SEQUENCES, capabilities.RL:
        with pytest.raises(JobError) as refusal:
            Spec.parse(JOBS[kind] | {"tensorboard": {"images": 1}})
        assert refusal.value.key == "tensorboard.images"
