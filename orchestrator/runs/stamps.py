"""Checking that a run's data is still what the run started with."""

from collections.abc import Mapping
from typing import Any

from orchestrator.errors import JobError

Stamps = Mapping[str, Mapping[str, Any]]  # for each file or function, its "sha256"


def check_unchanged(before: Stamps, now: Stamps) -> None:
    for name in {**before, **now}:
        if name not in now or name not in before:
            change = "is gone" if name in before else "was added"
        elif before[name]["sha256"] != now[name]["sha256"]:
            change = "has changed"
        elif before[name].get("images") != now[name].get("images", before[name].get("images")):
            change = "names an image or audio file that has changed"
        else:
            continue
        if before.get(name, {}).get("is_streamed") and name in now:
            raise JobError(
                f"{name} has changed since the run began. A stream goes by a file's version in its "
                "store, or its time of modification on a disk. Restore that, or start a new run."
            )
        raise JobError(
            f"the data is not what this run started with: {name} {change}. Put it back as it was, "
            "or start a new run. A function must return the same rows each time, so seed it."
        )
