"""Text formats: encodings, escapes, long integers, limits, and the spelling of a header."""

import codecs
import csv
import gzip
import json
import threading

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestrator as orch
from orchestrator.errors import JobError
from orchestrator.formats import cells, decoding, escapes, readers, texts
from orchestrator.formats.discovery import expand
from orchestrator.spec import jobfile
from tests.support.batches import taking, task_of, warnings_of
from workers.data.prepare import Preparer
from workers.seq.texts import TextSources

RUSSIAN = ["Москва", "Казань"]


def table_of(path, data=None, columns=None, encoding=None, run_format=2, **hints):
    if data is not None:
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    (file,) = expand([str(path)], encoding=encoding, run_format=run_format)
    return pa.concat_tables(readers.read(file, columns or readers.column_names(file), **hints))


def text_of(ending, names):
    """The Nth name is on line N + 1."""
    if ending == "csv":
        return "name,x\n" + "".join(f"{name},{0.37 * i:.2f}\n" for i, name in enumerate(names))
    return "\n" + "".join(f'{{"name": "{name}"}}\n' for name in names)


def stats_of(**data):
    return orch.Job(model=lambda: None, data=data, train={"steps": 1}).stats()


# Encodings


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("codec", "names"),
    [
        *((codec, ["Zoë", "😊", *RUSSIAN]) for codec in ["utf-16", "utf-16-be", "utf-32"]),
        ("cp1252", ["é"]),
        ("cp1252", ["été", "crème brûlée", "à côté", "«\xa0café\xa0»"] * 50),
        ("cp1252", ["Hämeenlinna", "pää", "þýðing", "Größe"] * 50),
        ("cp1252", ["5 €", "€€€", "21°C", "½", "“well…”"] * 50),
    ],
)
def test_unicode_and_western_text_need_no_setting(tmp_path, ending, codec, names):
    table = table_of(tmp_path / f"a.{ending}", text_of(ending, names).encode(codec))
    assert table["name"].to_pylist() == names


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
@pytest.mark.parametrize("ascii_rows", [0, 300, 3000])
@pytest.mark.parametrize(
    ("codec", "name"), [("cp1251", "Москва"), ("shift_jis", "東京都"), ("gbk", "北京")]
)
def test_another_encoding_is_refused_by_line_until_it_is_named(
    tmp_path, monkeypatch, ending, ascii_rows, codec, name
):
    monkeypatch.setattr(decoding, "HEAD_BYTES", 1 << 13)
    names, path = ["a"] * ascii_rows + [name], tmp_path / f"a.{ending}"
    with pytest.raises(JobError, match=rf"a.{ending}:{ascii_rows + 2}: .*data\.encoding"):
        table_of(path, text_of(ending, names).encode(codec))
    assert table_of(path, encoding=codec)["name"].to_pylist() == names


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("good", [1, 200])
def test_one_bad_byte_does_not_garble_utf8(tmp_path, ending, mark, good):
    data = mark + text_of(ending, ["Zoë"] * good + ["caf?", "b"]).encode().replace(b"?", b"\xe9")
    with pytest.raises(JobError, match=rf":{good + 2}: this line is not valid UTF-8: .*caf"):
        table_of(tmp_path / f"a.{ending}", data)


@pytest.mark.parametrize("size", range(1000, 1012))
def test_the_first_character_beyond_ascii_may_lie_anywhere(tmp_path, monkeypatch, size):
    monkeypatch.setattr(decoding, "HEAD_BYTES", size)
    table = table_of(tmp_path / "a.csv", "name\n" + "a\n" * 500 + "😊\n")
    assert table["name"][-1].as_py() == "😊"


def test_data_encoding_reaches_every_file_but_those_that_are_plainly_utf8(tmp_path):
    (tmp_path / "a.csv").write_bytes(text_of("csv", RUSSIAN).encode("cp1251"))
    (tmp_path / "b.csv").write_bytes(text_of("csv", RUSSIAN).encode())
    found = stats_of(train=tmp_path, label="name", encoding="cp1251")
    assert found["train"]["columns"]["name"]["classes"] == dict.fromkeys(RUSSIAN, 2)


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_a_guess_of_windows_1252_is_told_once_until_the_job_names_an_encoding(tmp_path, ending):
    for name, codec in ("a", "utf-8"), ("b", "cp1250"), ("c", "cp1250"):
        text = text_of(ending, ["Kraków", "Wrocław"])
        (tmp_path / f"{name}.{ending}").write_bytes(text.encode(codec))
    (warning,) = warnings_of(task_of(taking(name="string"), tmp_path, features=["name"]))
    assert f"b.{ending} is not UTF-8, so it is read as Windows-1252" in warning
    assert "'Wroc³aw', where cp1250 (Central European) gives 'Wrocław'" in warning
    assert stats_of(train=tmp_path)["train"]["notes"] == [warning]
    for encoding in "cp1250", "cp1252":
        assert "notes" not in stats_of(train=tmp_path, encoding=encoding)["train"]


