"""Reading and writing users' files."""

import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from orchestrator.errors import JobError
from orchestrator.formats import images, predictions, readers
from orchestrator.formats.discovery import expand
from orchestrator.formats.files import File
from orchestrator.formats.in_memory import to_table
from orchestrator.spec.data import Image
from tests.unit.workers.data.test_data import prepare

CLEAN = "size,count,name\n1.5,2,Zoë\n-0.25,30,b\n1e3,4,c\n"
VALUES = {"size": [1.5, -0.25, 1000], "count": [2, 30, 4], "name": ["Zoë", "b", "c"]}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def load(path, data=None):
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    blocks = prepare(path)
    return {name: array.tolist() for name, array in blocks.load(range(len(blocks.counts))).items()}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n,,\n\n"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        "Sizes, by name\n\n" + CLEAN,
        "Sizes,,\n,,\n" + CLEAN,
        "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_a_csv_reads_the_same_however_it_was_saved(tmp_path, data):
    assert load(tmp_path / "rows.csv", data) == VALUES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_read_the_same_however_they_were_saved(tmp_path, encoding):
    rows = [dict(zip(VALUES, row, strict=True)) for row in zip(*VALUES.values(), strict=True)]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert load(tmp_path / "rows.jsonl.gz", gzip.compress(text.encode(encoding))) == VALUES


@given(
    st.lists(st.tuples(st.integers(-(10**17), 10**17), st.floats(allow_nan=False)), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.text('ab,;"\n', max_size=5),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter, quoting, text):
    path, lines = tmp_path_factory.mktemp("csv") / "rows.csv", io.StringIO()
    writer = csv.writer(lines, delimiter=delimiter, quoting=quoting)
    writer.writerows([("i", "f", "t"), *((*row, f"<{text}>") for row in rows)])
    whole, real = map(list, zip(*rows, strict=True))
    assert load(path, lines.getvalue()) == {"i": whole, "f": real, "t": [f"<{text}>"] * len(rows)}


@pytest.mark.parametrize(("last", "first"), [("0.5", 1.0), ("x", "1")])
def test_a_type_may_show_only_in_the_last_row(tmp_path, monkeypatch, last, first):
    monkeypatch.setattr(readers, "CHUNK_BYTES", 64)
    values = load(tmp_path / "rows.csv", "a\n" + "1\n" * 200 + last)["a"]
    assert (values[0], len(values), str(values[-1])) == (first, 201, last)


@pytest.mark.parametrize(
    "cells",
    [
        ["-1,234.5", "1,000", "7"],
        ["-1.234,5", "1.000", "7"],
        ["\N{MINUS SIGN}1\N{NO-BREAK SPACE}234,5", "1 000", "7"],
        ["-1'234.5", "1'000", "7"],
    ],
)
def test_thousands_are_read_where_the_column_leaves_no_doubt(tmp_path, cells):
    (path := tmp_path / "a.tsv").write_text("x\ty\n" + "".join(f"{c}\t1 2\n" for c in cells))
    (table,) = readers.read(File(str(path)), ["x", "y"])
    assert table.to_pydict() == {"x": [-1234.5, 1000, 7], "y": ["1 2"] * 3}


def test_a_column_that_is_known_to_be_text_keeps_its_zeros_and_its_gaps(tmp_path):
    (path := tmp_path / "a.csv").write_text("code,y\n007,1\nNA,2\n")
    (table,) = readers.read(File(str(path)), ["code"], known_text=["code"])
    assert table["code"].to_pylist() == ["007", None]


def test_a_file_name_beside_an_images_bytes_is_no_image():
    table = pa.table({"name": ["a.jpg"], "encoded": [b"\xff"]})
    assert images.columns_of(table, Image(size=8)) == ["encoded"]


def test_every_binary_format_holds_arrays_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_BYTES", 100)
    image = np.arange(120, dtype=np.int32).reshape(20, 3, 2)
    table = to_table({"image": image}, "rows")
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=7)
    parquet.write_table(pa.table({"image": image.tolist()}), tmp_path / "lists.parquet")
    tensors = pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(image)})
    feather.write_feather(tensors, tmp_path / "a.feather")
    with pa.ipc.new_stream(str(tmp_path / "a.arrow"), table.schema) as writer:
        writer.write_table(table)
    np.savez_compressed(tmp_path / "a.npz", image=image.astype(">i4"))
    np.savez(tmp_path / "by_column.npz", image=np.asfortranarray(image))
    for path in tmp_path.iterdir():
        assert load(path) == {"image": image.tolist()}, path.name


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "x,y\n1,2\n3,\n", "a.csv, row 2: column 'y' has a missing value"),
        ("a.csv", "x,y\n1,2\nNA,4\n", "row 2: column 'x' has a missing value"),
        (
            "a.csv",
            "x,y\n1,2\n3,4\n5\n6,7\n",
            "a.csv:4: this row has 1 values, but the header has 2",
        ),
        ("a.csv", 'x,y\n"1,234",2\n', "thousands or decimals"),
        ("a.csv", "x;y\n0,5;1.500\n", "column 'y', .* thousands or decimals"),
        ("a.csv", "id,y\na,1\nb,2\nTotal,3\n,\n", "the last row starts with 'Total'"),
        ("a.jsonl", '{"x": 1}\n{"x": NaN}\n', "row 2: column 'x' has a missing value"),
        ("a.jsonl", '{"x": 1}\n{"x": Infinity}\n', "a.jsonl:2: .*Infinity is not JSON"),
        ("a.csv", "x,x\n1,2\n", "two columns named 'x'"),
        ("a.csv", "x,y\n", "has no rows"),
        ("a.csv", "", "is empty"),
        ("a.csv", b"PK\3\4\0\0\0\0", "not text"),
        ("a.jsonl", '{"x": 1}\n{"x": 2\n', "a.jsonl:2: each line must be one whole JSON object"),
        ("a.jsonl", '{"x": 1}\n\n{"x": "2"}\n', "a.jsonl:3: column 'x'"),
        ("a.jsonl", '{"x": [[1]]}\n{"x": [[1, 2]]}\n', "row 2: column 'x' has lists within lists"),
        ("a.jsonl", '{"x": 1, "y": 1}\n{"x": 2}\n', "row 2: column 'y' has a missing value"),
        ("a.parquet", "x,y\n1,2\n", "can't read .*a.parquet as parquet"),
        ("a.npz", "x,y\n1,2\n", "can't read .*a.npz as npz"),
        ("a.xlsx", "", "can't tell the format"),
    ],
)
def test_a_bad_file_gets_its_cause_and_its_place(tmp_path, name, data, message):
    with pytest.raises(JobError, match=message):
        load(tmp_path / name, data)


