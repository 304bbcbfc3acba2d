"""libsvm files and SciPy's matrices, as columns of indices and of values."""

import bz2

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from orchestrator.errors import JobError
from orchestrator.formats import readers
from orchestrator.formats.discovery import expand
from orchestrator.formats.in_memory import to_table

NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
ROWS = st.lists(st.tuples(NUMBERS, st.dictionaries(st.integers(0, 10**9 - 1), NUMBERS)), min_size=1)
MATRIX = np.array([[0, 2.5, 0, 1], [0, 0, 0, 0], [7, 0, 0, 0]])


def rows_of(path, **options):
    (file,) = expand([str(path)], **options)
    return pa.concat_tables(readers.read(file, readers.column_names(file))).to_pydict()


@given(ROWS, st.sampled_from([" ", "\t", "  "]), st.sampled_from(["\n", "\r\n", " # note\n\n"]))
def test_any_rows_come_back_as_they_were_written(tmp_path_factory, rows, gap, end):
    path = tmp_path_factory.getbasetemp() / "rows.libsvm"
    lines = (gap.join([repr(y), *(f"{i}:{v!r}" for i, v in x.items())]) + end for y, x in rows)
    path.write_text("".join(lines), newline="")
    assert rows_of(path) == {
        "label": [label for label, _ in rows],
        "indices": [list(pairs) for _, pairs in rows],
        "values": [list(pairs.values()) for _, pairs in rows],
    }


def test_a_file_is_known_by_its_lines_whatever_its_name(tmp_path):
    text = b"# made by hand\n+1 qid:7 3:1 11:.5 \n-1 qid:7\n"
    (tmp_path / "a9a.t").write_bytes(text)
    (tmp_path / "rcv1_train.binary.bz2").write_bytes(bz2.compress(text))
    wanted = {"label": [1, -1], "qid": [7, 7], "indices": [[3, 11], []], "values": [[1, 0.5], []]}
    assert rows_of(tmp_path / "a9a.t") == rows_of(tmp_path / "rcv1_train.binary.bz2") == wanted


@pytest.mark.parametrize(
    "line, message",
    [
        ("1 2:0,5", "'2:0,5' should be an index"),
        ("1 2:", "'2:' should be an index"),
        ("1 -2:1", "'-2:1' should be an index"),
        ("1 2:nan", "'2:nan' should be an index"),
        ("1,3 2:1", "a line should start with one number"),
        ("2:1 3:1", "a line should start with one number"),
        ("1 5:1 2:1 5:2", "the index 5 comes twice"),
        ("1 qid:3 2:1", "either every line has a qid"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "a.svm").write_text(f"0 1:1\n\n{line}\n")
    with pytest.raises(JobError, match=f"a.svm:3: {message}"):
        rows_of(tmp_path / "a.svm")


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_a_matrix_is_the_same_in_a_dict_and_in_its_file(tmp_path, kind):
    wanted = {"indices": [[1, 3], [], [0]], "values": [[2.5, 1], [], [7]]}
    sparse.save_npz(tmp_path / "x.npz", kind(MATRIX))
    assert rows_of(tmp_path / "x.npz") == wanted
    table = to_table({"x": kind(MATRIX), "y": [0, 1, 0]}, "the table")
    assert table.to_pydict() == {f"x_{k}": v for k, v in wanted.items()} | {"y": [0, 1, 0]}
    np.savez(tmp_path / "xy.npz", **np.load(tmp_path / "x.npz"), y=[0, 1, 0])
    assert rows_of(tmp_path / "xy.npz") == wanted | {"y": [0, 1, 0]}


def test_columns_that_are_named_like_a_matrix_s_arrays_stay_columns(tmp_path):
    columns = {"format": [1], "shape": [2], "data": [3], "label": [4]}
    np.savez(tmp_path / "a.npz", **columns)
    assert rows_of(tmp_path / "a.npz") == columns
    np.savez(tmp_path / "b.npz", **columns, row=[5])
    assert rows_of(tmp_path / "b.npz", run_format=1) == columns | {"row": [5]}