def test_a_text_problem_is_told_of_that_guess_too(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("a\nPlzeň\n".encode("cp1250"))
    problem = {"name": "p", "train": path}
    spec = orch.Job(model="transformer", problems=[problem], train={"steps": 1}).spec
    (library := TextSources(Preparer(None, "", lambda _: None), 0)).train(spec.problems[0])
    (warning,) = library.stamps[str(path)]["warnings"]
    assert "'Plzeò'" in warning


def test_plain_text_takes_an_encoding_too(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("\n".join(["a", *RUSSIAN]).encode("cp1251"))
    with pytest.raises(JobError, match=r"a.txt:2: .*data\.encoding"):
        list(texts.lines(*texts.files([str(path)], [])))
    assert list(texts.lines(*texts.files([str(path)], [], "cp1251"))) == ["a", *RUSSIAN]


def test_a_job_file_in_another_encoding_is_refused_only_where_that_matters(tmp_path):
    (path := tmp_path / "job.yaml").write_bytes(f"seed: 1  # {RUSSIAN[0]}\n".encode("cp1251"))
    assert jobfile.read(path).values == {"seed": 1}
    path.write_bytes(f"seed: 1\nname: {RUSSIAN[0]}\n".encode("cp1251"))
    with pytest.raises(JobError, match=r"job.yaml:2: .*Save it as UTF-8"):
        jobfile.read(path)


def test_a_text_problem_takes_data_encoding(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(text_of("csv", RUSSIAN).encode("cp1251"))
    problem = {"name": "p", "train": path, "target": "Name"}
    job = {"model": "transformer", "problems": [problem], "train": {"steps": 1}}
    with pytest.raises(JobError, match=r"a.csv:2: .*data\.encoding"):
        orch.Job(**job).validate()
    (named := orch.Job(**job, data={"encoding": "cp1251"})).validate()
    library = TextSources(Preparer(None, "", lambda _: None), 0, named.spec.data.encoding)
    assert list(library.train(named.spec.problems[0]).side("target")) == [RUSSIAN]


# Spark's escapes


def as_spark_writes(cell):
    if not set(cell) & set('",\n'):
        return cell
    return '"' + cell.replace("\\", "\\\\").replace('"', '\\"') + '"'


CELLS = st.lists(st.text('a"\\,\n', max_size=6).map("<{}>".format), min_size=1, max_size=5)


@given(CELLS, st.integers(1, 20))
def test_backslashes_are_rewritten_however_the_file_is_cut(cells, size):
    data, rewrite = ",".join(map(as_spark_writes, cells)).encode(), escapes.Rewriter()
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    assert list(csv.reader([b"".join(map(rewrite, [*pieces, b""])).decode()])) == [cells]


@pytest.mark.parametrize("plain_rows", [0, 3000])
@pytest.mark.parametrize("note", ['a 5" nail, "new"', '5", 6', '"', 'C:\\a,"b"\\', 'a\n"b"'])
def test_a_csv_from_spark_is_read_as_it_was_meant(tmp_path, monkeypatch, plain_rows, note):
    monkeypatch.setattr(decoding, "HEAD_BYTES", 1 << 12)
    notes = ["C:\\dir"] * plain_rows + [note] * 4 + ["C:\\dir\\"]
    text = "x,note,y\n" + "".join(f"1,{as_spark_writes(each)},2\n" for each in notes)
    assert table_of(tmp_path / "a.csv", text)["note"].to_pylist() == notes


@pytest.mark.parametrize("note", ["C:\\dir\\", json.dumps({"a": 'say "hi"'}), "\\\\host\\"])
def test_a_backslash_in_a_standard_csv_is_only_a_backslash(tmp_path, note):
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([("note", "y"), *[(note, 1)] * 2])
    assert table_of(path)["note"].to_pylist() == [note] * 2


def test_no_thread_of_arrow_runs_python_which_would_abort_at_exit(tmp_path, monkeypatch):
    threads, rewrite = set(), escapes.Rewriter.__call__

    def record(rewriter, piece):
        threads.add(threading.get_ident())
        return rewrite(rewriter, piece)

    monkeypatch.setattr(escapes.Rewriter, "__call__", record)
    text = 'a,b\n1,"caf\xe9 \\"x\\", y"\n'
    assert table_of(tmp_path / "a.csv", text.encode("cp1252"))["b"].to_pylist() == ['café "x", y']
    assert threads == {threading.get_ident()}


# Integers


def column_of(tmp_path, ending, values, **options):
    if ending == "csv":
        text = "id,y\n" + "".join(f"{'' if value is None else value},1\n" for value in values)
    else:
        text = "".join(json.dumps({"id": value}) + "\n" for value in values)
    return table_of(tmp_path / f"a.{ending}", text, **options)["id"]


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([2**63 - 1, None, -(2**63), 10**18 + 1], pa.int64()),
        ([7, None, 2**63 + 1, 2**64 - 1], pa.uint64()),
        ([0.5, 2.0**64], pa.float64()),
    ],
)
def test_64_bit_integers_are_exact(tmp_path, ending, values, kind):
    column = column_of(tmp_path, ending, values)
    assert (column.type, column.to_pylist()) == (kind, values)


def test_unsigned_ids_in_lists_are_exact(tmp_path):
    values = [[1, 2**64 - 1], [], None, [2**63 + 1]]
    assert column_of(tmp_path, "jsonl", values).to_pylist() == values


@pytest.mark.parametrize(
    ("ending", "place", "values"),
    [
        ("csv", "a.csv, row 2", [2**63, 2**64]),
        ("csv", "a.csv, row 2", [1, -(2**63) - 1]),
        ("csv", "a.csv, row 2", [-1, 2**63]),
        ("jsonl", "a.jsonl:2", [-1, 2**63]),
    ],
)
def test_integers_that_no_type_holds_are_refused_with_fixes(tmp_path, ending, place, values):
    with pytest.raises(JobError, match=f"{place}: column 'id' holds {values[1]}.*data.dtypes"):
        column_of(tmp_path, ending, values)
    rounded = column_of(tmp_path, ending, values, dtypes={"id": "float"})
    assert rounded.to_pylist() == list(map(float, values))
    assert column_of(tmp_path, ending, values, as_text=["id"]).to_pylist() == list(map(str, values))


def test_a_json_integer_of_over_64_bits_is_refused_by_line(tmp_path):
    with pytest.raises(JobError, match=f"a.jsonl:2: column 'id' holds {2**64}"):
        column_of(tmp_path, "jsonl", [1, 2**64])


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_one_float_does_not_round_a_column_that_is_declared_whole(tmp_path, ending):
    column = column_of(tmp_path, ending, [1.0, 2**53 + 1], dtypes={"id": "int"})
    assert column.to_pylist() == ["1.0", str(2**53 + 1)]


def test_json_text_that_looks_like_a_date_stays_as_written(tmp_path):
    days = ["2024-01-02", "2024-01-02T03:04:05Z"]
    assert column_of(tmp_path, "jsonl", days, as_text=["id"]).to_pylist() == days


def test_a_json_key_that_first_comes_late_is_not_dropped_silently(tmp_path):
    warnings = []
    table_of(tmp_path / "a.jsonl", '{"x": 1}\n' * 9000 + '{"x": 1, "k": 2}', warn=warnings.append)
    assert len(warnings) == 1 and "no key 'k'" in warnings[0]


def test_format_1_keeps_its_misreadings(tmp_path):
    for ending in "csv", "jsonl":
        assert column_of(tmp_path, ending, [2**63 + 1], run_format=1).to_pylist() == [2.0**63]
    garbled = table_of(tmp_path / "a.csv", f"a\n{RUSSIAN[0]}".encode("cp1251"), run_format=1)
    assert garbled["a"].to_pylist() == ["Ìîñêâà"]
    mangled = table_of(tmp_path / "a.csv", 'a,b\n"say \\"hi\\"",1\n', run_format=1)
    assert mangled["a"].to_pylist() == ['say \\hi\\""']


# Columns that are read together


@pytest.mark.parametrize("stack_cells", [1, 6, 1000])
def test_each_column_keeps_its_own_type_and_values(tmp_path, monkeypatch, stack_cells):
    monkeypatch.setattr(cells, "_STACK_CELLS", stack_cells)
    columns = {
        "small": (["1", "NA", "-3"], pa.int64(), [1, None, -3]),
        "point": (["1", "2.5", ""], pa.float64(), [1, 2.5, None]),
        "comma": (["1", " 2,5 ", "1 000"], pa.float64(), [1, 2.5, 1000]),
        "grouped": (["1,234.5", "2", "3"], pa.float64(), [1234.5, 2, 3]),
        "unsigned": (["1", "+2", str(2**63)], pa.uint64(), [1, 2, 2**63]),
        "flag": (["true", "", "FALSE"], pa.bool_(), [True, None, False]),
        "word": (["1", "NA", "x"], pa.string(), ["1", None, "x"]),
        "code": (["007", "NA", ""], pa.string(), ["007", "NA", None]),
        "exact": (["1.5", "2", str(10**16)], pa.string(), ["1.5", "2", str(10**16)]),
        "rounded": (["1.5", "2", str(10**16)], pa.float64(), [1.5, 2, 1e16]),
        "last": (["4", "5", "6"], pa.int64(), [4, 5, 6]),
    }
    rows = zip(*([name, *written] for name, (written, _, _) in columns.items()), strict=True)
    text = "\n".join(map(";".join, rows))
    table = table_of(tmp_path / "a.csv", text, as_text=["code"], dtypes={"exact": "int"})
    for name, (_, kind, values) in columns.items():
        assert (table[name].type, table[name].to_pylist()) == (kind, values)


def test_a_late_cell_changes_the_type_of_its_own_column_only(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "CHUNK_BYTES", 64)
    text = "a,b,c,d\n" + "1,2,3,4\n" * 30 + "1,2.5,007,4\n"
    table = table_of(tmp_path / "a.csv", text, as_ids=True)
    assert table["a"].num_chunks > 1
    assert table.schema.types == [pa.int64(), pa.float64(), pa.string(), pa.int64()]


def test_a_row_is_dropped_only_if_its_unread_cells_are_blank_too(tmp_path):
    text = "a,b,c\n1,2,3\n , ,\n,,4\n,5,\n,,\n"
    assert table_of(tmp_path / "a.csv", text, columns=["b"])["b"].to_pylist() == [2, None, 5]


# Limits


def test_a_line_of_gigabytes_is_refused_before_it_is_read(tmp_path):
    start, filling = gzip.compress(b'{"x": "a"}\n{"x": "'), gzip.compress(b"a" * (1 << 22))
    with pytest.raises(JobError, match=r"a.jsonl.gz:2: a line is limited to 67,108,864"):
        table_of(tmp_path / "a.jsonl.gz", start + filling * 512)


@pytest.mark.parametrize("text", ['[{"x": 1}, {"x": 2}]', '[\n{"x": 1}\n]', '{"x": {"0": 1}}'])
def test_json_that_is_not_in_lines_gets_the_way_to_save_it(tmp_path, text):
    with pytest.raises(JobError, match="lines=True"):
        table_of(tmp_path / "a.json", text)


# Headers


@pytest.mark.parametrize("spelling", ["Body Mass", "BODY_MASS", "bodyMass", "body-mass"])
def test_a_header_may_spell_a_name_in_its_own_way(tmp_path, spelling):
    (tmp_path / "a.csv").write_text(f"{spelling},Code,Y\n2,007,0\n")
    (tmp_path / "b.csv").write_text("y,CODE,body_mass\n1,7,4\n")
    found = stats_of(train=tmp_path, label="y", normalize=["body_mass"], dtypes={"code": "string"})
    columns = found["train"]["columns"]
    assert list(columns) == ["body_mass", "code", "y"]
    assert (columns["body_mass"]["mean"], columns["code"]["distinct"]) == (3, 2)


@pytest.mark.parametrize(
    ("header", "features", "message"),
    [
        ("Body Mass,BODY_MASS", ["body_mass"], "name one exactly: 'Body Mass', 'BODY_MASS'"),
        ("x_1_1,z", ["x_11"], "no column 'x_11'"),
        ("X,z", ["X", "x"], "no column 'x'"),
    ],
)
def test_a_header_is_not_matched_where_there_is_doubt(tmp_path, header, features, message):
    (tmp_path / "a.csv").write_text(f"{header},y\n1,2,0\n")
    with pytest.raises(JobError, match=message):
        stats_of(train=tmp_path / "a.csv", label="y", features=features)
