"""Prepare each kind of source at two sizes, under a memory cap that the larger exceeds.

The cap is on the peak of resident memory. A limit on address space would also count what Arrow's
allocator only reserves. Times are the processor's, so other load on the machine hardly moves them.
"""

import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import csv, parquet

import orchestrator as orch
from orchestrator.protocols import Setup
from workers.data.prepare import Preparer
from workers.data.sources import Sources
from workers.data.summary import Summary

CAP = 768  # MB
AWKWARD = {"small-files": "20,000 Parquet files of 50 rows", "wide.csv": "a CSV of 5,000 columns"}
RANDOM = np.random.default_rng(0)


def table(rows: int) -> pa.Table:
    columns = {f"x{i}": RANDOM.normal(size=rows).round(3) for i in range(40)}
    columns["town"] = RANDOM.choice([f"town {i}" for i in range(500)], rows)
    return pa.table(columns | {"label": RANDOM.choice(["yes", "no"], rows)})


def pictures(rows: int) -> pa.Table:
    picture = Image.fromarray(RANDOM.integers(0, 255, (32, 32, 3), np.uint8))
    picture.save(data := io.BytesIO(), "JPEG")
    labels = RANDOM.choice(["yes", "no"], rows)
    return pa.table({"image": [data.getvalue()] * rows, "label": labels})


def write_awkward(path: Path) -> None:
    if path.suffix == ".csv":
        columns = {f"x{i}": RANDOM.normal(size=1530).round(3) for i in range(5000)}
        csv.write_csv(pa.table(columns | {"label": RANDOM.choice(["yes", "no"], 1530)}), path)
        return
    path.mkdir()
    part = table(50).select([*range(8), 40, 41])
    for number in range(20_000):
        parquet.write_table(part, path / f"{number}.parquet")


def write(path: Path, tenths: int) -> None:
    """The smaller size is one tenth."""
    if path.name in AWKWARD:
        write_awkward(path)
        return
    if path.suffix == ".tfrecord":
        import tensorflow as tf

        features = {
            "x": {"float_list": {"value": RANDOM.normal(size=1024)}},
            "label": {"int64_list": {"value": [1]}},
        }
        record = tf.train.Example(features={"feature": features}).SerializeToString()
        with tf.io.TFRecordWriter(str(path)) as records:
            for _ in range(25_000 * tenths):
                records.write(record)
        return
    part = pictures(10_000) if path.stem == "images" else table(350_000)
    kind = csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter
    with kind(path, part.schema) as writer:
        for _ in range(tenths):
            writer.write_table(part)


def prepare(path: Path) -> None:
    """All that comes before the model is built: blocks, a stratified split, and statistics."""
    data = {"train": path, "label": "label", "eval_fraction": 0.1, "stratify": True}
    data |= {"image": {"size": 64}} if path.stem == "images" else {}
    job = orch.Job(model="mlp", data=data, train={"epochs": 1})
    setup, start = Setup(job.spec, job.validate(), "", 1), time.process_time()
    Summary.full(Sources(setup, Preparer(print, "", lambda _: None)).train, ["label"], 0)
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps([time.process_time() - start, int(peak[1]) / 1000]))


def measure(name: str, tenths: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, name), tenths)
        command, variables = [sys.executable, __file__, path], os.environ | {"ORCH_CACHE": folder}
        figures = json.loads(subprocess.check_output(command, env=variables))
        return [*figures, sum(f.stat().st_size for f in Path(folder).rglob("*.arrows")) / 1e6]


def main() -> None:
    for name, description in AWKWARD.items():
        seconds, peak, _ = measure(name, 10)
        print(f"{description}: {seconds:.1f} s; a peak of {peak:.0f} MB", flush=True)
    for name in "rows.csv", "rows.parquet", "rows.tfrecord", "images.parquet":
        (short, low, _), (long, high, size) = (measure(name, tenths) for tenths in (1, 10))
        print(
            f"{name}: {size:,.0f} MB prepared; {short:.1f} s and {long:.1f} s"
            f" ({long / short:.1f}x); peaks of {low:.0f} MB and {high:.0f} MB",
            flush=True,
        )
        if not high < CAP < size:
            sys.exit(f"the peak must be under the cap of {CAP} MB, and the data over it")


if __name__ == "__main__":
    prepare(Path(sys.argv[1])) if sys.argv[1:] else main()
