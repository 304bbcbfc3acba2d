"""The results of `compare.py` against their targets."""

from statistics import geometric_mean, median
from typing import Any

from contest import WITH_PEERS

TIMES = "\N{MULTIPLICATION SIGN}"
Found = dict[str, Any]
Row = tuple[str, str, str, bool]  # the measure, its result, its target, and whether that is met


def rows(found: Found, models: list[str]) -> list[list[str]]:
    every = [*_speed(found, models), *_links(found["links"]), *_memory(found), *_waits(found)]
    return [[*cells, "yes" if is_met else "**no**"] for *cells, is_met in every]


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
        ("1 worker against a tuned `fit`: the mean", _times(mean), f"1.3{TIMES}", mean >= 1.3),
        ("the slowest model", _times(min(one)), f"1{TIMES}", min(one) >= 1),
        ("2 workers against the limit", shares, "85% each", min(two) >= 0.85),
        (
            f"a 2M {TIMES} 32 table on parameter servers, against `fit`",
            f"{spread(table)}: {median(ours):.1f} ms a step",
            f"30{TIMES}",
            median(table) >= 30,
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
            f"1.35{TIMES}",
            median(limited) <= 1.35,
        ),
        (
            "the bytes that a host sends, with 2 workers on each, over those with 1",
            f"{_times(two / one)}: {two / 1e6:.1f} MB a step",
            f"1{TIMES}",
            two / one < 1.05,  # heartbeats and the driver's calls also count
        ),
    ]


def _memory(found: Found) -> list[Row]:
    small, large, lora = found["memory"], found["memory-2gb"], found["lora"]

    def worker(run: Found) -> Row:
        ratio = run["worker"] / run["fit"]
        measure = f"a worker's peak with a state of {_mb(run['state'])}, over `fit` with `save`"
        return measure, f"{_times(ratio)}: {_mb(run['worker'])}", f"1.25{TIMES}", ratio <= 1.25

    drivers = small["driver"], large["driver"]
    return [
        worker(small),
        worker(large),
        ("the driver's peaks there", ", ".join(map(_mb, drivers)), "400 MB", max(drivers) < 400e6),
        (
            "a further LoRA checkpoint, at DistilBERT's size",
            f"{lora['added'] / 1e6:.1f} MB, of a state of {_mb(lora['state'])}",
            "frozen weights stored once",
            lora["added"] < lora["state"] / 20,
        ),
    ]


def _waits(found: Found) -> list[Row]:
    ours, bare = found["start"]["orch"], found["start"]["script"]
    start, slowest = ratios_of(ours, bare), max(found["commands"].values())
    return [
        (
            "`orch submit` to the first step on 2 workers, over a bare script",
            f"{spread(start)}: {median(ours):.1f} s",
            f"1.25{TIMES}",
            median(start) <= 1.25,
        ),
        (
            "the slowest of `--help`, `status` and `list`",
            f"{slowest:.2f} s",
            "0.5 s",
            slowest < 0.5,
        ),
        ("Horovod's first build", f"{found['build']:.0f} s", "90 s", found["build"] <= 90),
    ]


def _times(ratio: float) -> str:
    return f"{ratio:.2f}{TIMES}"


def _mb(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"
