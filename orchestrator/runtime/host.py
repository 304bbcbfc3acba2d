"""The Ray actor around a role."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray

from orchestrator.channel import Endpoint
from orchestrator.errors import GroupBroken, OrchError
from orchestrator.protocols import LANES, Report, RoleSpec, Setup, TaskInfo
from orchestrator.runtime import direct, spot
from orchestrator.runtime.classes import named
from orchestrator.runtime.draining import RayNode
from orchestrator.runtime.notices import NoticeWatch
from orchestrator.runtime.printing import Capture, Line
from orchestrator.runtime.redactor import Redactor
from orchestrator.runtime.transport import to_send


class ActorHost:
    def __init__(
        self,
        role: RoleSpec,
        index: int,
        logs: Path,
        environment: dict[str, str],
        file_server: tuple[str, Any] | None,
        watches_node: bool,
    ) -> None:
        """`file_server` is the id of the driver's node, and the `FileServer` actor there.

        Without `watches_node`, as in a local run, the only notice is a SIGTERM.
        """
        os.environ.update(environment)
        self._name = f"{role.name} {index}"
        self._redactor = Redactor()
        if logs.is_dir():  # on other nodes, Ray forwards the output to the driver's log
            with (logs / f"{role.name}-{index}.log").open("ab") as file:
                for stream in sys.stdout, sys.stderr:
                    os.dup2(file.fileno(), stream.fileno())
        faulthandler.enable(all_threads=False)
        self._file_server = None
        if file_server and not role.keeps_state:  # a stateful service reads no user's files
            driver_node, actor = file_server
            if driver_node != ray.get_runtime_context().get_node_id():
                self._file_server = actor
        self._leaving = ""
        signal.signal(signal.SIGTERM, self._on_terminate)
        # A user's multiprocessing pool ends its child processes with this signal.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        if watches_node:
            context = ray.get_runtime_context()
            node = RayNode(context.gcs_address, context.get_node_id())
            NoticeWatch(node, spot.cloud_of(os.environ)).start(self._on_notice)
        self._role = named(role.name)()
        self._capture = Capture(lambda: self._role.step)
        self._capture.install()
        self._one_at_a_time = threading.Lock()  # direct calls come on threads of their own

    def __repr__(self) -> str:
        """Ray shows this in its dashboard, and before each line that it forwards."""
        return self._name

    def call(self, method: str, *arguments: Any) -> Any:
        with nullcontext() if method in LANES else self._one_at_a_time:
            return self._call(method, *arguments)

    def answer(self, method: str, *arguments: Any) -> tuple[Any, list[Line]]:
        """Like `call`, for the driver, which also gets what has been printed since its last."""
        result = self.call(method, *arguments)
        lines = self._capture.take()
        return result, [line._replace(text=self._redactor(line.text)) for line in lines]

    def serve_directly(self) -> Endpoint:
        return direct.serve(ray.util.get_node_ip_address(), self.call)

    def _call(self, method: str, *arguments: Any) -> Any:
        if method == "poll" and self._role.stuck_after:
            # The next heartbeat restarts this timer, so it only fires if the process is stuck.
            faulthandler.dump_traceback_later(self._role.stuck_after)
        try:
            if method in ("scan", "prepare"):
                arguments = (self._localize(*arguments),)
            result = getattr(self._role, method)(*arguments)
        except (OrchError, GroupBroken) as error:
            # If it were raised, it would arrive wrapped in Ray's own traceback.
            return self._redactor(error)
        if isinstance(result, Report):
            node = ray.util.get_node_ip_address()
            return replace(self._redactor(result), node=node, leaving=self._leaving)
        if isinstance(result, TaskInfo) or method == "stacks":
            return self._redactor(result)
        return to_send(result)

    def process_info(self) -> tuple[str, int, float]:
        return ray.get_runtime_context().get_node_id(), os.getpid(), psutil.Process().create_time()

    def _on_terminate(self, *_: object) -> None:
        self._on_notice("it was told to terminate")

    def _on_notice(self, reason: str) -> None:
        """The next heartbeat tells the driver, which ends this process once its state is safe."""
        self._leaving = self._leaving or reason

    def _localize(self, setup: Setup) -> Setup:
        """Fetch the files that this node lacks, and start to redact the job's secrets."""
        bases = [setup.code.base]
        if self._file_server:
            from orchestrator.runtime.file_server import with_local_copies

            setup, base = with_local_copies(setup, self._file_server)
            bases.insert(0, base)
        self._redactor = Redactor(setup.spec.environment.secrets, bases)
        self._redactor.cover_output()
        return setup
