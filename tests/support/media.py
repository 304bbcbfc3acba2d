"""Small files of audio and of images, and a sequence job that reads both."""

import wave

import numpy as np
from PIL import Image

from tests.support import spelling

PITCHES = {"a": 300, "b": 900, "c": 2400}


def tone(hertz, seconds=0.1, rate=16_000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def write_wav(path, samples, rate=16_000):
    """With the standard library, which shares no code with the reader."""
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = np.reshape(samples, (len(samples), -1))
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(np.round(samples * 32768).astype("<i2").tobytes())
    return path


def write_tunes(folder, count=60):
    """Each file plays one to three tones, and its transcript has a letter for each."""
    draws = np.random.default_rng(0)
    for number in range(count):
        text = "".join(draws.choice(list(PITCHES), draws.integers(1, 4), replace=False))
        samples = np.concatenate([tone(PITCHES[letter]) for letter in text])
        write_wav(folder / f"{number:02}.wav", samples).with_suffix(".txt").write_text(text)
    return folder


def write_bars(folder, count=40):
    """Noisy images with a bar at the top or at the bottom, in a folder for each."""
    draws = np.random.default_rng(0)
    for number in range(count):
        pixels = draws.integers(60, size=(8, 8), dtype="uint8")
        pixels[6 * (number % 2) :][:2] = 255
        path = folder / ["at the top", "at the bottom"][number % 2] / f"{number:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder


def mixed_job(folder, hparams=(), train=(), **sections):
    """The settings of a job that learns to spell, to hear tunes and to classify images."""
    settings = spelling.settings("distributed", hparams, train, **sections)
    hear = {"name": "hear", "train": str(write_tunes(folder / "tunes")), "source": "audio",
            "target": "text", "audio": {"mels": 12}}  # fmt: skip
    see = {"name": "see", "train": str(write_bars(folder / "bars")), "source": "image",
           "target": "label", "tokens": "classes",
           "image": {"size": 8, "channels": 1, "patch": 4}}  # fmt: skip
    settings["problems"][1:] = [each | {"eval_fraction": 0.2} for each in (hear, see)]
    return settings
