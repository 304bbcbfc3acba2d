"""`events.jsonl`: the log of everything that happened in a run, one JSON object on each line."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from typing import Any

from orchestrator.errors import JobError
from orchestrator.protocols import Metrics
from orchestrator.storage.store import Store, path_of

EVENTS = "events.jsonl"
Event = dict[str, Any]
# The exceptions that code may raise when it uses an event with missing or mistyped fields.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def event(kind: str, **fields: Any) -> Event:
    return {"time": time.time(), "event": kind, **finite(fields)}


def finite(value: Any) -> Any:
    """Replace NaN and infinity with None at any depth, because JSON has neither."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def scalars(metrics: Metrics) -> dict[str, float]:
    """The metrics that are one number. A per-class metric is a list, and a NaN is None."""
    return {name: value for name, value in metrics.items() if isinstance(value, int | float)}


def write(store: Store, events: list[Event]) -> None:
    store.append(EVENTS, encode(events))


def encode(events: list[Event]) -> bytes:
    return "".join(json.dumps(each) + "\n" for each in events).encode()


def repair(store: Store) -> None:
    """Drop a last line that a crash left unfinished. Call this before appending."""
    text = store.read_appended(EVENTS)
    if text and not text.endswith(b"\n"):
        store.write(EVENTS, text[: text.rfind(b"\n") + 1])


