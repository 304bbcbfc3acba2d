"""Sequence problems that read images and audio, that predict classes, and that are packed."""

import pytest
from click.testing import CliRunner

import orchestrator as orch
from orchestrator.api.dry_run import run_inline
from orchestrator.api.media_inputs import paths_in
from orchestrator.cli.decode import decode
from orchestrator.formats import inventory
from orchestrator.spec.media import Frames
from tests.support import agents, media, spelling
from tests.support.commands import events_of
from tests.support.inline import assert_close, weights_of


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    train = {"steps": 200, "batch_tokens": 384, "pack": True, "schedule": None}
    settings = media.mixed_job(folder, {"lr": 0.01, "width": 32, "dropout": 0}, train)
    return folder, run_inline(orch.Job(**settings), str(folder / "run"))


@pytest.mark.slow
def test_one_model_hears_held_out_tunes_and_saves_each_beside_its_output(learned):
    folder, run = learned
    done = run.decode(problem="hear", save_inputs=folder / "heard")
    assert done["metrics"]["token_error_rate"] < 0.1 and len(done["outputs"]) == 12
    texts = {
        path.read_bytes(): path.with_suffix(".txt").read_text()
        for path in folder.glob("tunes/*.wav")
    }
    heard = [
        texts[path.read_bytes()] + "\n" == path.with_suffix(".txt").read_text()
        for path in folder.glob("heard/*.wav")
    ]
    assert len(heard) == 12 and sum(heard) > 10


@pytest.mark.slow
def test_the_command_classifies_a_folder_of_images(learned, monkeypatch):
    folder, run = learned
    monkeypatch.chdir(folder)
    arguments = [run.output, "bars", "--problem", "see", "--save-inputs", "seen"]
    lines = CliRunner().invoke(decode, arguments, catch_exceptions=False).stdout.splitlines()
    assert len(lines) == 40
    assert all(line.split("/")[1] == line.split("\t")[1] for line in lines)
    assert (folder / "seen/01.png").read_bytes() == (folder / lines[0].split("\t")[0]).read_bytes()
    assert (folder / "seen/01.txt").read_text() == "at the bottom\n"


@pytest.mark.slow
def test_a_file_that_cannot_be_decoded_is_named(learned):
    folder, run = learned
    (folder / "cut.wav").write_bytes((folder / "tunes/00.wav").read_bytes()[:500])
    for given, problem, message in [
        (folder / "cut.wav", "hear", "cut.wav is bad audio: it is cut short"),
        (folder / "tunes", "see", "reads images, and .*tunes has none"),
        (["none.png"], "see", "can't read none.png"),
    ]:
        with pytest.raises(orch.JobError, match=message):
            run.decode(given, problem=problem)


@pytest.mark.slow
def test_a_converted_copy_of_a_sound_is_not_decoded_too(tmp_path):
    for name in "SA1.WAV", "SA1.WAV.wav", "SA2.WAV.wav":
        (tmp_path / name).write_bytes(b"RIFF")
    paths, _ = paths_in(str(tmp_path), Frames(), None)
    assert paths == [str(tmp_path / "SA1.WAV"), str(tmp_path / "SA2.WAV.wav")]


@pytest.mark.slow
def test_a_table_s_files_are_sent_checked_and_noticed_when_they_change(tmp_path):
    tunes = media.write_tunes(tmp_path / "tunes", 6)
    (tmp_path / "a.csv").write_text(
        "path,said\n" + "".join(f"tunes/0{n}.wav,x\n" for n in range(6))
    )
    problem = {
        "name": "p",
        "train": tmp_path / "a.csv",
        "source": "path",
        "target": "said",
        "audio": True,
    }
    job = orch.Job(
        model="lstm",
        hparams=spelling.TINY,
        problems=[problem],
        train={"steps": 2},
        checkpoint={"every": 1},
    )
    assert len(list(inventory.files_of(str(tmp_path / "a.csv"), job.spec, "."))) == 7
    run = run_inline(job, str(tmp_path / "run"))
    run.wait()
    media.write_wav(tunes / "03.wav", media.tone(500))
    with pytest.raises(orch.OrchError, match="names an image or audio file that has changed"):
        agents.go_on(run, 1, "train", steps=2)
    (tunes / "03.wav").write_bytes((tunes / "03.wav").read_bytes()[:100])
    with pytest.raises(
        orch.OrchError, match=r"a\.csv, row 4: column 'path' names .*03\.wav, .* cut short"
    ):
        run_inline(job, str(tmp_path / "cut")).wait()


@pytest.mark.slow
def test_packed_steps_have_the_losses_and_the_weights_of_unpacked_ones(tmp_path):
    train = {
        "steps": 5,
        "batch_tokens": 600,
        "schedule": None,
        "optimizer": {"name": "sgd", "lr": 0.3},
    }
    runs = [
        run_inline(
            orch.Job(**media.mixed_job(tmp_path, {"dropout": 0}, train | {"pack": pack})),
            str(tmp_path / str(pack)),
        )
        for pack in (False, 30)
    ]
    for plain, packed in zip(*(events_of(run, "step") for run in runs), strict=True):
        for name, value in plain["metrics"].items():
            assert "padding" in name or packed["metrics"][name] == pytest.approx(value, 1e-4)
    assert packed["metrics"]["padding"] < plain["metrics"]["padding"]
    assert_close(*map(weights_of, runs))


@pytest.mark.slow
def test_a_model_that_lets_packed_examples_meet_is_refused(tmp_path):
    job = orch.Job(**spelling.settings(train={"pack": True}, model=f"{spelling.__file__}:own"))
    with pytest.raises(orch.OrchError, match="other logits when it follows another"):
        run_inline(job, str(tmp_path)).wait()


SEE = {"name": "p", "train": "a", "source": "image", "target": "label", "image": {"size": 16}}


@pytest.mark.parametrize(
    "problems, message",
    [
        ([SEE | {"image": {"size": 20}}], "image.size must be a multiple"),
        ([SEE | {"image": {"size": 224}}], "makes 784 patches"),
        ([SEE | {"audio": True}], "either images or audio"),
        ([SEE, {"name": "q", "reverse": "p"}], "can only write text"),
        ([SEE, SEE | {"name": "q", "image": {"size": 16, "channels": 1}}], "one input for image"),
        ([SEE | {"image": None, "tokens": "classes"}], "only a target can be a class"),
    ],
)
def test_a_problem_that_cannot_work_is_refused(problems, message):
    with pytest.raises(orch.JobError, match=message):
        orch.Job(model="transformer", problems=problems, train={"steps": 1})
