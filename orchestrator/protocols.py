"""All that the driver and its actors know of each other: the messages, and each role's methods."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from orchestrator.bundle.code import Code
    from orchestrator.channel import Endpoint
    from orchestrator.spec.job import Spec

Files = dict[str, bytes]
Metrics = dict[str, Any]  # by Keras's names: a number, or a list for a per-class metric
Purpose = Literal["train", "evaluate", "predict", "decode", "export"]
# A stateful service's state is divided into units, and saved in immutable segments. A segment is
# identified by its unit and its SHA-256.
Segment = tuple[int, str]

STATE = "state.safetensors"  # the workers' file in a checkpoint
ENDLESS = 1 << 62  # a step that no run reaches
CHECKSUM_DIGITS = 4  # hexadecimal digits of each step's checksum, in a run's events
DIGEST_DIGITS = 16  # the same, of a digest of the weights or of the state

# The format of a new run's folder. It also selects the rules by which the run reads its data and
# builds its networks, so that a run from an earlier release resumes to the same weights.
RUN_FORMAT = 2
EPISODE_INFO = "info/"  # the prefix of the metrics that average an episode's final `info`

# These methods must not queue behind a step, so each lane is a separate thread in the actor.
LANES = {"poll": "control", "interrupt": "control", "abort": "control", "stacks": "control",
         "collect": "transfer", "piece": "transfer",
         "listen": "probe", "unreachable": "probe"}  # fmt: skip


@dataclass(frozen=True)
class RoleSpec:
    """A kind of actor, and what each one reserves."""

    name: str
    at_start: int  # how many the work waits for. They are placed together, or not at all.
    cpus: float | None = None
    gpus: float = 0
    memory: int = 0
    count: int = 0  # how many a service has in all. It is 0 for workers, whose number changes.
    # Whether it has state that only a checkpoint can bring back. Unit U is on actor U % count.
    keeps_state: bool = False
    is_called_directly: bool = False  # by workers, in every step, so not through Ray

    @property
    def plural(self) -> str:
        servers = {"ps": "parameter servers", "replay": "replay servers"}
        return servers.get(self.name, f"{self.name}s")


@dataclass(frozen=True)
class Setup:
    """What an actor needs to get ready."""

    spec: Spec
    code: Code
    attempt: str  # unique to one start of a driver
    cores: int  # how many this actor may use
    has_peers: bool = False  # it may join a group of several workers, so it loads Horovod
    purpose: Purpose = "train"
    rows: list[str] | None = None  # to evaluate or predict on, in place of the job's own
    summary: Files | None = None  # of the training rows. If it is given, those are not read.
    folder: str = ""  # the run's folder, which an actor on another node may not see
    video: bool = False  # an evaluation also renders its first episode
    run_format: int = RUN_FORMAT  # the format that the run began with
    script: Endpoint | None = None  # where workers reach the script whose `fit` this is
    is_replay: bool = False  # `orch verify` is taking a run's steps again
    scan: bytes | None = None  # of the job's streams, as `WorkerRole.scan` returns it


@dataclass(frozen=True)
class Pace:
    """How steps relate to the units in which a job gives its length and its periods.

    An RL job takes its steps a round at a time, and counts environment steps.
    """

    steps: int = 1  # in a round
    units: int = 1  # in a round
    lead: int = 0  # units that come before the first round

    def units_at(self, step: int) -> int:
        if step == 0:
            return 0
        return self.lead + step // self.steps * self.units

    def reaching(self, units: int) -> int:
        """The step that ends the first round to reach that many units."""
        rounds = -((self.lead - units) // self.units)  # rounded up
        return self.steps * max(1, rounds)


@dataclass(frozen=True)
class Parameter:
    """A trainable weight."""

    name: str
    shape: tuple[int, ...]
    is_embedding: bool


@dataclass(frozen=True)
class TaskInfo:
    """What an actor learned while it got ready."""

    steps_per_epoch: int = 0
    rows: int = 0  # to train on, or to predict on
    metrics: list[str] = field(default_factory=list)  # the names of those that are one number
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's size and checksum
    summary: Files = field(default_factory=dict)
    platform: dict[str, str] = field(default_factory=dict)  # the hardware, and the versions
    initial_state: str = ""  # a digest of the weights before the first step
    caveats: list[str] = field(default_factory=list)  # why the run is not reproducible
    warnings: list[str] = field(default_factory=list)
    pace: Pace = Pace()
    parameters: list[Parameter] = field(default_factory=list)
    too_large: str = ""  # why an export can't assemble the model
    reports: dict[str, tuple[str, str]] = field(default_factory=dict)  # (note, table) by log name
    couples_rows: str = ""  # what makes the objective depend on how a batch is cut into shards
    notes: list[str] = field(default_factory=list)
    first_rate: float | None = None  # the learning rate before any schedule or change, if one acts


def coupling_warning(cause: str) -> str:
    """The warning for a run whose rows are coupled, and that keeps its several shards."""
    return (
        f"{cause}, and each shard sees only its own rows. For the result that `fit` gives, set "
        "train.shards and cluster.workers to 1."
    )


@dataclass(frozen=True)
class RankAssignment:
    """One worker's place in one generation of the group."""

    generation: int
    rank: int
    size: int
    rendezvous: tuple[str, int]
    node: str  # the address on which its peers reach it
    has_state: bool  # if not, it takes the state of the peer that is furthest ahead
    services: dict[str, dict[int, Actor]] = field(default_factory=dict)  # by role and index


