"""A run that fails on a NaN says which rows and which layer it came from."""

import re

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import orchestrator as orch
from orchestrator.api.dry_run import run_inline
from tests.support import diverging
from tests.support.diverging import ROW
from workers.data import blocks

OUTPUT = f"is the output of the layer 'culprit', for .*, row {ROW}\\."


def failure_of(tmp_path, way, **settings):
    run = run_inline(orch.Job(**diverging.settings(way, **settings)), str(tmp_path / "run"))
    with pytest.raises(orch.RunFailed) as failure:
        run.wait()
    return str(failure.value)


def rows_of_the_shard(message):
    return list(map(int, re.search(r"Shard \d has .*, rows ([\d, ]+)\.$", message)[1].split(",")))


@pytest.mark.parametrize(
    ("way", "settings", "says"),
    [
        ("log", {"data": {"eval_fraction": 0.05}, "train": {"recompute": True}}, OUTPUT),
        ("own_step", {}, OUTPUT),
        ("log", {"ps": {}}, OUTPUT),
        ("weight", {}, "is the gradient of the weight 'culprit/scale'"),
        ("loss", {}, f"is the gradient into the (model|layer) '\\w+', for .*, row {ROW}\\."),
    ],
)
def test_the_message_has_the_layer_and_the_rows(tmp_path, way, settings, says):
    message = failure_of(tmp_path, way, **settings)
    assert re.search(says, message), message
    assert "in 1 of 2 shards" in message
    assert ROW in (rows := rows_of_the_shard(message)) and len(rows) == 20


def test_a_bad_gradient_is_traced_to_the_step_before_the_loss_shows_it(tmp_path):
    message = failure_of(tmp_path, "gradient", data={"shuffle": False})
    assert "the loss became NaN at step 12." in message and "It began at step 11," in message
    assert re.search(f"the gradient from the layer 'culprit', for .*, row {ROW}\\.", message)
    assert rows_of_the_shard(message) == list(range(401, 421))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_rows_are_named_by_their_file_though_they_are_mixed(tmp_path, monkeypatch, is_streamed):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 512)
    monkeypatch.setattr(blocks, "WINDOW_BLOCKS", 4)
    columns = diverging.rows()
    table = pa.table(columns | {"x": list(columns["x"].astype(np.float32))})
    for name, part in ("a", table[:400]), ("b", table[400:]):
        parquet.write_table(part, tmp_path / f"{name}.parquet", row_group_size=70)
    data = {"train": str(tmp_path / "*.parquet"), "stream": is_streamed}
    message = failure_of(tmp_path, "log", data=data)
    assert re.search(rf"'culprit', for \S*b.parquet, row {ROW - 400}\.", message), message
