"""The actors of one role: keeping enough of them, and knowing which are alive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from orchestrator.driver.plan import needs_collectives
from orchestrator.errors import ActorLost, OrchError
from orchestrator.protocols import Actor, Cluster, Report, Role, RoleSpec, Setup, TaskInfo

P = ParamSpec("P")
T = TypeVar("T")

HEARTBEAT = 0.2  # seconds
_MAX_HEARTBEAT_RATE = 250  # a second, to one pool. Each costs the driver a call through Ray.
# The shortest heartbeat timeout of an actor that is getting ready, in seconds. Importing TensorFlow
# holds the interpreter's lock for a while.
_PREPARING_TIMEOUT = 30
_FIRST_RETRY = 5  # seconds before a start that failed is tried again
_LONGEST_RETRY = 300


def heartbeat_period(size: int, timeout: float) -> float:
    return max(HEARTBEAT, min(size / _MAX_HEARTBEAT_RATE, timeout / 4))


@dataclass(eq=False)
class Member:
    """One actor of a pool, and what the driver knows of it."""

    pool: ActorPool
    index: int
    actor: Actor
    preparing: Future[TaskInfo] | None = None  # its `prepare` call, until that ends
    report: Report | None = None  # the last; None until the actor has been placed
    has_state: bool = False
    generation: int = 0  # of the last group that it was in
    lost: str | None = None  # the reason, once it is gone
    is_dismissed: bool = False  # the driver ended it, and that counts as no fault
    notice: str = ""  # why it must leave, once it is idle and its state is safe
    poll: Future[Report] | None = None  # the heartbeat that it has yet to answer
    polled_at: float = 0.0
    silence: float = 0.0  # seconds for which that heartbeat has been waiting

    def __str__(self) -> str:
        return f"{self.role} {self.index}"

    @property
    def role(self) -> str:
        return self.pool.role.name

    @property
    def node(self) -> str:
        return self.report.node if self.report else ""

    @property
    def is_leaving(self) -> bool:
        return bool(self.notice)

    def call(
        self, method: Callable[Concatenate[Any, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Call a method of a protocol in `protocols.py`, such as `WorkerRole.run`, on the actor."""
        assert not kwargs, "the protocols' parameters are positional"
        return self.actor.call(method.__name__, *args)

    def outcome(self, call: Future[T]) -> T | None:
        """The result of a call that has ended. If the actor is gone, drop it and return None."""
        try:
            return None if self.lost else call.result()
        except ActorLost as loss:
            self.pool.drop(self, str(loss))
            return None


class Listener(Protocol):
    """What a pool reports about its members."""

    def on_report(self, member: Member, report: Report) -> None: ...

    def on_ready(self, member: Member, task_info: TaskInfo) -> None: ...

    def on_refused(self, error: OrchError) -> None:
        """A member could not get ready, and trying again would not help."""

    def on_lost(self, member: Member) -> None: ...