@dataclass(frozen=True)
class Logged:
    """The training metrics since the last such record. Every peer logs the same."""

    step: int
    time: float
    metrics: Metrics
    # For `orch verify`. See `workers/features/digests.py`.
    checksums: str = ""  # of the metrics of each turn that led here, in `CHECKSUM_DIGITS` each
    digest: str = ""  # of the weights, if one was due


@dataclass(frozen=True)
class Sharing:
    """How a group shares the shards of a stretch of steps. It changes no bit."""

    counts: tuple[int, ...] = ()  # of each rank's shards. If it is empty, they share them evenly.
    audit: float = 0.0  # the share of the steps whose shards a second worker computes again


EVENLY = Sharing()


@dataclass(frozen=True)
class ShardTime:
    """How long all the turns of a worker's training loop have taken it so far."""

    turns: int = 0
    on_shards: float = 0.0  # seconds of work that would move with its shards
    in_all: float = 0.0  # seconds


@dataclass(frozen=True)
class Dispute:
    """Workers have computed different results for the same shards."""

    step: int
    outvoted: tuple[int, ...]  # the ranks whose result differed from that of two others
    undecided: tuple[int, ...]  # the ranks whose results differed, with no majority


@dataclass(frozen=True)
class Usage:
    """What some steps cost one worker."""

    steps: int
    seconds: dict[str, float]  # spent on data, compute, exchange and waiting
    peak_memory: int
    peak_gpu_memory: int


@dataclass(frozen=True)
class Feedback:
    """What callbacks are told, at the end of an epoch or of the run."""

    score: Metrics | None
    finished: bool


@dataclass(frozen=True)
class PartialScore:
    """How far one shard of an evaluation has come."""

    batches: int
    sums: bytes  # the sums of those batches' metrics, as float64


