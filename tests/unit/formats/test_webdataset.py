"""Tar shards."""

import json
import subprocess

import pytest

from orchestrator.errors import JobError
from orchestrator.formats import readers
from orchestrator.formats.discovery import expand
from tests.support.streams import picture, write_tar


def read(source):
    (file,) = expand([str(source)])
    (table,) = readers.read(file, readers.column_names(file))
    return table.to_pydict()


def test_files_with_one_stem_are_a_row(tmp_path):
    files = {
        "a/1.jpg": b"one",
        "a/._1.jpg": b"what macOS adds",
        "a/1.cls": b"3\n",
        "a/1.seg.png": b"mask",
        "a/1.json": json.dumps({"width": 4, "tags": ["x"]}).encode(),
        "a/2.PNG": b"two",
        "a/2.cls": b"5",
        "a/2.txt": "été".encode(),
    }
    assert read(write_tar(tmp_path / "0.tar", files)) == {
        "__key__": ["a/1", "a/2"],
        "cls": [3, 5],
        "jpg": [b"one", b"two"],
        "json.tags": [["x"], None],
        "json.width": [4, None],
        "seg.png": [b"mask", None],
        "txt": [None, "été"],
    }


@pytest.mark.parametrize("options", ["--format=gnu", "--format=pax", "--gzip"])
def test_what_gnu_tar_writes_is_read(tmp_path, options):
    (folder := tmp_path / ("long name " * 12)).mkdir()
    for number in range(3):
        (folder / f"{number}.cls").write_text(str(number))
        (folder / f"{number}.png").write_bytes(picture(number))
    command = ["tar", "--sort=name", options, "-cf", "0.tar", folder.name]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert read(tmp_path / "0.tar")["cls"] == [0, 1, 2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"1.jpg": b"", "2.jpg": b"", "1.cls": b"0"}, "'1' lie apart.*--sort=name"),
        ({"1.cls": b"cat"}, r"1\.cls is not a \.cls file"),
        ({"README": b""}, "no files with names like"),
    ],
)
def test_an_archive_that_is_no_shard_is_refused(tmp_path, files, message):
    with pytest.raises(JobError, match=rf"can't read .*0\.tar as tar: .*{message}"):
        read(write_tar(tmp_path / "0.tar", files))


@pytest.mark.parametrize("tail", [b"", b"x" * 2048], ids=["cut", "overwritten"])
def test_a_lost_header_is_not_taken_for_the_end(tmp_path, tail):
    path = write_tar(tmp_path / "0.tar", {"1.cls": b"1", "2.cls": b"2"})
    path.write_bytes(path.read_bytes()[:1024] + tail)
    with pytest.raises(JobError, match="damaged or cut short"):
        read(path)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a-0.tar", "a-1.tar", "sizes.json"], ["a-0.tar", "a-1.tar"]),
        (["rows.csv", "a-0.tar", "a-1.tar"], ["rows.csv"]),
        (["rows.json", "download.tar.gz"], ["rows.json"]),
    ],
)
def test_in_a_folder_a_tar_counts_only_if_it_is_the_data(tmp_path, names, expected):
    for name in names:
        (tmp_path / name).touch()
    assert [file.name for file in expand([str(tmp_path)])] == [str(tmp_path / n) for n in expected]


def test_a_range_in_braces_is_not_taken_for_a_misspelt_shard(tmp_path):
    (tmp_path / "s-002.tar").touch()
    with pytest.raises(JobError, match=r"Write a glob instead: .*/s-\*\.tar"):
        expand([f"{tmp_path}/s-{{000..002}}.tar"])
