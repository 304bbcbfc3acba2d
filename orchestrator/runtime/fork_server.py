"""The process from which the embedded Ray's workers are forked.

It imports TensorFlow once, while Ray starts, so no worker spends seconds on that. It runs no
operation, so it has none of TensorFlow's threads when it forks. `fork_client.py` is its client.
"""

from __future__ import annotations

import json
import os
import runpy
import signal
import socket
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from select import select
from typing import IO, Any

from orchestrator.runtime import processes
from orchestrator.runtime.classes import named


def start(scratch: Path, log: IO[bytes] | None = None) -> list[str]:
    """Start the server. Returns what goes between `python` and a script, to have that forked."""
    address = str(scratch / "fork")
    # Ray gives its workers this default. NumPy reads it as it is imported, and it affects its bits.
    variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        descriptor = listener.fileno()
        server = processes.spawn(
            "runtime.fork_server", {"listener": descriptor}, log, [descriptor], variables=variables
        )
    processes.reap(server)
    return ["-I", "-S", str(Path(__file__).with_name("fork_client.py")), address]


def _serve(listener: socket.socket) -> socket.socket:
    """Fork for each client, until the parent ends. Only a child returns, with its client."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child is left as a zombie
    while listener in select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return client
        client.close()
    processes.end_descendants()
    os._exit(0)


def _run_for(client: socket.socket, initial_variables: Mapping[str, str]) -> None:
    """Run the client's script, and end if the client is killed."""
    os.setsid()  # when a worker ends, Ray kills its whole process group
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.argv, variables = json.loads(client.makefile("rb").readline())
    os.environ.update(variables.items() - initial_variables.items())
    client.sendall(b"\n")

    def end_with_client() -> None:
        client.recv(1)
        os._exit(1)

    threading.Thread(target=end_with_client, name="lifeline", daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


def main(request: dict[str, Any]) -> None:
    initial_variables = dict(os.environ)
    named("preload")()
    with socket.socket(fileno=request["listener"]) as listener:
        client = _serve(listener)
    _run_for(client, initial_variables)


if __name__ == "__main__":
    main(processes.request())
