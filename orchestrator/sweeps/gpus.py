"""Sharing this machine's GPUs among a sweep's trials. Each has a Ray that knows of no other."""

from __future__ import annotations

import math
from collections import Counter

from orchestrator.spec.job import Spec


class GpuShares:
    def __init__(self, gpus: list[str]) -> None:
        self._gpus = gpus
        self._taken: dict[int, list[str]] = {}  # by trial

    def take(self, trial: int, spec: Spec) -> dict[str, str]:
        """The variables that show a trial only the GPUs that the fewest others use."""
        cluster = spec.cluster
        if not (cluster.gpus_per_worker and self._gpus):
            return {}
        actors = cluster.most + cluster.spares + spec.eval.sidecar
        actors_per_gpu = math.floor(1 / cluster.gpus_per_worker + 1e-9)
        users = Counter(gpu for gpus in self._taken.values() for gpu in gpus)
        least_used = sorted(self._gpus, key=users.__getitem__)
        self._taken[trial] = least_used[: math.ceil(actors / actors_per_gpu)]
        return {"CUDA_VISIBLE_DEVICES": ",".join(self._taken[trial])}

    def give_back(self, trial: int) -> None:
        self._taken.pop(trial, None)
