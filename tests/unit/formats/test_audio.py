"""Audio files, their features, and folders of them with transcripts."""

import io
import struct

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats import audio, media, readers
from orchestrator.formats.discovery import expand
from orchestrator.spec.data import Data
from orchestrator.spec.media import AudioFormat, Frames, Patches
from tests.support.media import tone, write_wav


def saved(samples, kind, rate=16_000, subtype=None):
    kind, endian = ("WAV", "BIG") if kind == "RIFX" else (kind, None)
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, endian, kind)
    return file.getvalue()


def rows_of(folder):
    (file,) = expand([str(folder)])
    return pa.concat_tables(readers.read(file, readers.column_names(file))).to_pydict()


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 48_000])
def test_any_rate_gives_the_same_tone_and_channels_are_averaged(tmp_path, rate):
    left = tone(440, 0.5, rate)
    data = write_wav(tmp_path / "a.wav", np.stack([left, 0 * left], 1), rate).read_bytes()
    samples = audio.samples_of(data, 16_000)
    assert len(samples) == 8000
    np.testing.assert_allclose(samples[200:-200], tone(440, 0.5)[200:-200] / 2, atol=1e-3)


def test_resampling_removes_what_the_new_rate_cannot_hold():
    samples = audio.samples_of(saved(tone(11_000, 0.5, 44_100), "WAV", 44_100), 16_000)
    assert np.abs(samples[200:-200]).max() < 1e-3


@pytest.mark.parametrize(
    "kind, subtype", [("FLAC", None), ("NIST", None), ("WAV", "PCM_24"), ("WAVEX", "FLOAT")]
)
def test_each_container_gives_the_same_samples(kind, subtype):
    samples = audio.samples_of(saved(tone(440), kind, subtype=subtype), 16_000)
    np.testing.assert_allclose(samples, tone(440), atol=1e-4)


def test_a_codec_that_cannot_seek_is_read():
    assert len(audio.samples_of(saved(tone(440, 0.2), "WAV", subtype="GSM610"), 16_000)) >= 3200


def test_log_mel_features_equal_tensorflows():
    samples = np.random.default_rng(0).normal(0, 0.1, 4000) + tone(700, 0.25)
    power = np.abs(tf.signal.stft(samples, 400, 160, 512)) ** 2
    bands = tf.signal.linear_to_mel_weight_matrix(40, 257, 16_000, 20, 8000, tf.float64).numpy()
    ours = audio.log_mel(samples, AudioFormat(mels=40))
    np.testing.assert_allclose(ours, np.log(power @ bands), atol=1e-6)


def test_normalised_features_do_not_depend_on_the_volume_even_beside_silence():
    samples = np.append(tone(700), np.zeros(800))
    loud, quiet = (
        audio.decoded(saved(samples * gain, "WAV", subtype="DOUBLE"), AudioFormat())
        for gain in (1, 0.05)
    )
    np.testing.assert_allclose(loud, quiet, atol=1e-4)
    assert (loud.mean(), loud.std()) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.parametrize("kind", ["WAV", "RIFX", "RF64", "NIST", "FLAC"])
def test_a_file_that_is_cut_anywhere_is_refused(kind):
    data = saved(np.random.default_rng(0).uniform(-1, 1, 9000), kind)
    for length in [0, 3, 20, 43, 44, 1024, 1025, 9001, len(data) - 1]:
        with pytest.raises(ValueError, match=r"cut short|no samples"):
            audio.samples_of(data[:length], 16_000)


@pytest.mark.parametrize("size", [0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_that_was_written_to_a_pipe_is_whole(size):
    data = bytearray(saved(tone(440), "WAV"))
    struct.pack_into("<I", data, data.index(b"data") + 4, size)
    assert len(audio.samples_of(bytes(data), 16_000)) == 1600


def test_frames_are_stacked_and_patches_go_row_by_row():
    data = saved(tone(440), "WAV")
    frames = audio.decoded(data, AudioFormat(mels=5))
    stacked = media.vectors_of(data, Frames(mels=5, stack=3))
    assert (len(frames), stacked.shape) == (8, (3, 15))
    np.testing.assert_allclose(stacked[1], frames[3:6].ravel(), atol=2e-3)

    pixels = np.arange(24, dtype="uint8").reshape(4, 6)
    picture = tf.io.encode_png(pixels[..., None]).numpy()
    patches = media.vectors_of(picture, Patches(size=[4, 6], channels=1, patch=[2, 3]))
    assert np.round((patches[1].astype(float) + 1) * 127.5).tolist() == [3, 4, 5, 9, 10, 11]


def test_columns_of_audio_are_told_from_those_of_images():
    sound, picture = saved(tone(440), "FLAC"), b"RIFF\0\0\0\0WEBP"
    table = pa.table({"photo": [picture], "clip": [{"bytes": sound, "path": "a.flac"}]})
    data = Data.model_validate({"image": {"size": 8}, "audio": True})
    assert media.columns_of(table, data) == (["photo"], ["clip"])


def test_a_timit_folder_gives_its_text_phones_and_words(tmp_path):
    (speaker := tmp_path / "DR1/FCJF0").mkdir(parents=True)
    for name in "SA1.WAV", "SA1.WAV.wav":
        (speaker / name).write_bytes(saved(tone(440), "NIST"))
    (speaker / "SA1.TXT").write_bytes(b"0 46797 She had 2 suits.\r\n")
    (speaker / "SA1.PHN").write_text("0 3050 h#\n3050 4559 sh\n4559 5723 ix\n\n")
    (speaker / "SA1.WRD").write_text("3050 5723 she\n")
    assert rows_of(tmp_path) == {
        "audio": ["DR1/FCJF0/SA1.WAV"],
        "text": ["She had 2 suits."],
        "phones": ["h# sh ix"],
        "words": ["she"],
    }
    (speaker / "SA1.PHN").write_text("0 3050 h#\n3050 sh\n")
    with pytest.raises(JobError, match=r"SA1\.PHN:2: a line should have"):
        rows_of(tmp_path)
    write_wav(speaker / "SA0.WAV", tone(440))
    with pytest.raises(JobError, match=r"SA0\.WAV has no \.\w+ file"):
        rows_of(tmp_path)


def test_librispeech_has_one_file_of_transcripts_and_other_folders_have_labels(tmp_path):
    for number in 0, 1:
        write_wav(tmp_path / f"read/19/19-198-000{number}.wav", tone(440))
    (tmp_path / "read/19/19-198.trans.txt").write_text("19-198-0001 B C\n19-198-0000 0 1 A\n")
    assert rows_of(tmp_path / "read")["text"] == ["0 1 A", "B C"]
    for word in "yes", "no":
        write_wav(tmp_path / f"commands/{word}/0.wav", tone(440))
    (tmp_path / "commands/testing_list.txt").write_text("yes/0.wav\n")
    assert rows_of(tmp_path / "commands") == {
        "audio": ["no/0.wav", "yes/0.wav"],
        "label": ["no", "yes"],
    }
