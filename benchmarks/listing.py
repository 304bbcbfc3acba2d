"""The CPU time of `orch list` and `orch status`, for ten runs of 100,000 events each.

The peer is the same history, read by parsing every event.
"""

import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from dashboard import events

RUNS, EVENTS, ROUNDS = 10, 100_000, 5
ORCH = str(Path(sys.executable).with_name("orch"))
PARSE_ALL = (
    "import sys, orchestrator; [r.folder.history() for r in orchestrator.list_runs(sys.argv[1])]"
)


def write_runs(parent: Path, has_tiny_epochs: bool) -> None:
    """With tiny epochs, each logged step has its own timing, evaluation and checkpoint."""
    source = events()
    if has_tiny_epochs:
        source = (e for e in source if e["event"] != "step" or e["step"] % 200 == 0)
        first = list(itertools.islice(source, 1010))
        source = itertools.chain(first[:10], itertools.cycle(first[10:]))
    text = "".join(json.dumps(each) + "\n" for each in itertools.islice(source, EVENTS))
    for number in range(RUNS):
        (folder := parent / str(number)).mkdir()
        (folder / "run.json").write_text(json.dumps({"format": 1, "id": "long", "created": 0}))
        (folder / "events.jsonl").write_text(text)


def cpu_seconds(*command: str) -> float:
    def once() -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return statistics.median(once() for _ in range(ROUNDS))


def main() -> None:
    print("| an epoch has | `list` | `list --json` | `status` of one | parsing every event |")
    print("| --- | --- | --- | --- | --- |")
    for has_tiny_epochs in False, True:
        with tempfile.TemporaryDirectory() as parent:
            write_runs(Path(parent), has_tiny_epochs)
            commands = [
                [ORCH, "list", parent],
                [ORCH, "list", parent, "--json"],
                [ORCH, "status", f"{parent}/0"],
                [sys.executable, "-c", PARSE_ALL, parent],
            ]
            cells = [f"{cpu_seconds(*command):.2f} s" for command in commands]
        epoch = "1 logged step" if has_tiny_epochs else "200 logged steps"
        print(f"| {epoch} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
