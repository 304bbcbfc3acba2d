"""`orch doctor`."""

from __future__ import annotations

import functools
import platform

import click

from orchestrator.cli.output import hushed, json_option, say, show, show_json
from orchestrator.core import machine
from orchestrator.core.errors import OrchError


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check this machine, and build Horovod if it is missing. Starts no Ray."""
    from importlib.metadata import version

    from orchestrator.runtime.classes import named

    found = {
        "Python": platform.python_version(),
        **{name: version(name) for name in ("orch", "TensorFlow", "Keras", "Ray", "PyArrow")},
        "cores": f"{machine.cores()}, {machine.processor()['model name']}",
    }
    problem = None
    try:
        with hushed():
            found.update(named("check_machine")(functools.cache(say)))  # says each thing once
    except OrchError as error:
        problem = error
    if as_json:
        show_json({"ok": problem is None, "found": found, "problem": problem and str(problem)})
    else:
        show("\n".join(f"{name:<13}{value}" for name, value in found.items()))
    if problem:
        raise problem
