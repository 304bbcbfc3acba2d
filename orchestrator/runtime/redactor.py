"""Keeping secrets' values, and the paths of our copies of files, out of an actor's output.

Run as a program, this file redacts a stream. That is a separate process, so that the last output of
a dying actor gets through. It imports nothing from orch, so that it starts at once.
"""

from __future__ import annotations

import dataclasses
import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

SHORTEST = 4  # characters. Hiding less would garble ordinary text, and give the value away.


class Redactor:
    def __init__(self, secrets: Iterable[str] = (), bases: Iterable[str] = ()) -> None:
        """`secrets` are the names of variables. `bases` are prefixes to take off paths."""
        self._secrets = list(secrets)
        self._bases = [base for base in bases if base]
        values = [
            (part, f"<{name}>")
            for name in self._secrets
            for line in os.environ.get(name, "").splitlines()
            for part in {line.strip(), repr(line.strip())[1:-1]}
            if len(part) >= SHORTEST
        ]
        self._values = sorted(values, key=lambda pair: -len(pair[0]))

    def __call__(self, output: Any) -> Any:
        """Redact text, an error, or a structure of them. Of a dict, only the keys change."""
        if not (self._values or self._bases):
            return output
        if isinstance(output, str):
            for value, name in self._values:
                output = output.replace(value, name)
            return self._without_bases(output)
        if isinstance(output, BaseException):
            output.args = tuple(map(self, output.args))
        elif isinstance(output, list | tuple):
            return type(output)(map(self, output))
        elif isinstance(output, dict):
            return {self._key(key): value for key, value in output.items()}
        elif dataclasses.is_dataclass(output) and not isinstance(output, type):
            return dataclasses.replace(output, **{k: self(v) for k, v in vars(output).items()})
        return output

    def cover_output(self) -> None:
        """From now on, all that this process prints passes through a redacting process."""
        if not self._values:
            return
        for stream in sys.stdout, sys.stderr:
            stream.flush()
            reader, writer = os.pipe()
            command = [sys.executable, "-I", "-S", __file__, *self._secrets]
            subprocess.Popen(command, stdin=reader, stdout=stream.fileno(), start_new_session=True)
            os.dup2(writer, stream.fileno())
            os.close(reader)
            os.close(writer)

    def _key(self, key: Any) -> Any:
        return self._without_bases(key) if isinstance(key, str) else key

    def _without_bases(self, text: str) -> str:
        for base in self._bases:
            text = text.replace(base, "")
        return text


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends when its input does
    redactor = Redactor(sys.argv[1:])
    for raw in sys.stdin.buffer:
        os.write(1, os.fsencode(redactor(os.fsdecode(raw))))
