"""What a stream's scan says of its rows: their summary, and how well they will be shuffled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orchestrator.errors import listed
from orchestrator.spec.job import Spec
from orchestrator.text import size
from workers.data.stream import order
from workers.data.stream.blocks import StreamedBlocks
from workers.data.summary import Summary

_LARGE_GROUP = 256 << 20


def with_tallies(summary: Summary, rows: StreamedBlocks, labels: list[str]) -> Summary:
    """Correct the summary of a stream's sample by what was counted over all of its rows."""
    tallies = rows.index.tallies
    counted = {name: dict(tally.values) for name, tally in tallies.items() if tally.values}
    classes = {name: values for name, values in summary.classes.items() if name not in tallies}
    classes |= {name: list(counted[name]) for name in labels if name in counted}
    # Prose was not counted, and a vocabulary from its sample would silently lack most values.
    vocabularies = dict(summary.vocabularies) if rows.is_all_sampled else {}
    vocabularies |= {
        name: list(map(str, counted[name])) for name in rows.index.text if name in counted
    }
    return replace(
        summary,
        rows=rows.rows,
        classes=classes,
        counts={name: list(counted[name].values()) for name in summary.counts if name in counted},
        vocabularies=vocabularies,
        one_hot_counts={name: tally.one_hot for name, tally in tallies.items() if tally.one_hot},
    )


def notes(rows: StreamedBlocks, spec: Spec) -> Iterator[str]:
    groups = np.count_nonzero(rows.counts)
    rounds = order.rounds(rows.counts, rows.sizes, spec.train.shards or 1)
    if spec.data.shuffle:
        percent = float(f"{100 / rounds:.2g}")  # to two significant digits
        yield (
            f"the stream has {rows.rows:,} rows in {groups:,} row groups. Each batch is drawn from "
            f"{-(-groups // rounds):,} of those, which are spread over all the files and hold "
            f"{percent:g}% of the rows"
        )
    if not rows.is_all_sampled:
        yield (
            f"means, deviations and `data.sample` come from {rows.sample.rows:,} rows of "
            f"{len(rows.index.sampled):,} row groups. Classes and categories come from all rows"
        )


def warnings(rows: StreamedBlocks, spec: Spec, summary: Summary) -> Iterator[str]:
    shards = spec.train.shards or 1
    is_shuffled_whole = shards == 1 and order.rounds(rows.counts, rows.sizes, shards) == 1
    names = rows.index.sorted_by
    if names and spec.data.shuffle and not is_shuffled_whole:
        yield (
            f"the stream looks sorted by {listed(map(repr, names), 3)}: the rows of a row group "
            "are alike. Each shard draws from only a few row groups at a time, so the model may "
            "learn worse. Shuffle the rows as you write the files, or leave data.stream out."
        )
    if not rows.is_all_sampled and (unseen := _without_spread(summary)):
        yield (
            f"the stream's sample has one value or none in {listed(map(repr, unseen), 3)}. If "
            "other rows differ, the mean and deviation are wrong, and so is any scaling or filling "
            "by them. Scale it in the model, exclude it, or leave data.stream out."
        )
    if (largest := max(rows.sizes)) > _LARGE_GROUP:
        yield (
            f"the stream has row groups of up to {size(largest)}, and each shard keeps two in "
            "memory. Write smaller ones. A compressed TFRecord or tar file is one row group."
        )


def _without_spread(summary: Summary) -> list[str]:
    """The columns of single numbers in which the sample has one value, or none."""
    return [name for name, std in summary.std.items() if std.size == 1 and not std.any()]