def test_an_npz_is_never_unpickled_and_its_arrays_must_agree(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}, {}]))
    np.savez(tmp_path / "uneven.npz", x=np.ones(3), y=np.ones(2))
    for name, message in ("objects", "not an array of rows"), ("uneven", "'y' has 2 rows"):
        with pytest.raises(JobError, match=message):
            load(tmp_path / f"{name}.npz")


def test_folders_and_globs_give_their_data_files_in_order(tmp_path):
    folder = tmp_path / "données [1]"
    (folder / "_temporary").mkdir(parents=True)
    for name in "b.csv", "a.csv", "README.md", ".a.csv", "_temporary/c.csv":
        (folder / name).touch()
    for source in folder, folder / "*.csv":
        assert expand([str(source)]) == [File(f"{folder}/a.csv"), File(f"{folder}/b.csv")]


@pytest.mark.parametrize("ending", ["parquet", "arrow", "jsonl", "npz"])
def test_predictions_line_up_with_the_kept_columns(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(readers, "CHUNK_BYTES", 32)
    (tmp_path / "in.csv").write_text("id,n\n" + "".join(f"00{n},{n}\n" for n in range(9)))
    outputs = [{"prediction": np.arange(a, b)[:, None] * [1.0, 2]} for a, b in [(0, 7), (7, 9)]]
    path = tmp_path / f"out.{ending}"
    assert predictions.write(path, outputs, [str(tmp_path / "in.csv")], ["n", "id"]) == 9
    assert load(path) == {
        "n": list(range(9)),
        "id": [f"00{n}" for n in range(9)],
        "prediction": [[n, 2 * n] for n in range(9)],
    }


def test_a_csv_of_predictions_holds_no_formula(tmp_path):
    (tmp_path / "in.csv").write_text("note,n\n=1+1,-1\n")
    outputs = [{"prediction": np.array([[0.5, 2]])}]
    predictions.write(tmp_path / "out.csv", outputs, [str(tmp_path / "in.csv")], ["note", "n"])
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows == [["note", "n", "prediction_0", "prediction_1"], ["'=1+1", "-1", "0.5", "2"]]


def records(path, *examples):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path), "GZIP" if "gz" in path.name else None) as writer:
        for features in examples:
            lists = {name: {"int64_list": {"value": v}} for name, v in features.items()}
            writer.write(tf.train.Example(features={"feature": lists}).SerializeToString())
    return path


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecords.gz", "gz.tfrecord"])
def test_a_tfrecord_with_an_empty_feature_is_read(tmp_path, name):
    ids = [[4], [], list(range(99))]
    found = load(records(tmp_path / name, *({"n": [-len(row)], "ids": row} for row in ids)))
    assert (found["n"], [row.tolist() for row in found["ids"]]) == ([-1, 0, -99], ids)


def test_a_tfrecord_that_is_cut_short_or_damaged_is_refused_with_the_offset(tmp_path):
    whole = records(tmp_path / "a.tfrecord", {"n": [1]}, {"n": [2]}).read_bytes()
    half = len(whole) // 2
    for end in range(half + 1, len(whole)):
        with pytest.raises(JobError, match=f"offset {half} is cut short"):
            load(tmp_path / "a.tfrecord", whole[:end])
    with pytest.raises(JobError, match=f"offset {half} is damaged"):
        load(tmp_path / "a.tfrecord", whole[:-5] + b"\7" + whole[-4:])