class Tail:
    """Reads the whole lines that a file has gained since the last call."""

    def __init__(self, store: Store, name: str = EVENTS) -> None:
        self._store = store
        self._name = name
        self._offset = 0
        self._lines_read = 0

    def lines(self) -> list[str]:
        text = self._store.read_appended(self._name, self._offset)
        whole = text[: text.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole.decode(errors="replace").split("\n")[:-1]

    def unfinished_line(self) -> str:
        """Return what `lines` has left unread, because no newline follows it yet."""
        text = self._store.read_appended(self._name, self._offset)
        return text.partition(b"\n")[0].decode(errors="replace")

    def events(self) -> list[Event]:
        events: list[Event] = []
        self.replay(events.append)
        return events

    def replay(self, take: Callable[[Event], object]) -> None:
        """Call `take` with each new event. A malformed line raises, now and in later calls."""
        text = self._store.read_appended(self._name, self._offset)
        for line in text.split(b"\n")[:-1]:
            try:
                if line.strip():
                    take(parse(line))
            except MALFORMED:
                path = path_of(self._store, self._name)
                raise JobError(
                    f"{path} is damaged: line {self._lines_read + 1} is not an event. "
                    "Fix or remove that line."
                ) from None
            self._offset += len(line) + 1
            self._lines_read += 1


def parse(line: bytes) -> Event:
    event: Event = json.loads(line.decode(errors="replace"))
    if not (isinstance(event["event"], str) and isinstance(event["time"], int | float)):
        raise TypeError("an event has a kind and a time")
    return event


def describe(event: Event) -> str | None:
    """Format an event as a line for people, or return None if it is only bookkeeping."""
    match event:
        case {"event": "state", "state": state, "reason": str(reason)} if state != "failed":
            return f"{state}: {reason}"
        case {"event": "state", "state": state}:
            return str(state)
        case {"event": "step", "step": step, "metrics": metrics}:
            return f"step {step}  {format_metrics(metrics)}"
        case {"event": "eval", "step": step, "metrics": {"env_steps": _} as metrics}:
            return f"eval at step {step}  {format_metrics(metrics)}"
        case {"event": "eval", "step": step, "rows": rows, "metrics": metrics}:
            line = f"eval at step {step}  {format_metrics(metrics)}  ({rows:,} rows)"
            return line + by_problem(metrics)
        case {"event": "eval", "step": step, "metrics": metrics}:
            return f"eval at step {step}  {format_metrics(metrics)}"
        case {"event": "parameters", "embedding": embedding, "other": other}:
            share = f", {embedding:,} of them in embeddings" if embedding else ""
            return f"{embedding + other:,} trainable parameters{share}"
        case {
            "event": "plan",
            "steps": steps,
            "env_steps": env_steps,
            "pace": {"steps": per_round},
        }:
            rounds = f"{steps // per_round:,} whole round{_plural(steps // per_round)}"
            return f"{env_steps:,} environment steps and {steps:,} optimizer steps, in {rounds}"
        case {"event": "plan", "steps": steps, "rows": rows, "shards": shards}:
            return f"{steps:,} steps over {rows:,} rows, each in {shards} shard{_plural(shards)}"
        case {"event": "plan", "steps": trials, "metric": metric, "mode": mode}:
            extreme = "lowest" if mode == "min" else "highest"
            return f"{trials} trial{_plural(trials)}, for the {extreme} {metric}"
        case {"event": "trial", "trial": number, "state": "running", "params": params}:
            return f"trial {number}: {'  '.join(f'{k}={json.dumps(v)}' for k, v in params.items())}"
        case {"event": "trial", "trial": number, "state": state, "reason": str(reason)}:
            return f"trial {number} {state}: {reason.splitlines()[-1]}"
        case {"event": "trial", "trial": number, "state": state}:
            return f"trial {number} {state}  {format_metrics(event.get('metrics', {}))}".strip()
        case {"event": "regroup", "step": step, "workers": workers}:
            return f"{workers} worker{_plural(workers)} from step {step}"
        case {"event": "fault", "index": index, "reason": reason, "is_replaced": True}:
            return f"the worker {index} that was replaced was at fault: {reason}"
        case {"event": "fault", "role": role, "index": index, "reason": reason}:
            return f"lost {role} {index}: {reason}"
        case {"event": "retire", "role": role, "index": index, "reason": str(reason)}:
            return f"{role} {index} left: {reason}"
        case {"event": "straggler", "index": index, "node": node, "slowness": float(slowness)}:
            return f"worker {index}, on {node}, is {slowness:g} times as slow as the median worker"
        case {"event": "straggler", "index": index}:
            return f"worker {index} is no longer slow"
        case {"event": "rebalance", "step": step, "shards": shards}:
            return f"from step {step}, the workers hold {', '.join(map(str, shards))} shards"
        case {"event": "settings", "step": step, "changes": changes}:
            news = (f"{key} is {json.dumps(each['to'])}" for key, each in changes.items())
            return f"from step {step}, {' and '.join(news)}"
        case {"event": "print", "text": text}:
            return str(text)
        case {"event": "rollback", "step": step}:
            return f"going back to step {step}"
        case {"event": "out_of_time"}:
            return "stopping: train.max_time is up. `orch resume --set train.max_time=...` goes on"
        case {"event": "irreproducible", "reason": reason}:
            return f"warning: this run is not reproducible: {reason}"
        case {"event": "stall", "step": step, "seconds": seconds, "stacks": stacks}:
            return f"warning: no progress past step {step} for {seconds:.0f} s\n{stacks}"
        case {"event": "warning", "message": message}:
            return f"warning: {message}"
        case {"event": "note", "message": message}:
            return str(message)
    return None


def format_metrics(metrics: Metrics) -> str:
    """Format the scalar metrics, with the loss first.

    If there are totals, `by_problem` formats the others, whose names have a "/".
    """
    names = sorted(_totals(metrics) or metrics, key=lambda name: name != "loss")
    values = {name: math.nan if metrics[name] is None else metrics[name] for name in names}
    numbers = {name: value for name, value in values.items() if not isinstance(value, list)}
    parts = []
    for name, value in numbers.items():
        number_format = "," if type(value) is int else ".4g"
        parts.append(f"{name} {value:{number_format}}")
    return "  ".join(parts)


def by_problem(metrics: Metrics) -> str:
    """Format an indented line of metrics for each problem, if the job has several."""
    problems: dict[str, Metrics] = {}
    for key, value in metrics.items():
        problem, _, name = key.rpartition("/")
        if problem:
            problems.setdefault(problem, {})[name] = value
    lines = [f"\n    {problem}: {format_metrics(own)}" for problem, own in problems.items()]
    return "".join(lines) if len(lines) > 1 and _totals(metrics) else ""


def _totals(metrics: Metrics) -> list[str]:
    """The metrics that belong to no problem and to no named evaluation set."""
    return [name for name in metrics if "/" not in name]


def _plural(count: int) -> str:
    return "" if count == 1 else "s"