@dataclass(frozen=True)
class Report:
    """The answer to a heartbeat."""

    pid: int
    step: int
    activity: str  # what it is doing while it gets ready
    logged: list[Logged]
    in_collective: float = 0.0  # seconds for which it has waited for its peers, with no data coming
    node: str = "127.0.0.1"
    caveats: list[str] = field(default_factory=list)  # reasons against reproducibility, found late
    warnings: dict[str, str] = field(default_factory=dict)  # found while running, by topic
    leaving: str = ""  # the notice that it has had, such as "it was told to terminate"
    evaluation: int = 0  # the ticket of the `evaluate` call that `scored` belongs to
    scored: dict[int, PartialScore] = field(default_factory=dict)  # by shard, if they are new
    shard_time: ShardTime = ShardTime()

    # Only `run` and `end_epoch` fill these in.
    stopped: bool = False  # by a callback
    moved: bool = False  # as training ended, a callback changed the weights
    usage: Usage | None = None
    audited: int = 0  # the last step that passed an audit in this call
    audits_passed: int = 0  # how many audits passed in this call, unless it ended in a failure
    dispute: Dispute | None = None  # an audit has failed, so the state is not to be trusted
    has_diverged: bool = False  # a loss is not finite, after steps that were not all audited
    details: bytes = b""  # a TensorBoard summary of this step
    files: Files = field(default_factory=dict)  # for the run folder


@dataclass(frozen=True)
class Score:
    rows: int  # or episodes
    metrics: Metrics
    video: bytes | None = None  # a GIF
    warnings: dict[str, str] = field(default_factory=dict)  # as in a `Report`


@dataclass(frozen=True)
class Search:
    """How to decode. None leaves a choice to the decoder."""

    problem: str | None = None
    beam_size: int | None = None
    length_penalty: float | None = None
    extra_length: int | None = None
    all_beams: bool = False
    temperature: float | None = None  # sample, in place of searching
    seed: int | None = None


@dataclass(frozen=True)
class Decoded:
    beams: list[tuple[str, float]]  # each text with its score, the best first
    was_cut: bool = False  # the input was over the problem's `max_length`


@dataclass(frozen=True)
class ExportTarget:
    """What to export, and as what."""

    format: Literal["keras", "saved_model", "onnx"] = "keras"
    part: str | None = None  # the name of a sub-model


@dataclass(frozen=True)
class Saved:
    digest: str
    files: Files  # from a service: the new segments that it can't write itself, by their SHA-256
    segments: list[Segment] = field(default_factory=list)
    more: bool = False  # these are only some of the files, so collect again
    pieces: list[str] = field(default_factory=list)  # of a worker's large file: their SHA-256


@dataclass(frozen=True)
class FitNews:
    """What a script tells the driver of its `fit`, several times a second."""

    step: int
    is_training: bool  # if not, the script is busy with something else, such as its validation
    events: list[dict[str, Any]]  # to record. Each is sent once.
    end: dict[str, Any] | None = None  # the fields of the run's last event, once the fit is over


class Role(Protocol):
    """What every actor does. A method raises `OrchError` to end the run, or `GroupBroken` to
    have the workers regrouped.

    The driver names these methods in its calls, as in `member.call(Role.poll, cursor)`, so the type
    checker sees their arguments and results. Arguments travel by position.
    """

    def prepare(self, setup: Setup, /) -> TaskInfo:
        """Do all that is slow, so that joining a group is quick."""

    def poll(self, cursor: int, /) -> Report:
        """A heartbeat. What was logged up to step `cursor` has been recorded, and can go."""

    def stacks(self) -> str:
        """The stack trace of each of its threads."""


class Checkpointed(Role, Protocol):
    """An actor whose state is part of a checkpoint."""

    def save(self) -> None:
        """Copy the state, or what has changed of it, for `collect`."""

    def collect(self, with_files: bool, /) -> Saved:
        """The digest of the last copy, and its files if they are wanted."""

    def take(self, unit: int, segment: bytes, /) -> None:
        """Load one segment of a checkpoint. They come in the order in which they were saved.

        A worker is given segments only to export a model whose tables were on parameter servers.
        """


class StatefulActor(Checkpointed, Protocol):
    """A parameter server or a replay server. Checkpoints share the segments of its state."""

    def save_changes(self) -> None:
        """Like `save`, but write as little as possible, on top of the last save's segments."""

    def clear(self) -> None:
        """Forget the state. This precedes a restore, and follows a checkpoint that failed."""


