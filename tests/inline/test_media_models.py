"""ShuffleNet and the wide model; and audio, COCO and sparse rows as a model's batches."""

import json

import keras
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from scipy import sparse

import orchestrator as orch
from orchestrator.formats import audio
from orchestrator.spec.built_in import ENTRIES
from orchestrator.spec.media import AudioFormat
from tests.support import media
from tests.support.batches import given, taking, task_of
from tests.support.commands import events_of
from tests.support.inline import weights_of
from tests.unit.formats.test_image_sets import COCO
from workers.data.summary import Summary
from workers.models import shufflenet


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, count",  # v1's are pytorchcv's, and v2's torchvision's, for 1,000 classes
    [
        ("shufflenet_v1", 1_865_728),
        ("shufflenet_v1_g8", 2_434_768),
        ("shufflenet_v2_x0_5", 1_366_792),
        ("shufflenet_v2", 2_278_604),
        ("shufflenet_v2_x1_5", 3_503_624),
    ],
)
def test_shufflenets_have_their_published_numbers_of_parameters(name, count):
    (entry,) = (each for each in ENTRIES if each.name == name)
    rows = {"x": np.zeros((1, 224, 224, 3)), "y": np.zeros(1, int)}
    data = Summary(1, rows, {"y": list(range(1000))}, features=["x"], labels=["y"], example=rows)
    model = shufflenet.build(entry.target, data)
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == count
    pool = next(x for x in model.layers if isinstance(x, keras.layers.GlobalAveragePooling2D))
    assert pool.input.shape[1:3] == (7, 7)


def test_groups_keep_to_their_channels_and_a_shuffle_interleaves_them():
    x = keras.Input((1, 1, 6))
    model = keras.Model(x, [shufflenet.grouped(x, 3, 3, "ones"), shufflenet.shuffled(x, 2)])
    grouped, shuffled = model(np.arange(6.0).reshape(1, 1, 1, 6))
    assert np.ravel(grouped).tolist() == [0 + 1, 2 + 3, 4 + 5]
    assert np.ravel(shuffled).tolist() == [0, 3, 1, 4, 2, 5]


@pytest.mark.slow
def test_a_shufflenet_takes_labels_of_text_and_reports_top5_accuracy(train):
    draws = np.random.default_rng(0)
    rows = {"x": draws.normal(size=(40, 8, 8, 3)), "y": [f"class {n % 9}" for n in range(40)]}
    hparams = {"filters": [36], "blocks": [2], "small_images": True}
    run = train(
        "shufflenet", {"train": rows, "eval": rows}, hparams_set="shufflenet_v1", hparams=hparams
    )
    ranks = np.argsort(-run.wait().load_model()(rows["x"]).numpy(), 1)
    in_top5 = (ranks[:, :5] == np.arange(40)[:, None] % 9).any(1)
    assert run.wait().metrics["eval"]["top5_accuracy"] == pytest.approx(in_top5.mean())


