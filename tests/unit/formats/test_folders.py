"""Folders and globs, as other programs lay them out."""

import gzip
import json
import os
import struct
import zlib
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import dataset, feather, parquet

from orchestrator.errors import JobError, OrchError
from orchestrator.formats import first_format, readers, texts, tfrecord
from orchestrator.formats.discovery import expand
from orchestrator.references import child
from orchestrator.storage import cache
from orchestrator.storage.store import open_store
from tests.unit.formats.test_text_files import stats_of

pytest_plugins = ["tests.support.stores"]


def put(folder, files):
    """A list stands for a table with those values in its column `x`."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            write = feather.write_feather if name.endswith(".arrow") else parquet.write_table
            write(pa.table({"x": content, "y": [0] * len(content)}), str(path))
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def rows_of(source, run_format=2, **hints):
    files = expand([str(source)], run_format=run_format)
    tables = (t for file in files for t in readers.read(file, readers.column_names(file), **hints))
    return pa.concat_tables(tables)


def values_of(source, **options):
    return rows_of(source, **options)["x"].to_pylist()


@pytest.fixture(params=["", "file://"])
def at(request, tmp_path):
    """Gives the source for a name within the test's folder, as a path or as a URI."""
    return lambda name="": f"{request.param}{tmp_path}/{name}".rstrip("/")


# Partitions and indexes


def test_hive_partitions_are_columns_as_in_pyarrow(tmp_path, at):
    table = pa.table({"x": [1, 2, 3], "the place": ["a/b c", None, "é=%"], "year": [1999, 7, None]})
    names = ["the place", "year"]
    dataset.write_dataset(
        table, tmp_path, format="parquet", partitioning=names, partitioning_flavor="hive"
    )
    expected = dataset.dataset(tmp_path, partitioning="hive").to_table().sort_by("x").to_pylist()
    assert expected == table.to_pylist()
    for source in at(), at("*/*/*.parquet"):
        assert rows_of(source).sort_by("x").to_pylist() == expected
    assert rows_of(at(), run_format=1).column_names == ["x"]


def test_a_partition_has_one_type_in_all_files_and_may_stay_text(tmp_path):
    put(tmp_path, {f"zip=007/id={2**63}/k=1/a.pq": [1], "zip=10/id=1/k=b/a.pq": [2]})
    found = rows_of(tmp_path).to_pydict()
    assert (found["zip"], found["id"], found["k"]) == ([7, 10], [2**63, 1], ["1", "b"])
    assert rows_of(tmp_path, as_text=["zip"])["zip"].to_pylist() == ["007", "10"]


def test_only_folders_within_the_source_are_partitions_and_a_stored_column_wins(tmp_path):
    put(tmp_path, {"run=3/x=9/k=1/a.parquet": [1, 2]})
    assert rows_of(tmp_path / "run=3").to_pydict() == {"x": [1, 2], "y": [0, 0], "k": [1, 1]}
    (alone,) = readers.read(*expand([str(tmp_path)]), ["k"])
    assert alone.to_pydict() == {"k": [1, 1]}


def write_indexed(path, columns, index):
    described = {"index_columns": [*index, {"kind": "range", "name": None}]}
    parquet.write_table(pa.table(columns, metadata={"pandas": json.dumps(described)}), path)


def test_a_pandas_index_is_left_out_with_a_note_unless_the_job_names_it(tmp_path):
    path = tmp_path / "a.parquet"
    write_indexed(path, {"x": [1], "y": [0], "shop": [5], "day": [6]}, ["shop", "day"])
    found = stats_of(train=path, label="y")["train"]
    assert list(found["columns"]) == ["x", "y"]
    assert "'shop', 'day' is a pandas index" in found["notes"][0]
    for named, columns in [
        ({"label": "y", "features": ["x", "day"]}, ["x", "y", "day"]),
        ({"label": "shop"}, ["x", "y", "shop"]),
        ({"label": "y", "exclude": ["shop", "day"]}, ["x", "y"]),
    ]:
        assert list(stats_of(train=path, **named)["train"]["columns"]) == columns


def test_an_index_that_went_through_a_csv_is_left_out(tmp_path):
    put(tmp_path, {"a.csv": ",Unnamed: 0.1,Unnamed: 0,__index_level_0__,x,y\n0,0,0,0,1,0\n"})
    assert list(stats_of(train=tmp_path, label="y")["train"]["columns"]) == ["x", "y"]


# Tables that keep their earlier versions


def commit(version, add=(), remove=(), others=()):
    actions = [*({"add": {"path": path}} for path in add), *others]
    actions += [{"remove": {"path": path}} for path in remove]
    return {f"t/_delta_log/{version:020}.json": "\n".join(map(json.dumps, actions))}


