"""The summary table of `compare.py`: one row for each main result."""

from statistics import geometric_mean, median
from typing import Any

from contest import WITH_PEERS

TIMES = "\N{MULTIPLICATION SIGN}"
Found = dict[str, Any]
Row = tuple[str, str]  # the measure and its result


def rows(found: Found, models: list[str]) -> list[list[str]]:
    every = [*_speed(found, models), *_links(found["links"]), *_memory(found), *_waits(found)]
    return [list(row) for row in every]


def ratios_of(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def spread(ratios: list[float]) -> str:
    return f"{_times(median(ratios))} ({min(ratios):.2f} to {max(ratios):.2f})"


def _speed(found: Found, models: list[str]) -> list[Row]:
    def speed(model: str, ours: str, peer: str) -> float:
        times = found[model]["times"]
        return median(ratios_of(times[peer], times[ours]))

    one = [speed(model, "1 worker", "fit") for model in models]
    two = [speed(model, "2 workers", "limit") for model in WITH_PEERS]
    mean, shares = geometric_mean(one), ", ".join(f"{share:.0%}" for share in two)
    ours, theirs = found["table"]["orch"], found["table"]["fit"]
    table = ratios_of(theirs, ours)
    return [
        ("1 worker against a tuned `fit`: the mean", _times(mean)),
        ("the slowest model", _times(min(one))),
        ("2 workers against the limit", shares),
        (
            f"a 2M {TIMES} 32 table on parameter servers, against `fit`",
            f"{spread(table)}: {median(ours):.1f} ms a step",
        ),
    ]


def _links(links: Found) -> list[Row]:
    def over_compute(link: str) -> list[float]:
        return [turn[link] / turn["compute"] for turn in links["overlap"]]

    limited, unlimited = over_compute("limited"), over_compute("unlimited")
    one, two = links["traffic"]["one"], links["traffic"]["two"]
    return [
        (
            "a step on 2 hosts, over its compute, where the transfer takes as long",
            f"{spread(limited)}; with no limit on the link, {_times(median(unlimited))}",
        ),
        (
            "the bytes that a host sends, with 2 workers on each, over those with 1",
            f"{_times(two / one)}: {two / 1e6:.1f} MB a step",
        ),
    ]


def _memory(found: Found) -> list[Row]:
    small, large, lora = found["memory"], found["memory-2gb"], found["lora"]

    def worker(run: Found) -> Row:
        ratio = run["worker"] / run["fit"]
        measure = f"a worker's peak with a state of {_mb(run['state'])}, over `fit` with `save`"
        return measure, f"{_times(ratio)}: {_mb(run['worker'])}"

    drivers = small["driver"], large["driver"]
    return [
        worker(small),
        worker(large),
        ("the driver's peaks there", ", ".join(map(_mb, drivers))),
        (
            "a further LoRA checkpoint, at DistilBERT's size",
            f"{lora['added'] / 1e6:.1f} MB, of a state of {_mb(lora['state'])}",
        ),
    ]


def _waits(found: Found) -> list[Row]:
    ours, bare = found["start"]["orch"], found["start"]["script"]
    start, slowest = ratios_of(ours, bare), max(found["commands"].values())
    return [
        (
            "`orch submit` to the first step on 2 workers, over a bare script",
            f"{spread(start)}: {median(ours):.1f} s",
        ),
        ("the slowest of `--help`, `status` and `list`", f"{slowest:.2f} s"),
        ("Horovod's first build", f"{found['build']:.0f} s"),
    ]


def _times(ratio: float) -> str:
    return f"{ratio:.2f}{TIMES}"


def _mb(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"
