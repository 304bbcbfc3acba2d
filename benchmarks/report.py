"""The tables and the plot of `compare.py`, written between two marks in docs/performance.md."""

import re
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import summary
from contest import BATCH_SIZES
from ours import MEGABYTES
from summary import TIMES, ratios_of, spread

PAGE = Path(__file__).parents[1] / "docs/performance.md"
WITH_PEERS = {"mlp": "MLP", "resnet": "ResNet", "transformer": "transformer"}
ON_ONE = WITH_PEERS | {"tabular": "tabular", "gru": "GRU", "convnet": "convnet", "large": "60M"}
NAMES = {"plain fit": "`model.fit`, as it comes", "fit": "`model.fit`, tuned", "limit": "the limit"}
PEERS_OF_ONE = ["plain fit", "fit"]
PEERS_OF_TWO = [*PEERS_OF_ONE, "Ray Train", "Horovod", "limit"]


def write(found: dict[str, Any]) -> None:
    plot = "![Rows a second, for orch and its peers](performance.svg)"
    on_one, on_two = ["1 worker", *PEERS_OF_ONE], ["2 workers", "limit", "Horovod", "Ray Train"]
    sections = [
        _table(["measure", "result"], summary.rows(found, list(ON_ONE))),
        _speeds(found, "1 worker", PEERS_OF_ONE, ON_ONE),
        _step_times(found, on_one, ON_ONE),
        plot,
        _speeds(found, "2 workers", PEERS_OF_TWO, WITH_PEERS),
        _step_times(found, on_two, WITH_PEERS),
        _sums(found),
    ]
    text = "\n\n".join(sections)
    between = re.compile(r"(?<=<!-- compare\.py -->\n).*(?=<!-- end -->)", re.DOTALL)
    PAGE.write_text(between.sub(lambda _: f"{text}\n", PAGE.read_text()))
    _plot(found, PAGE.with_suffix(".svg"))
    print(text)


def _speeds(found: dict[str, Any], ours: str, peers: list[str], titles: dict[str, str]) -> str:
    rows = []
    for peer in peers:
        ratios = [ratios_of(*(found[m]["times"][who] for who in (peer, ours))) for m in titles]
        mean = geometric_mean(map(median, ratios))
        rows.append([NAMES.get(peer, peer), *map(spread, ratios), f"{mean:.2f}{TIMES}"])
    return _table([f"the speed of {ours}, against", *titles.values(), "geometric mean"], rows)


def _step_times(found: dict[str, Any], contestants: list[str], titles: dict[str, str]) -> str:
    def cell(model: str, who: str) -> str:
        way = found[model]["settings"].get(who)
        return f"{median(found[model]['times'][who]):.1f}" + (f" ({way})" if way else "")

    rows = [[NAMES.get(who, who), *(cell(m, who) for m in titles)] for who in contestants]
    return _table(["ms a step", *titles.values()], rows)


def _sums(found: dict[str, Any]) -> str:
    def column(way: str, size: int) -> list[float]:
        return [turn[way][size] for turn in found["sums"]]

    sizes, ways = range(len(MEGABYTES)), {"one host": "within a host", "sockets": "through sockets"}
    rows = [
        [said, *(spread(ratios_of(column(way, i), column("all-reduce", i))) for i in sizes)]
        for way, said in ways.items()
    ]
    rows.append(
        ["the all-reduce, in ms", *(f"{median(column('all-reduce', i)):.1f}" for i in sizes)]
    )
    return _table(
        ["the ordered sum's time, over a plain all-reduce's", *(f"{n} MB" for n in MEGABYTES)], rows
    )


def _plot(found: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    order = ["2 workers", "fit", "plain fit", "Horovod", "Ray Train"]
    labels = [
        f"orch, {who}" if "worker" in who else NAMES.get(who, who).replace("`", "") for who in order
    ]
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "orch", "font.size": 9}):
        figure = Figure((9, 2.4), layout="constrained")
        for axes, (model, title) in zip(
            figure.subplots(1, 3, sharey=True), WITH_PEERS.items(), strict=True
        ):
            rates = [
                1000 * BATCH_SIZES[model] / median(found[model]["times"][who]) for who in order
            ]
            bars = axes.barh(labels, rates, color=["#2563eb"] + ["#a8b0bd"] * 4)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
            axes.set(title=f"{title}, rows a second", xticks=[], xlim=(0, 1.25 * max(rates)))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.invert_yaxis()
        figure.savefig(path, metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