class WorkerRole(Checkpointed, Protocol):
    """A worker, or the evaluator."""

    def scan(self, setup: Setup, /) -> bytes:
        """Index the streams that the setup reads. One worker does this, before any prepares."""

    def load(self, files: Files | None, /) -> int:
        """Take the state of a checkpoint, or with None the initial state. Returns the step.

        If the files lack the state, it has come through `take_piece`.
        """

    def take_piece(self, index: int, piece: bytes, /) -> None:
        """Keep one piece of a large state for `load`. They come in order."""

    def piece(self, checksum: str, /) -> bytes:
        """One of the pieces that `collect` or `export_in_pieces` has last listed."""

    def assign(self, assignment: RankAssignment, /) -> int:
        """Join a group, and agree on the state. Returns the step."""

    def run(
        self, until: int, ticket: int, lr_reductions: int = 0, sharing: Sharing = EVENLY, /
    ) -> Report:
        """Train until that step, or an interrupt. Every peer stops after the same step.

        `lr_reductions` is how often a plateau has lowered the learning rate.
        """

    def end_epoch(self, feedback: Feedback, /) -> Report:
        """With the group, call the callbacks that end the epoch or the run, at most once."""

    def evaluate(
        self, ticket: int, scored: dict[int, PartialScore] | None = None, /
    ) -> Score | None:
        """Score every evaluation row, with the group. None if it was interrupted.

        `scored` is how far an earlier call got with the same weights.
        """

    def predict(self, start: int, stop: int, /) -> dict[str, Any]:
        """The model's outputs for those rows, by name."""

    def decode(self, lines: dict[int, str], search: Search, /) -> list[Decoded]:
        """The outputs for some lines. Their numbers seed any sampling."""

    def examples(self, problem: str | None, /) -> list[tuple[str, str]]:
        """A problem's evaluation rows: each input, with its reference."""

    def export(self, target: ExportTarget, /) -> Saved:
        """The model as users load it, and the digest of its weights."""

    def export_in_pieces(self) -> Saved:
        """Like `export`, for `model.keras` alone. The driver then fetches each `piece`."""

    def interrupt(self, ticket: int, /) -> None:
        """Have the whole group return early from the call with that ticket, even a coming one."""

    def abort(self, generation: int, /) -> None:
        """Fail that generation's collectives, even if it is yet to be joined."""

    def listen(self, node: str, /) -> int:
        """Open a port on that address, for other workers to probe. Returns the port."""

    def unreachable(self, ports: dict[str, int], seconds: float, /) -> list[str]:
        """The nodes to whose ports it can make no connection in that time."""


class Actor(Protocol):
    """A handle on a `Role`. Once its process is gone, calls end in `ActorLost`."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """This is the untyped transport. The driver goes through `Member.call`."""

    def kill(self) -> None: ...


class Cluster(Protocol):
    """Where actors run: Ray, this process, or a test's fake."""

    def launch(self, role: RoleSpec, index: int) -> Actor:
        """Ask for an actor. It answers once the cluster has the resources for it."""

    def release(self, role: RoleSpec, index: int) -> None:
        """Give back the resources of an actor that won't be replaced."""

    def relocate(self, role: RoleSpec, index: int) -> None:
        """Ask for another place for that actor's replacement, since its node may be going away.

        The old place is given back when the replacement is launched, or by `release`.
        """

    def rendezvous(self) -> tuple[str, int]:
        """Start a rendezvous server for a new group, and close the last. Returns its address."""

    def shortage(self, role: RoleSpec) -> str:
        """Why an actor of that role has not been placed yet."""

    def take_printed(self) -> list[str]:
        """What the user's code has printed in the actors since the last call, each line once."""

    def wait(self, calls: Iterable[Future[Any]], seconds: float) -> None:
        """Sleep until one of the calls ends, or for that long."""