@pytest.mark.slow
@pytest.mark.parametrize("ps", [None, {"shards": 2}])
def test_a_wide_model_is_the_softmax_regression_of_the_dense_matrix(train, tmp_path, ps):
    draws = np.random.default_rng(0)
    dense = draws.normal(size=(40, 30)) * (draws.random((40, 30)) < 0.1)
    signs = np.where(dense.sum(1) > 0, 1, -1)
    lines = [
        " ".join([f"{sign:+}", *(f"{i}:{row[i]}" for i in np.flatnonzero(row))])
        for row, sign in zip(dense, signs, strict=True)
    ]
    (tmp_path / "train").write_text("\n".join(lines))
    (tmp_path / "test").write_text("\n".join(f"{line} 99:5" for line in lines))  # a new index
    data = {"train": tmp_path / "train", "eval": tmp_path / "test", "label": "label"}
    if ps:
        data = {"train": (rows := {"x": sparse.csr_array(dense), "y": signs}), "eval": rows}
    section = {"optimizer": {"name": "sgd", "lr": 0.5}, "batch_size": 40, "steps": 5}
    run = train("wide_and_deep", data, section, hparams_set="wide", ps=ps)

    kernel, one_hot = np.zeros((30, 2)), np.eye(2)[(signs + 1) // 2]
    for _ in range(6):
        chances = np.exp(dense @ kernel) / np.exp(dense @ kernel).sum(1, keepdims=True)
        wanted, kernel = kernel, kernel - 0.5 * dense.T @ (chances - one_hot) / 40
    np.testing.assert_allclose(weights_of(run)[0], wanted, atol=1e-5)
    loss = -np.log(chances[one_hot == 1]).mean()
    assert run.wait().metrics["eval"]["loss"] == pytest.approx(loss, 1e-4)
    assert not events_of(run, "warning")


def sparse_product():
    inputs = {name: keras.Input((None,), name=name) for name in ("indices", "values")}
    model = keras.Model(inputs, keras.ops.sum(inputs["values"] * inputs["indices"], 1))
    model.compile("sgd", "binary_crossentropy")
    return model


def test_a_binary_loss_gets_libsvm_s_signs_as_classes_and_a_qid_is_no_feature(tmp_path):
    (path := tmp_path / "a.svm").write_text("-1 qid:5 1:1\n+1 qid:5 1:1 2:1\n")
    task = task_of(sparse_product, path, label="label")
    assert given(task)[1].tolist() == [0, 1]
    assert "the binary loss gets each -1 as 0" in "".join(task._data.warnings())
    assert "qid" not in task._data.summary.sample
    with pytest.raises(orch.JobError, match="of a fixed shape"):
        task_of(sparse_product, path, label="label", normalize=True)


def test_a_run_of_format_1_keeps_its_signs_beside_lists_that_look_sparse():
    rows = {"indices": [[1], [1, 2]], "values": [[1.0], [1.0, 1.0]], "y": [-1, 1]}
    task = task_of(sparse_product, rows, label="y", setup={"run_format": 1})
    assert given(task)[1].tolist() == [-1, 1]


@pytest.mark.parametrize("label", [-1, 3])
def test_a_built_in_model_names_an_evaluation_label_that_is_none_of_its_classes(
    train, tmp_path, label
):
    (tmp_path / "train.csv").write_text("x,y\n1,0\n2,1\n3,2\n")
    (tmp_path / "eval.csv").write_text(f"x,y\n1,0\n2,{label}\n")
    data = {"train": tmp_path / "train.csv", "eval": tmp_path / "eval.csv"}
    with pytest.raises(orch.JobError, match=f"eval.csv, row 2, holds {label}.* from 0 to 2"):
        train("mlp", data).wait()


def test_a_wide_model_refuses_a_stream_whose_largest_index_it_cannot_know(train, tmp_path):
    rows = {"indices": [[1], [2, 3]] * 20, "values": [[1.0], [1.0, 2.0]] * 20, "y": [0, 1] * 20}
    parquet.write_table(pa.table(rows), tmp_path / "a.parquet")
    with pytest.raises(orch.JobError, match="needs the largest index"):
        train("wide_and_deep", {"train": tmp_path / "a.parquet", "stream": True}).wait()


def test_audio_reaches_a_model_padded_and_masked_and_a_cut_file_is_named(tmp_path):
    paths = sorted(media.write_tunes(tmp_path, 5).glob("*.wav"))
    build = taking(audio=("float32", (None, 6)), audio_mask=("bool", (None,)))
    inputs, _, _ = given(task_of(build, tmp_path, audio={"mels": 6}, features="audio"))
    for path, padded, mask in zip(paths, inputs["audio"], inputs["audio_mask"], strict=True):
        assert np.array_equal(padded[mask], audio.decoded(path.read_bytes(), AudioFormat(mels=6)))
    assert not inputs["audio_mask"].all()
    paths[2].write_bytes(paths[2].read_bytes()[:-2])
    with pytest.raises(orch.JobError, match=r"row 3: column 'audio' names .*02\.wav, .* cut short"):
        task_of(build, tmp_path, audio={"mels": 6})


def test_coco_s_boxes_are_padded_even_where_a_shard_has_none_and_stats_count_classes(tmp_path):
    for name in "nine.jpg", "four.jpg":
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    whole = COCO | {"categories": [*COCO["categories"], {"id": 2, "name": "cat"}]}
    (path := tmp_path / "_annotations.coco.json").write_text(json.dumps(whole))
    build = taking(image=("float32", (2, 2, 3)), boxes=("float32", (None, 4)))
    inputs, _, _ = given(task_of(build, path, batch_size=2, shards=2, image={"size": 2}))
    assert inputs["boxes"].tolist() == [[[0.25, 0.25, 0.75, 0.75], [0, 0, 1, 0.125]], [[0] * 4] * 2]
    data = {"train": path, "features": "image", "label": "boxes"}
    stats = orch.Job(model="mlp", data=data, train={"steps": 1}).stats()
    assert stats["train"]["columns"]["classes"]["classes"] == {"cat": 0, "dog": 1, "person": 1}