class ActorPool:
    def __init__(
        self,
        cluster: Cluster,
        role: RoleSpec,
        setup: Setup,
        listener: Listener,
        clock: Callable[[], float],
        prepare: Callable[[Member, Setup], Future[TaskInfo]],
    ) -> None:
        """`prepare` has a new member get ready."""
        self._prepare = prepare
        self.role = role
        self.members: list[Member] = []
        self.is_proven = False  # an actor of this role has got ready, so the job itself is sound
        self.last_error = ""  # of a start that is to be tried again
        self._failed_starts = Counter[int]()  # in a row, by index
        self._retry_at: dict[int, float] = {}
        self._places: set[int] = set()  # the indices for which the cluster keeps a place
        self._cluster = cluster
        self._setup = setup
        self._listener = listener
        self._clock = clock
        self._watched = clock()

    @property
    def ready(self) -> list[Member]:
        return [member for member in self.members if member.preparing is None]

    @property
    def placed(self) -> int:
        return sum(member.report is not None for member in self.members)

    @property
    def has_state(self) -> bool:
        return any(member.has_state for member in self.members)

    def grow(self, size: int) -> None:
        if len(self.members) >= size:
            return
        delayed = self._delayed()
        taken = {member.index for member in self.members} | delayed
        # A replacement takes the index, and so the place, of the actor that it replaces.
        free = (index for index in chain(sorted(self._places), count()) if index not in taken)
        setup = replace(self._setup, has_peers=size > 1 and needs_collectives(self._setup.purpose))
        while len(self.members) + len(delayed) < size:
            index = next(free)
            taken.add(index)
            self._places.add(index)
            member = Member(self, index, self._cluster.launch(self.role, index))
            member.preparing = self._prepare(member, setup)
            self.members.append(member)

    def shrink(self, size: int, keep: set[Member]) -> Iterator[Member]:
        """Retire and yield members that are not in `keep`. Those that aren't ready go first."""
        others = [member for member in self.members if member not in keep]
        others.sort(key=lambda member: (member.preparing is not None, member.index))
        while others and len(self.members) > size:
            member = others.pop()
            self.dismiss(member)
            yield member

    def release_unused_places(self) -> None:
        """Call this once the pool has its size. A start that will be retried keeps its place."""
        if len(self._places) > len(self.members):
            in_use = {member.index for member in self.members} | self._delayed()
            for index in sorted(self._places - in_use):
                self._places.remove(index)
                self._cluster.release(self.role, index)

    def _delayed(self) -> set[int]:
        return {index for index, when in self._retry_at.items() if self._clock() < when}

    def watch(self, cursor: int) -> None:
        """Send and read heartbeats, and drop the members that are dead or silent."""
        now = self._clock()
        # If the driver itself was held up, as in a suspended laptop, the actors aren't to blame.
        elapsed = min(now - self._watched, 0.5)
        self._watched = now
        period = heartbeat_period(len(self.members), self._setup.spec.cluster.heartbeat_timeout)
        for member in list(self.members):
            if member.poll is None and (now - member.polled_at >= period or not member.report):
                member.poll = member.call(Role.poll, cursor)
                member.polled_at = now
            elif member.poll is not None and member.report is not None:
                member.silence += elapsed
            self._check(member)

    def drop(self, member: Member, reason: str) -> None:
        member.lost = reason
        self.members.remove(member)
        member.actor.kill()
        self._listener.on_lost(member)

    def dismiss(self, member: Member) -> None:
        """End a member without counting a fault. Its resources are kept for a replacement."""
        member.lost = "it was dismissed"
        member.is_dismissed = True
        self.members.remove(member)
        member.actor.kill()

    def send_away(self, member: Member, reason: str) -> None:
        """Give a member notice. A place for its replacement is asked for at once."""
        if not member.is_leaving:
            member.notice = reason
            self._cluster.relocate(self.role, member.index)

    def _check(self, member: Member) -> None:
        if member.poll is not None and member.poll.done():
            report = member.outcome(member.poll)
            member.poll = None
            member.silence = 0.0
            if report is not None:
                self._listener.on_report(member, report)
                member.report = report
                if report.leaving:
                    self.send_away(member, report.leaving)
        if member.preparing and member.is_leaving and not member.lost:
            self.drop(member, f"{member.notice} before it was ready")
        if member.report and member.preparing and member.preparing.done():
            self._on_prepared(member, member.preparing)
        bound = self._setup.spec.cluster.heartbeat_timeout
        if member.preparing:
            bound = max(bound, _PREPARING_TIMEOUT)
        if member.silence > bound and not member.lost:
            self.drop(member, f"it did not answer for {bound:g} s")

    def _on_prepared(self, member: Member, prepared: Future[TaskInfo]) -> None:
        if not member.lost and isinstance(error := prepared.exception(), OrchError):
            self._on_failed_start(member, error)
        elif task_info := member.outcome(prepared):
            try:
                self._listener.on_ready(member, task_info)
            except OrchError as mismatch:
                self._refuse(member, mismatch)
                return
            member.preparing = None
            self.is_proven = True
            self.last_error = ""
            del self._failed_starts[member.index]

    def _on_failed_start(self, member: Member, error: OrchError) -> None:
        """Once the job has been seen to work, the error may be transient, so try again later."""
        self._failed_starts[member.index] += 1
        failures = self._failed_starts[member.index]
        if not self.is_proven or failures >= self._setup.spec.cluster.max_tries:
            self._refuse(member, error)
            return
        delay = min(_FIRST_RETRY * 6 ** (failures - 1), _LONGEST_RETRY)
        self._retry_at[member.index] = self._clock() + delay
        self.last_error = str(error).strip().rpartition("\n")[2]
        self.drop(member, f"it could not get ready: {self.last_error}")

    def _refuse(self, member: Member, error: OrchError) -> None:
        self.dismiss(member)
        self._listener.on_refused(error)
