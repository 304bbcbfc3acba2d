"""Which features work with which kind of job. This one table gives the refusals and the docs.

A combination that is not listed in `_REFUSED` works. To print the table for `docs/job-file.md`, run
`python -m orchestrator.spec.capabilities`.
"""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter

from orchestrator.errors import JobError
from orchestrator.spec.keys import JobKeys

COMPILED = "compiled"
OWN_STEP = "own `train_step`"  # only a worker can tell, once it has built the model
OBJECTIVE = "`train.objective`"
PS_SYNC = "`ps`, sync"
PS_ASYNC = "`ps`, async"
SEQUENCES = "`problems`"
RL = "`rl`"
KINDS = (COMPILED, OWN_STEP, OBJECTIVE, PS_SYNC, PS_ASYNC, SEQUENCES, RL)

_NOISE = ("train.gradient_noise", "train.weight_noise")
NCCL = "NCCL"
XLA = "XLA"
KFAC = "K-FAC"
FEATURES = {  # each with the keys that ask for it
    "callbacks": ("train.callbacks",),
    "warm start": ("init_from",),
    "histograms": ("tensorboard",),
    "sidecar": ("eval.sidecar",),
    "recomputing": ("train.recompute",),
    "optimizer settings": (
        "train.optimizer",
        "train.schedule",
        "train.rate_changes",
        "train.clip_norm",
        "train.clip_value",
        "train.weight_decay",
        *_NOISE,
    ),
    KFAC: ("train.optimizer",),
    "plateaus": ("train.reduce_lr_on_plateau",),
    "mixed precision": ("train.precision",),
    "a cap on evaluation rows": ("eval.max_rows",),
    "the whole batch": ("train.whole_batch",),
    "audits": ("cluster.audit",),
    NCCL: ("cluster.collectives",),
    XLA: ("train.xla",),
}
_OFF = (None, False, "float32", "gloo", "auto")  # values with which a key asks for nothing


@dataclass(frozen=True)
class Refusal:
    feature: str
    kinds: tuple[str, ...]
    reason: str
    keys: tuple[str, ...] = ()  # if only some of the feature's keys are refused


_REFUSED = (
    Refusal(
        "callbacks",
        (PS_ASYNC,),
        "in async mode no worker sees every step, so there is no place to call them. Set ps.mode "
        "to sync.",
    ),
    Refusal(
        "sidecar",
        (PS_SYNC, PS_ASYNC),
        "the evaluator would need a second copy of every table. Use eval.max_rows to shorten "
        "evaluations.",
    ),
    Refusal(
        "sidecar",
        (RL,),
        "an RL job is scored on the simulators that it trains on. Use eval.episodes to shorten "
        "evaluations.",
    ),
    Refusal(
        "recomputing",
        (OWN_STEP, OBJECTIVE),
        "orch can only rewire a backward pass that it makes, and here your code makes it. Use "
        "keras.remat on the large layers.",
    ),
    Refusal(
        "recomputing",
        (RL,),
        "an agent's memory goes to its rollouts and its replay, not to activations. Lower "
        "train.batch_size.",
    ),
    Refusal(
        "optimizer settings",
        (OWN_STEP,),
        "a model's own train_step makes its own forward and backward pass. Add the noise there.",
        _NOISE,
    ),
    Refusal(
        "optimizer settings",
        (OBJECTIVE,),
        "this has no effect with train.objective, which does its own updates. Remove one of them.",
    ),
    Refusal(
        KFAC,
        (OWN_STEP, OBJECTIVE, RL),
        "kfac needs a backward pass of its own through one compiled loss, and this kind of job has "
        "none. Use another optimizer.",
    ),
    Refusal(
        KFAC,
        (PS_SYNC, PS_ASYNC),
        "parameter servers follow the model's one optimizer, and kfac has two. Use another.",
    ),
    Refusal(
        "plateaus",
        (OBJECTIVE,),
        "this has no effect with train.objective, which does its own updates. Remove one of them.",
    ),
    Refusal(
        "mixed precision",
        (RL,),
        "simulators run the policy in float32, and learning must compute the same. Leave this out.",
    ),
    Refusal("a cap on evaluation rows", (RL,), "an RL job has no rows. Set eval.episodes."),
    Refusal(
        "the whole batch",
        (OBJECTIVE, RL),
        "only a model's step, which orch traces, can reach the other shards' rows. For the "
        "statistics of the whole batch, set train.shards to 1.",
    ),
    Refusal(
        "audits",
        (PS_ASYNC,),
        "in async mode no two workers have the same weights, so none can check another. Set "
        "ps.mode to sync.",
    ),
    Refusal(
        NCCL,
        (PS_SYNC, PS_ASYNC, RL),
        "this kind of job sums its gradients on the host. Leave this out.",
    ),
    Refusal(
        XLA,
        (OBJECTIVE,),
        "an objective is Python, which orch doesn't trace. Put its work in a tf.function with "
        "jit_compile=True.",
    ),
    Refusal(
        XLA,
        (PS_SYNC, PS_ASYNC, SEQUENCES),
        "only a model's step on batches of one shape goes through XLA. Leave this out.",
    ),
)


def check(job: JobKeys, kind: str) -> None:
    """Refuse the first key of the job that asks for a feature which that kind of job lacks."""
    for refusal in _REFUSED:
        if kind in refusal.kinds:
            for key in refusal.keys or FEATURES[refusal.feature]:
                if _asks_for(job, refusal.feature, key):
                    raise JobError(refusal.reason, key)


def refused() -> set[tuple[str, str]]:
    """Each feature and kind of job that don't go together, even in part."""
    return {(refusal.feature, kind) for refusal in _REFUSED for kind in refusal.kinds}


def markdown() -> str:
    """The table, with the reasons as numbered notes."""
    reasons = list(dict.fromkeys(refusal.reason for refusal in _REFUSED))
    cells = {}
    for refusal in _REFUSED:
        verdict = "no noise" if refusal.keys == _NOISE else "no"
        for kind in refusal.kinds:
            cells[refusal.feature, kind] = f"{verdict} ({reasons.index(refusal.reason) + 1})"
    rows = [["", *KINDS], ["---"] * (1 + len(KINDS))]
    for feature in FEATURES:
        rows.append([feature, *(cells.get((feature, kind), "yes") for kind in KINDS)])
    table = [f"| {' | '.join(row)} |" for row in rows]
    notes = [f"{number}. {text}" for number, text in enumerate(reasons, 1)]
    return "\n".join([*table, "", *notes])


def _asks_for(job: JobKeys, feature: str, key: str) -> bool:
    if feature == KFAC:  # the other values of its key are other optimizers
        return job.train.uses_kfac
    return attrgetter(key)(job) not in _OFF


if __name__ == "__main__":
    print(markdown())
