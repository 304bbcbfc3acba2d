"""orch against its peers, on this machine's cores. It rewrites that part of docs/performance.md.

Each peer is first tried with each of its settings, and keeps its best. Then all take turns, each in
fresh processes. Run it on a quiet machine with 2 cores, or under `taskset`, with the group `peers`.
The part `links` needs root.
"""

import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import large_model
import links
import lora
import ours
import parameter_servers
import peers
import report
from contest import MODELS, WITH_PEERS, apart, in_pair

Timer = Callable[[], float]
IMPORTS = [str(MODELS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]  # for Ray's workers
KERAS_2 = {"TF_USE_LEGACY_KERAS": "1", "PYTHONPATH": os.pathsep.join(IMPORTS)}
ONE_WORKER = ["plain fit", "1 worker", "fit"]
TWO_WORKERS = ["2 workers", "limit", "Horovod", "Ray Train"]
CONTESTS = {name: ONE_WORKER + TWO_WORKERS * (name in WITH_PEERS) for name in report.ON_ONE}
TABLE_ROWS = 2_000_000
UNROLLED = {"steps_per_execution": 16}


def settings(name: str) -> dict[str, dict[str, Timer]]:
    """For each peer, the ways to run it."""

    def fit(onednn: str, **options: Any) -> Timer:
        return partial(apart, peers.fit, name, options, TF_ENABLE_ONEDNN_OPTS=onednn)

    def horovod(cycle: str) -> Timer:
        variables = KERAS_2 | {"TF_ENABLE_ONEDNN_OPTS": "1", "HOROVOD_CYCLE_TIME": cycle}
        return lambda: max(in_pair(peers.horovod, name, UNROLLED, **variables))

    def ray_train(threads: str) -> Timer:
        pools = {f"TF_NUM_{kind}OP_THREADS": threads for kind in ("INTRA", "INTER")}
        variables = KERAS_2 | pools | {"TF_ENABLE_ONEDNN_OPTS": "1"}
        return partial(apart, peers.ray_train, name, UNROLLED, **variables)

    return {
        "fit": {
            "oneDNN": fit("1", **UNROLLED),
            "no oneDNN": fit("0", **UNROLLED),
            "XLA": fit("1", jit_compile=True, **UNROLLED),
        },
        "Horovod": {f"a cycle of {cycle} ms": horovod(cycle) for cycle in ("1", "3")},
        "Ray Train": {f"{count} thread{'s' * (count > '1')}": ray_train(count) for count in "12"},
    }


def steps(name: str, order: list[str], rounds: int) -> dict[str, Any]:
    chosen, timers = {}, {}
    for peer, ways in settings(name).items():
        if peer not in order:
            continue
        tries = {way: _told(f"{name}, {peer}, {way}", timer) for way, timer in ways.items()}
        chosen[peer] = min(tries, key=tries.__getitem__)
        timers[peer] = ways[chosen[peer]]
    timers |= {
        "1 worker": partial(ours.train, name, 1),
        "plain fit": partial(apart, peers.plain_fit, name),
        "2 workers": partial(ours.train, name, 2),
        "limit": lambda: max(in_pair(ours.unjoined, name)),
    }
    entrants = {who: timers[who] for who in order}
    return {"settings": chosen, "times": _in_turns(name, entrants, rounds)}


def start_up(rounds: int) -> dict[str, list[float]]:
    def bare() -> float:
        start = time.time()
        return apart(peers.plain_fit, "mlp", 1) - start

    timers = {"script": bare, "orch": partial(ours.first_step, "mlp")}
    return _in_turns("start", timers, rounds)


def big_table(rounds: int) -> dict[str, list[float]]:
    timers = {
        "fit": partial(apart, parameter_servers.fit, TABLE_ROWS),
        "orch": partial(parameter_servers.step, TABLE_ROWS),
    }
    return _in_turns("table", timers, rounds)


def _in_turns(part: str, timers: dict[str, Timer], rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {who: [] for who in timers}
    for _ in range(rounds):
        for who, timer in timers.items():
            times[who].append(_told(f"{part}, {who}", timer))
    return times


def _told(what: str, timer: Timer) -> float:
    start, result = time.time(), timer()
    click.echo(f"{what}: {result:.2f}  (took {time.time() - start:.0f} s)", err=True)
    return result


# Each part's measure is given the number of rounds.
PARTS: dict[str, Callable[[int], Any]] = {
    **{name: partial(steps, name, order) for name, order in CONTESTS.items()},
    "sums": lambda rounds: [in_pair(ours.sums)[0] for _ in range(rounds)],
    "links": links.measure,
    "table": big_table,
    "memory": lambda _: large_model.measure(width=2000),
    "memory-2gb": lambda _: large_model.measure(width=3500),
    "lora": lambda _: lora.measure(),
    "start": start_up,
    "commands": lambda _: ours.commands(),
    "build": lambda _: ours.horovod_build(),
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option("--rounds", default=3, show_default=True)
def main(parts: tuple[str, ...], rounds: int) -> None:
    record = Path(__file__).with_suffix(".json")  # so that a part can be measured alone
    found = json.loads(record.read_text()) if record.exists() else {}
    for part in parts or PARTS:
        found[part] = json.loads(
            json.dumps(PARTS[part](rounds)), parse_float=lambda x: round(float(x), 3)
        )
        record.write_text(json.dumps(found) + "\n")
    if missing := [part for part in PARTS if part not in found]:
        raise click.ClickException(f"the page is left as it is, until {missing[0]} is measured.")
    report.write(found)


if __name__ == "__main__":
    main()
