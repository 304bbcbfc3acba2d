"""COCO's annotation files, and LMDB databases of images."""

import copy
import io
import json
import pickle

import lmdb
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from orchestrator.errors import JobError
from orchestrator.formats import readers
from orchestrator.formats.discovery import expand

COCO = {
    "info": {"year": 2017},
    "images": [
        {"id": 9, "file_name": "nine.jpg", "width": 200, "height": 100},
        {"id": 4, "file_name": "four.jpg", "width": 50, "height": 50},
    ],
    "annotations": [
        {"id": 1, "image_id": 9, "category_id": 18, "bbox": [50, 25, 100, 50], "iscrowd": 0,
         "segmentation": [[1, 2, 3, 4, 5, 6]]},
        {"id": 2, "image_id": 9, "category_id": 1, "bbox": [0, 0, 200.4, 12.5], "iscrowd": 1,
         "segmentation": {"counts": [3, 4], "size": [100, 200]}},
    ],
    "categories": [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}],
}  # fmt: skip
PIXELS = np.arange(18, dtype="uint8").reshape(2, 3, 3)


def rows_of(path):
    (file,) = expand([str(path)])
    return pa.concat_tables(readers.read(file, readers.column_names(file))).to_pydict()


def coco_file(folder, whole, images="val2017", **options):
    for path in folder / images / "nine.jpg", folder / "annotations/instances_val2017.json":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(whole, **options))
    return path


@pytest.mark.parametrize("images, indent", [("val2017", None), ("images/val2017", 2)])
def test_each_image_has_its_boxes_classes_and_crowds(tmp_path, images, indent):
    assert rows_of(coco_file(tmp_path, COCO, images, indent=indent)) == {
        "image": [f"../{images}/nine.jpg", f"../{images}/four.jpg"],
        "image_id": [9, 4],
        "width": [200, 50],
        "height": [100, 50],
        "boxes": [[[0.25, 0.25, 0.75, 0.75], [0, 0, 1, 0.125]], []],
        "classes": [["dog", "person"], []],
        "category_ids": [[18, 1], []],
        "crowds": [[0, 1], []],
    }


def test_each_caption_is_a_row(tmp_path):
    texts = [(4, "A cat.\n"), (9, "A dog."), (4, "A pet.")]
    captions = [{"image_id": image, "caption": text} for image, text in texts]
    rows = rows_of(coco_file(tmp_path, {"images": COCO["images"], "annotations": captions}))
    assert (rows["image_id"], rows["caption"]) == ([9, 4, 4], ["A dog.", "A cat.", "A pet."])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"bbox": [150, 0, 52, 10]}, "has the box .* outside its image nine.jpg, of 200 x 100"),
        ({"bbox": [10, 20, 5, -5]}, "has the box .* is negative"),
        ({"bbox": [1, 2, 3]}, r"has the box \[1, 2, 3\], not"),
        ({"bbox": None}, 'has no "bbox"'),
        ({"image_id": 5}, 'is of the image 5, which is not in "images"'),
        ({"category_id": 2}, "has the category 2, which is not in"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, change, message):
    whole = copy.deepcopy(COCO)
    whole["annotations"][1] |= change
    with pytest.raises(JobError, match=f"val2017.json: the annotation with id 2 {message}"):
        rows_of(coco_file(tmp_path, whole))


def test_json_lines_with_the_same_keys_are_still_json_lines(tmp_path):
    row = json.dumps({"images": [{"file_name": "a.jpg"}], "n": 1})
    (tmp_path / "rows.json").write_text(f"{row}\n{row}\n")
    assert rows_of(tmp_path / "rows.json")["n"] == [1, 1]


def png():
    Image.fromarray(PIXELS).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def datum(data, label, shape=(3, 2, 3), encoded=False):
    """Caffe's message, in protobuf's wire format."""
    sizes = b"\x08%c\x10%c\x18%c" % shape
    return sizes + b"\x22%c" % len(data) + data + b"\x28%c" % label + b"\x38\x01" * encoded


def database(path, records, subdir=True):
    with lmdb.open(str(path), subdir=subdir) as opened, opened.begin(write=True) as writing:
        for key, value in records.items():
            writing.put(key, value)
    return path


@pytest.mark.parametrize(
    "records, labels",
    [
        ({b"0": datum(PIXELS.transpose(2, 0, 1)[::-1].tobytes(), 0)}, [0]),
        ({b"0_a.png": datum(png(), 7, (0, 0, 0), encoded=True)}, [7]),
        ({b"\xff\x00": png()}, None),
        ({b"num-samples": b"1", b"image-000000001": png(), b"label-000000001": b"007"}, ["007"]),
    ],
)
def test_each_layout_gives_the_image_and_its_label(tmp_path, records, labels):
    for path in database(tmp_path / "db", records), database(tmp_path / "a.lmdb", records, False):
        rows = rows_of(path)
        assert np.array_equal(Image.open(io.BytesIO(rows["image"][0])), PIXELS)
        assert rows.get("label") == labels


@pytest.mark.parametrize(
    "records, message",
    [
        ({b"k": pickle.dumps([1])}, "the record 'k' is a pickle"),
        ({b"a": png(), b"k": b"words"}, "the record 'k' is neither an image"),
        ({b"k": datum(b"12345", 1)}, "the record 'k' has 5 bytes"),
        ({b"num-samples": b"1", b"image-000000001": png()}, "'label-000000001' is missing"),
        ({}, "has no records"),
    ],
)
def test_a_bad_record_is_named(tmp_path, records, message):
    with pytest.raises(JobError, match=message):
        rows_of(database(tmp_path / "db", records))


def test_a_database_that_is_cut_short_is_refused_and_kills_nothing(tmp_path):
    path = (
        database(tmp_path / "db", {b"%d" % n: png() + bytes(5000) for n in range(9)}) / "data.mdb"
    )
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(JobError, match=r"can't read .*data\.mdb as lmdb"):
        rows_of(path.parent)
