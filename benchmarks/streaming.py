"""`data.stream`, against an S3 server on loopback. Name parts to run only those."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import s3_server
import stream_data as data
import stream_feeds
from contest import MODELS, apart
from pyarrow import parquet

import orchestrator as orch
from orchestrator import machine

ROUNDS = 3
RESNET_STEPS = 640


@contextmanager
def empty_cache() -> Iterator[Path]:
    horovod = machine.cache("horovod")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "horovod").symlink_to(horovod)
        before, os.environ["ORCH_CACHE"] = str(horovod.parent), folder
        try:
            yield Path(folder)
        finally:
            os.environ["ORCH_CACHE"] = before


def streamed(folder: Path) -> dict[str, Any]:
    """The cache holds a tenth of the data."""
    limit = data.size_of(folder) // 10
    return {"train": s3_server.upload(folder), "stream": True, "cache_limit": limit}


def mlp(source: dict[str, Any], workers: int = 1, **train: Any) -> orch.Job:
    return orch.Job(
        model="mlp",
        data={"label": "label"} | source,
        train={"batch_size": 256} | train,
        cluster={"workers": workers},
    )


def events_of(job: orch.Job, kind: str) -> list[dict[str, Any]]:
    with empty_cache(), tempfile.TemporaryDirectory() as folder:
        run = orch.submit(job, folder)
        run.wait()
        return [event for event in run.events() if event["event"] == kind]


def first_step(scratch: Path) -> None:
    sources = {
        "a tiny local file": {"train": data.write(scratch / "tiny", iter([data.numbers(512, 250)]))}
    }
    for form in "parquet", "tfrecord":
        for megabytes in 200, 2000:
            folder = data.write(scratch / f"{form}-{megabytes}", data.tables(megabytes), form)
            sources[f"{data.size_of(folder) / 1e6:,.0f} MB of {form}"] = streamed(folder)

    def wait(source: dict[str, Any]) -> float:
        start = time.time()
        return events_of(mlp(source, steps=1, log_every=1), "step")[0]["time"] - start

    rounds = [list(map(wait, sources.values())) for _ in range(ROUNDS)]
    for name, seconds in zip(sources, np.median(rounds, axis=0), strict=True):
        print(f"the first step, from {name}: {seconds:.1f} s", flush=True)


def epoch(scratch: Path) -> None:
    folder = data.write(scratch / "epoch", data.tables(2000))
    source = streamed(folder)
    for workers in 1, 4:
        before = s3_server.bytes_sent()
        disk, memory = 0, []
        with empty_cache() as cache, tempfile.TemporaryDirectory() as output:
            run = orch.submit(mlp(source, workers, epochs=1, shards=4, log_every=50), output)
            for event in chain.from_iterable(run.follow()):
                with suppress(FileNotFoundError, psutil.Error, ValueError):
                    files = [*cache.glob("stream/*"), *cache.glob("data/*/*")]
                    disk = max(disk, sum(path.stat().st_blocks * 512 for path in files))
                    if event["event"] == "step":
                        pids = [a["pid"] for a in run.status()["actors"] if a["role"] == "worker"]
                        memory.append(max(psutil.Process(p).memory_info().rss for p in pids))
            run.wait()
        quarters = [f"{part.max() / 1e6:,.0f}" for part in np.array_split(np.array(memory), 4)]
        share = (s3_server.bytes_sent() - before) / data.size_of(folder)
        print(
            f"an epoch on {workers}: {share:.3f}x "
            f"the data downloaded; disk {disk / 1e6:.0f} of {source['cache_limit'] / 1e6:.0f} MB; "
            f"a worker's peak in each quarter: {', '.join(quarters)} MB",
            flush=True,
        )


def resnet(scratch: Path) -> None:
    def step_time(source: dict[str, Any]) -> float:
        job = orch.Job(
            model=f"{MODELS}:build",
            hparams={"model": "resnet", "optimizer": "adam"},
            data={"label": "label"} | source,
            train={"batch_size": 64, "steps": RESNET_STEPS, "log_every": 32},
        )
        times = {event["step"]: event["time"] for event in events_of(job, "step")}
        return times[RESNET_STEPS] - times[64]

    for form in None, "PNG":
        folder = data.write(scratch / f"clothes-{form}", data.clothes(form, copies=6))
        image = {"image": {"size": 28, "channels": 1}} if form else {}
        pair = {"train": folder / "part-000.parquet"} | image, streamed(folder) | image
        ratios = [step_time(pair[0]) / step_time(pair[1]) for _ in range(ROUNDS)]
        print(
            f"the ResNet on {form or 'arrays'}: {statistics.median(ratios):.0%} of its speed on "
            f"prepared rows ({min(ratios):.0%} to {max(ratios):.0%})",
            flush=True,
        )


def feeds(scratch: Path) -> None:
    """`tf.data` reads neither S3 nor Parquet by itself, so the peers read the files from disk."""
    for form in "tfrecord", "parquet":
        photos = data.write(scratch / f"photos-{form}", data.photos(20_000), form)
        numbers = data.write(scratch / f"numbers-{form}", data.tables(600), form)
        uris = {folder: s3_server.upload(folder) for folder in (photos, numbers)}
        for folder, side in (photos, 224), (photos, data.PHOTO_SIDE), (numbers, 0):
            contestants = {
                "orch from S3": ("ours", uris[folder]),
                "orch": ("ours", str(folder)),
                "Grain": ("grain", str(folder)),
            }
            if form == "tfrecord":
                contestants["tf.data"] = "tf_data", str(folder)
            if form == "tfrecord" and side == 224:
                contestants["tf.data, antialiased"] = "tf_data_antialiased", str(folder)
            rates = [
                f"{who} {apart(stream_feeds.rate, *how, side):,.0f}"
                for who, how in contestants.items()
            ]
            print(f"{folder.name} {side or ''}, rows a second: {', '.join(rates)}", flush=True)


def accuracy(scratch: Path) -> None:
    """500,000 rows of 128 numbers, for one epoch."""
    in_order = data.numbers(500_000, 128, is_sorted=True)
    shuffled = in_order.take(np.random.default_rng(0).permutation(len(in_order)))
    parquet.write_table(data.numbers(50_000, 128, seed=1), scratch / "test.parquet")
    folders = {
        name: data.write(scratch / name, iter([table]))
        for name, table in (("shuffled", shuffled), ("sorted", in_order))
    }
    (scratch / "large-groups").mkdir()
    parquet.write_table(in_order, scratch / "large-groups/part.parquet", row_group_size=50_000)
    sources = {
        "shuffled beforehand, prepared": {"train": folders["shuffled"]},
        "sorted, prepared": {"train": folders["sorted"]},
        "sorted, streamed in row groups of 4 MiB": streamed(folders["sorted"]),
        "sorted, streamed in row groups of one class": streamed(scratch / "large-groups"),
    }
    for name, source in sources.items():
        job = mlp(source | {"eval": scratch / "test.parquet"}, epochs=1, shards=2)
        print(f"{name}: {events_of(job, 'eval')[-1]['metrics']['accuracy']:.1%}", flush=True)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (first_step, epoch, resnet, feeds, accuracy)}
    with s3_server.running():
        for name in sys.argv[1:] or parts:
            with tempfile.TemporaryDirectory() as scratch:
                parts[name](Path(scratch))