@pytest.fixture
def delta(tmp_path):
    files = {"t/k=a%20b/1.parquet": [1], "t/k=a%20b/2.parquet": [2], "t/k=c/3.parquet": [3]}
    files |= {"t/k=c/never committed.parquet": [4]}
    files |= commit(0, ["k=a%2520b/1.parquet", "k=c/3.parquet"])
    return put(tmp_path, files | commit(1, ["k=a%2520b/2.parquet"], ["k=a%2520b/1.parquet"]))


def test_a_delta_table_gives_its_current_rows_however_it_is_named(delta, at):
    for source in at("t"), at(), at("t/**/*.parquet"):
        assert rows_of(source).select(["x", "k"]).to_pydict() == {"x": [2, 3], "k": ["a b", "c"]}
    assert values_of(at("t/k=c")) == [3]
    assert values_of(at("t"), run_format=1) == [1, 2, 3, 4]
    assert "would leave out" in first_format.misreading(at("t"), any_kind=False)


def test_a_delta_log_may_start_at_a_checkpoint(delta):
    log = delta / "t/_delta_log"
    added = [{"add": {"path": path}} for path in ["k=a%2520b/2.parquet", "k=c/3.parquet"]]
    (log / f"{0:020}.json").unlink()
    with pytest.raises(JobError, match="Delta table that lacks version 0"):
        values_of(delta)
    parquet.write_table(pa.Table.from_pylist(added), log / f"{1:020}.checkpoint.parquet")
    assert values_of(put(delta, commit(2, remove=["k=c/3.parquet"]))) == [2]


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        ({"add": {"path": "k=c/3.parquet", "deletionVector": {"cardinality": 1}}}, "vectors"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "column mapping"),
        ({"add": {"path": "gone.parquet"}}, "not in its folder, gone.parquet"),
        ({"add": {"size": 1}}, "damaged"),
    ],
)
def test_a_delta_table_whose_files_are_not_its_rows_is_refused(delta, action, reason):
    with pytest.raises(JobError, match=f"Delta table .*{reason}"):
        values_of(put(delta, commit(2, others=[action])))


def iceberg_version(number, files):
    snapshots = [{"snapshot-id": 5, "summary": {"total-data-files": str(files)}}]
    about = {"current-snapshot-id": 5, "snapshots": snapshots}
    return {f"metadata/v{number}.metadata.json": json.dumps(about)}


def test_an_iceberg_table_is_read_only_if_all_its_files_are_current(tmp_path, at):
    put(tmp_path, {"data/x_bucket=0/a.parquet": [1], "data/x_bucket=1/b.parquet": [2]})
    put(tmp_path, iceberg_version(9, files=2))
    assert rows_of(at()).to_pydict() == {"x": [1, 2], "y": [0, 0]}
    put(tmp_path, iceberg_version(10, files=1))
    for source in at(), at("data"):
        with pytest.raises(JobError, match="Iceberg table"):
            rows_of(source)


@pytest.mark.parametrize(
    "change", ["fr/g1_0-2-2_200.parquet", "fr/.g1_100.log.1_0-2-2", ".hoodie/200.replacecommit"]
)
def test_a_hudi_table_is_read_only_if_nothing_was_updated(tmp_path, change):
    put(tmp_path, {".hoodie/100.commit": "", "fr/g1_0-1-1_100.parquet": [1]})
    assert values_of(put(tmp_path, {"fr/g2_0-1-1_100.parquet": [2]})) == [1, 2]
    with pytest.raises(JobError, match="Hudi table"):
        values_of(put(tmp_path, {change: [3]}))


def test_a_hugging_face_folder_gives_its_rows_once(tmp_path, at):
    put(tmp_path, {"dataset_info.json": "{}", "data-00000-of-00001.arrow": [1]})
    assert values_of(put(tmp_path, {"cache-0123456789abcdef.arrow": [2]})) == [1]
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    put(tmp_path, {"state.json": json.dumps(state), "data-00001-of-00002.arrow": [3]})
    assert values_of(at()) == values_of(at("*.arrow")) == [1]


def test_a_split_that_a_later_save_left_behind_is_not_read(tmp_path, at):
    put(tmp_path, {"train/0.arrow": [1], "test/0.arrow": [2]})
    put(tmp_path, {"dataset_dict.json": '{"splits": ["train"]}'})
    assert (values_of(at()), values_of(at("test"))) == ([1], [2])


