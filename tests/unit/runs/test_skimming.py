"""A skimmed history against one that has parsed every event."""

import json
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import JobError
from orchestrator.runs import events, skimming
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.skimming import Skim

ACTIONS = ["step"] * 4 + ["eval", "timing", "checkpoint", "print", "fault", "rollback", "resume"]


def events_for(actions):
    """A run that does those things. A checkpoint is recorded some steps after its own."""
    step, saved = 0, [0]
    yield "state", {"state": "running"}
    for index, (action, number) in enumerate(actions):
        if action == "step":
            step += 10
            yield action, {"step": step, "metrics": {"loss": index, "event": 1}}
        elif action == "eval":
            yield action, {"step": step, "metrics": {"loss": -index}}
        elif action == "timing":
            peaks = {"peak_memory": number, "peak_gpu_memory": 0}
            yield action, {"step": step, "steps": 2, "seconds": {"data": number}, **peaks}
        elif action == "checkpoint":
            saved.append(max(saved[-1], step - 10 * number))
            yield action, {"step": saved[-1], "best": {"step": index}}
        elif action == "print":
            yield action, {"text": ', "event": "step", \n{"event": "rollback"}'}
        elif action == "fault":
            yield action, {"role": "worker", "index": 0, "reason": "it died"}
        elif action == "rollback":
            del saved[max(1, len(saved) - number) :]
            step = saved[-1]
            yield action, {"step": step}
        else:
            yield "state", {"state": "paused", "step": step}
            yield "state", {"state": "running", "submitted": True}


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 2)), max_size=60), st.data())
def test_it_equals_the_whole_history_however_the_file_grows(actions, data):
    made = [events.event(k, **f) | {"time": i} for i, (k, f) in enumerate(events_for(actions))]
    text = events.encode(made)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=3)))
    with tempfile.TemporaryDirectory() as location:
        folder = RunFolder(location)
        skim = Skim(folder.store)
        for end in *cuts, len(text):
            folder.store.write(events.EVENTS, text[:end], durable=False)
            assert skim.history() == folder.history().snapshot()


def test_a_long_run_costs_a_few_parsed_lines(tmp_path, monkeypatch):
    actions = [(action, 0) for action in ("step", "eval", "checkpoint") * 2000]
    actions[3000] = "rollback", 1
    folder = RunFolder(str(tmp_path))
    events.write(folder.store, [events.event(kind, **f) for kind, f in events_for(actions)])
    parsed = []
    monkeypatch.setattr(skimming, "parse", lambda line: parsed.append(line) or json.loads(line))
    assert Skim(folder.store).history().metrics == folder.history().metrics
    assert len(parsed) < 20


@pytest.mark.parametrize("line", [b"oops", b'{"time": 1, "event": "step", "step": 3, "metr'])
def test_a_damaged_line_is_named(tmp_path, line):
    lines = events.encode([events.event("step", step=n, metrics={}) for n in range(4)]).splitlines()
    lines[1] = line
    (tmp_path / events.EVENTS).write_bytes(b"\n".join([*lines, b""]))
    with pytest.raises(JobError, match="line 2 is not an event"):
        Skim(RunFolder(str(tmp_path)).store).history()
