"""What the code that replaces `fit` (`workers/script/`) needs from the run that it belongs to.

`orchestrator/scripts/` implements both protocols. Neither side imports the other.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

if TYPE_CHECKING:
    from orchestrator.channel import Channel
    from orchestrator.protocols import Metrics, Parameter
    from orchestrator.runs.checkpoints import Checkpoint
    from orchestrator.runs.folder import RunFolder
    from orchestrator.spec.job import Spec


class FitRun(Protocol):
    """The run of one `fit`."""

    number: int  # counted from 1
    folder: RunFolder
    spec: Spec
    code: str  # a digest of the script's own source files. In a notebook, it is empty.
    is_new: bool  # it has no checkpoint
    step: int  # how many steps the script has seen the end of
    logged: int  # the last step whose metrics are recorded
    is_training: bool  # the script is waiting for the workers

    @property
    def shards(self) -> int: ...

    # Starting

    def open(self, identity: str) -> Checkpoint | None:
        """Find the fit's folder, and return the checkpoint to go on from.

        `identity` describes the fit's arguments, its data and the model's present weights.
        """

    def shards_for(self, most_shards: int) -> int:
        """How many shards the fit has, or `create` would give it."""

    def create(self, most_shards: int) -> None:
        """Write a new fit's folder, which fixes its number of shards."""

    def start(self, serve: Callable[[Channel], None]) -> None:
        """Start the driver, unless it is running. Each worker's connection goes to `serve`."""

    # Running

    @property
    def wants_stop(self) -> bool:
        """Has the user asked for a pause, or to cancel?"""

    @property
    def is_checkpoint_due(self) -> bool: ...

    def check(self) -> None:
        """Raise if the run has ended, so that no worker will answer."""

    def save(self, encode: Callable[[], Checkpoint]) -> None:
        """Encode and write a checkpoint on another thread."""

    # Reporting. A message is given only once.

    def say(self, message: str) -> None:
        """Tell the user, and record nothing."""

    def note(self, message: str) -> None: ...

    def warn(self, message: str) -> None: ...

    def caveat(self, reason: str) -> None:
        """The run is not reproducible, for that reason."""

    def record(self, kind: str, **fields: Any) -> None: ...

    def plan(self, **fields: Any) -> None: ...

    def record_parameters(self, parameters: list[Parameter]) -> None: ...

    def record_step(self, metrics: Metrics) -> None: ...

    def record_eval(self, metrics: Metrics) -> None: ...

    # Ending

    def stop(self) -> NoReturn:
        """Leave the script, as the user has asked."""

    def succeed(self, weights_sha256: str) -> None: ...


class Session(Protocol):
    """One execution of a script, or one `distribute` block."""

    spec: Spec

    def fit(self) -> AbstractContextManager[FitRun]:
        """The run of the next `fit`. If the block raises, that run ends accordingly."""

    def say_once(self, message: str) -> None: ...
