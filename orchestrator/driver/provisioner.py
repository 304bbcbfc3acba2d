"""How many actors a job has: starting and retiring them, and choosing the workers of the group."""

from __future__ import annotations

from collections.abc import Callable, Collection

from orchestrator.driver.event_log import EventLog
from orchestrator.driver.links import LinkMonitor
from orchestrator.driver.pool import ActorPool, Member
from orchestrator.driver.services import ServicePools
from orchestrator.errors import RunFailed
from orchestrator.protocols import Cluster
from orchestrator.spec.keys import Cluster as Settings

_NORMAL_START = 10  # seconds within which Ray starts an actor for which it has the resources


class Provisioner:
    def __init__(
        self,
        cluster: Cluster,
        settings: Settings,
        workers: ActorPool,
        services: ServicePools,
        evaluators: ActorPool | None,
        log: EventLog,
        clock: Callable[[], float],
    ) -> None:
        self.target = settings.most  # the number of workers, which `orch scale` changes
        self.has_started = False  # once the work has begun, it can go on with fewer workers
        self.links = LinkMonitor(workers, settings.heartbeat_timeout, clock)
        self.faulty_nodes: set[str] = set()  # their workers stay idle, so that no others go there
        self._required_pools = [workers, *services.pools]
        self.pools = [*self._required_pools]
        if evaluators:
            self.pools.append(evaluators)
        self._cluster = cluster
        self._settings = settings
        self._workers = workers
        self._services = services
        self._evaluators = evaluators
        self._log = log
        self._clock = clock
        self._placed_at = clock()  # when every required actor last had a place on the cluster

    def needed(self, pool: ActorPool) -> int:
        """How many actors of that pool the work waits for."""
        if pool is not self._workers:
            return pool.role.at_start
        return min(self._settings.fewest if self.has_started else pool.role.at_start, self.target)

    def choose_workers(self, may_grow: bool) -> list[Member]:
        """The workers that should form the group. Those that have the state come first."""
        ready = self._usable()
        ready.sort(key=lambda member: (not member.has_state, member.index))
        if not may_grow:
            return [member for member in ready if member.has_state]
        return ready[: self.target]

    def has_spare(self) -> bool:
        return sum(not member.is_leaving for member in self._usable()) > self.target

    def is_enough(self, chosen: list[Member]) -> bool:
        return len(chosen) >= self.needed(self._workers) and self._services.are_enough

    def adjust(self, may_grow: bool, in_use: Callable[[], set[Member]]) -> None:
        """Start the actors that are missing, and retire surplus workers that are idle."""
        size = self.target + self._settings.spares + len(self._on_faulty_nodes())
        if all(self._is_placed(pool) for pool in self._required_pools):
            self.restart_timeout()
        if may_grow:
            self._workers.grow(size)
            workers_placed = self._workers.placed >= self.needed(self._workers)
            self._services.grow(workers_placed)
            if self._evaluators and workers_placed:
                self._evaluators.grow(1)
        if len(self._workers.members) > size:
            for member in self._workers.shrink(size, keep={*in_use(), *self._on_faulty_nodes()}):
                self._log.record("retire", role=member.role, index=member.index)
        for pool in self.pools if may_grow else ():
            pool.release_unused_places()

    def dismiss(self, members: Collection[Member], **event_fields: str) -> None:
        """End those actors without counting a fault. `adjust` starts their replacements."""
        for member in [m for pool in self.pools for m in pool.members if m in members]:
            member.pool.dismiss(member)
            self._log.record("retire", role=member.role, index=member.index, **event_fields)

    def restart_timeout(self) -> None:
        """Count `cluster.start_timeout` from now."""
        self._placed_at = self._clock()

    def wait(self, advice: str) -> None:
        """Record which actors are missing. After the timeout, fail with that and the `advice`."""
        pool = min(self._required_pools, key=lambda p: (self._is_placed(p), self._is_ready(p)))
        waited = self._clock() - self._placed_at
        name = pool.role.plural
        needed = self.needed(pool)
        excluded = len(self._excluded(pool))
        if waited > self._settings.start_timeout:
            outcome = "could train together" if excluded else "could be placed on the cluster"
            raise RunFailed(
                f"only {pool.placed - excluded} of {needed} {name} {outcome} after {waited:.0f} s "
                f"(cluster.start_timeout): {self._obstacle(pool)}. {advice}"
            )
        reason = None
        if self.has_started or waited > _NORMAL_START:
            reason = f"waiting for {name}: {len(pool.ready) - excluded} of {needed} are ready"
            if waited > _NORMAL_START:
                reason += f"; {self._obstacle(pool)}"
        if self.has_started:
            self._log.enter("recovering", reason)
        else:
            self._log.enter("preparing" if self._is_placed(pool) else "pending", reason)

    def _excluded(self, pool: ActorPool) -> dict[Member, str]:
        return self.links.excluded() | self._on_faulty_nodes() if pool is self._workers else {}

    def _on_faulty_nodes(self) -> dict[Member, str]:
        workers = self._workers.ready if self.faulty_nodes else []
        found = [member for member in workers if member.node in self.faulty_nodes]
        return {member: f"its node {member.node} has failed audits" for member in found}

    def _usable(self) -> list[Member]:
        excluded = self._excluded(self._workers)
        return [member for member in self._workers.ready if member not in excluded]

    def _is_placed(self, pool: ActorPool) -> bool:
        return pool.placed - len(self._excluded(pool)) >= self.needed(pool)

    def _is_ready(self, pool: ActorPool) -> bool:
        return len(pool.ready) - len(self._excluded(pool)) >= self.needed(pool)

    def _obstacle(self, pool: ActorPool) -> str:
        for member, reason in self._excluded(pool).items():
            return f"{member} is left out, since {reason}"
        if pool.last_error:
            return f"the last one to start failed with: {pool.last_error}"
        return self._cluster.shortage(pool.role)