def put_deep_tables(folder):
    """A Delta table and Hugging Face's cache, each with one current row, and a plain folder."""
    put(folder, {f"a/b/c/{name}": text for name, text in commit(0, ["1.parquet"]).items()})
    put(
        folder,
        {"a/b/c/t/1.parquet": [1], "a/b/c/t/old.parquet": [9], "b/2024/01/31/0.parquet": [2]},
    )
    saved = {"dataset_info.json": "{}", "csv-train.arrow": [3], "cache-0123456789abcdef.arrow": [9]}
    put(folder, {f"csv/default/0.0.0/7067/{name}": content for name, content in saved.items()})


def test_a_table_is_found_at_any_depth(tmp_path, at):
    put_deep_tables(tmp_path)
    assert values_of(at()) == [1, 2, 3]


# Splits


@pytest.mark.parametrize(
    ("training", "other", "splits"),
    [
        ("data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet", "test, train"),
        ("iris_train.parquet", "iris_val.parquet", "train, val"),
        ("Train/a.parquet", "Validation/a.parquet", "train, validation"),
        ("split=train/a.parquet", "split=test/a.parquet", "test, train"),
        ("a/0.arrow", "b/0.arrow", "a, b"),
    ],
)
def test_splits_are_not_joined_unless_that_is_asked_for(tmp_path, at, training, other, splits):
    put(tmp_path, {training: [1], other: [2, 3]})
    if training.endswith(".arrow"):
        put(tmp_path, {"dataset_dict.json": '{"splits": ["a", "b"]}'})
    with pytest.raises(JobError, match=f"holds the splits {splits},") as refusal:
        stats_of(train=at(), label="y")
    proposed = str(refusal.value).partition("like ")[2].partition(". To join")[0]
    assert values_of(proposed) == [1]
    assert stats_of(train=at(f"**/*.{other.rpartition('.')[2]}"), label="y")["train"]["rows"] == 3


def test_names_that_only_resemble_splits_are_joined(tmp_path):
    put(tmp_path, {"train-0.parquet": [1], "latest.parquet": [2], "values.parquet": [3]})
    assert stats_of(train=tmp_path, label="y")["train"]["rows"] == 3


@pytest.mark.parametrize(
    "folders", [("bullet_train", "test_tube"), ("mode=train/env=prod", "mode=bus/env=dev")]
)
def test_classes_and_partitions_may_have_the_words_of_splits(tmp_path, folders):
    put(tmp_path, {f"{folder}/a.parquet": [1] for folder in folders})
    assert stats_of(train=tmp_path, label="y")["train"]["rows"] == 2


def test_the_splits_of_an_image_folder_are_not_its_classes(tmp_path):
    put(tmp_path, {"train/cat/a.png": "", "test/cat/a.png": ""})
    with pytest.raises(JobError, match="holds the splits test, train"):
        stats_of(train=tmp_path, label="label", image={"size": 2})


# Globs


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("d/*.csv", ["_c.csv", "a1.csv", "b2.csv"]),
        ("d/??.csv", ["_c.csv", "a1.csv", "b2.csv"]),
        ("d/[ab][!2].csv", ["a1.csv"]),
        ("d/*", ["_c.csv", "a1.csv", "b2.csv"]),
        ("d/*/*.csv", ["eval/held.csv", "v[1]/e.csv"]),
        ("d/**/h*.csv", ["eval/deep/h.csv", "eval/held.csv"]),
        ("d/eval/**", ["eval/deep/h.csv", "eval/held.csv"]),
        ("d/v[1]/*.csv", ["v[1]/e.csv"]),
        ("d/v[1]", ["v[1]/e.csv"]),
    ],
)
def test_a_glob_gives_the_same_files_on_a_disk_and_at_a_uri(tmp_path, at, pattern, expected):
    names = ["a1.csv", "b2.csv", "_c.csv", ".h.csv", "_SUCCESS", "_temporary/h.csv", ".git/h.csv"]
    put(
        tmp_path / "d",
        dict.fromkeys([*names, "eval/held.csv", "eval/deep/h.csv", "v[1]/e.csv"], ""),
    )
    assert [file.name for file in expand([at(pattern)])] == [at(f"d/{name}") for name in expected]


def test_a_uris_options_are_no_wildcard_and_format_1_keeps_its_files(tmp_path):
    put(tmp_path, {"a.parquet": [1], "eval/b.parquet": [2]})
    assert values_of(f"file://{tmp_path}/?.parquet?region=x") == [1]
    assert values_of(f"file://{tmp_path}/*.parquet?region=x", run_format=1) == [1, 2]


# Names


def test_spark_json_is_read_as_lines(tmp_path, at):
    parts = {"part-00000.json": "", "part-00001.json": '{"x": 1}\n', "_SUCCESS": ""}
    put(tmp_path, parts | {"part-00002.json.gz": gzip.compress(b'{"x": 2}\n')})
    assert values_of(at()) == values_of(at("*")) == [1, 2]
    assert values_of(at("part-00001.json")) == [1]


@pytest.mark.parametrize("name", ["b.csv.xz", "b.csv.zip", "b.jsonl.snappy", "b.parquet.gz"])
def test_an_archive_that_cannot_be_read_is_not_skipped_unless_it_was_unpacked(tmp_path, name):
    put(tmp_path, {"a.csv": "x\n1\n", "a.csv.zip": "", "a.csv.md5": "", "notes.txt.xz": ""})
    assert values_of(tmp_path) == [1]
    with pytest.raises(JobError, match=f"{name} is compressed in a way"):
        values_of(put(tmp_path, {name: ""}))
    assert values_of(tmp_path, run_format=1) == values_of(tmp_path / "*.csv") == [1]


@pytest.mark.parametrize("name", ["model.svm", "notes.mdb"])
def test_a_run_of_format_1_still_passes_over_endings_that_it_did_not_know(tmp_path, name):
    put(tmp_path, {"rows/a.csv": "x\n1\n", f"rows/{name}": "", "png/0.png": "", f"png/{name}": ""})
    assert values_of(tmp_path / "rows", run_format=1) == [1]
    assert [file.kind for file in expand([str(tmp_path / "png")], run_format=1)] == ["images"]
    assert f"{name} as" in first_format.misreading(str(tmp_path / "rows"), any_kind=False)


def test_json_beside_other_data_is_not_data(tmp_path):
    put(tmp_path, {"a/rows.parquet": [1], "a/meta.json": "{}", "b/0.png": "", "b/meta.json": "{}"})
    assert values_of(tmp_path / "a") == [1]
    assert [file.kind for file in expand([str(tmp_path / "b")])] == ["images"]


@pytest.mark.parametrize("name", ["train-00000-of-01024", "part-r-00000", "a.tfrecord"])
@pytest.mark.parametrize("compress", [bytes, zlib.compress, gzip.compress])
def test_tfrecords_are_read_whatever_their_name_and_compression(tmp_path, name, compress):
    example = tfrecord._example()(features={"feature": {"x": {"int64_list": {"value": [7]}}}})
    body = example.SerializeToString()
    parts = struct.pack("<Q", len(body)), body
    record = b"".join(part + struct.pack("<I", tfrecord._checksum(part)) for part in parts)
    put(tmp_path, {name: compress(record * 2)})
    assert values_of(tmp_path) == values_of(tmp_path / name) == [7, 7]


def test_a_date_that_python_cannot_hold_is_refused_by_column(tmp_path):
    far = pa.array([1_608_800_000_000_000], pa.timestamp("ms"))
    table = pa.table({"about": pa.StructArray.from_arrays([far], ["at"]), "x": ["a.png"], "y": [0]})
    parquet.write_table(table, path := tmp_path / "a.parquet")
    named = {"image": {"size": 2, "columns": "about"}}
    for more in {}, {"image": {"size": 2}}, named, {"dtypes": {"about": "string"}}:
        with pytest.raises(JobError, match="column 'about'"):
            stats_of(train=path, label="y", **more)
    assert stats_of(train=path, label="y", exclude="about")["train"]["rows"] == 1
    with pytest.raises(JobError, match="column 'about' must hold text"):
        list(texts.cells(*expand([str(path)]), ["about"]))


# The cache


@pytest.mark.parametrize("where", ["under a file", "with no new files"])
def test_a_cache_that_cannot_be_written_names_its_variable(tmp_path, monkeypatch, where):
    if where == "under a file":
        monkeypatch.setenv("ORCH_CACHE", str(put(tmp_path, {"home": ""}) / "home/.cache"))
    else:
        os.symlink("/sys", tmp_path / "data")  # not even root can write there
        monkeypatch.setenv("ORCH_CACHE", str(tmp_path))
    with pytest.raises(OrchError, match="Set ORCH_CACHE"):
        cache.cached("entry", lambda folder: None, str)


# Object stores


@pytest.mark.slow
def test_folders_and_globs_read_the_same_in_an_object_store(delta, server, uri):
    store = open_store(uri := server.bypassed(uri))
    put(delta, {"data/a1.parquet": [5], "data/eval/held.parquet": [6]})
    put_deep_tables(delta / "deep")
    for path in filter(Path.is_file, delta.rglob("*")):
        store.write(str(path.relative_to(delta)), path.read_bytes())
    for name in "t", "t/k=c", "t/**/*.parquet", "data", "data/*.parquet", "d?ta/[a-z]?.parquet":
        assert rows_of(child(uri, name)) == rows_of(delta / name), name
    assert values_of(child(uri, "data/*.parquet")) == [5]
    assert values_of(child(uri, "deep")) == [1, 2, 3]
