"""Decoding audio files to samples, and samples to log-mel features."""

from __future__ import annotations

import io
import re
import struct
from functools import cache

import numpy as np
import pyarrow as pa

from orchestrator.formats import images
from orchestrator.formats.arrays import Array
from orchestrator.formats.files import AUDIO_ENDINGS
from orchestrator.spec.data import Audio
from orchestrator.spec.media import AudioFormat

LONGEST_SECONDS = 1800
_SIGNATURES = {b"RIFF": ".wav", b"RIFX": ".wav", b"RF64": ".wav", b"fLaC": ".flac", b"NIST": ".sph"}
_LOWEST_HZ = 20.0
_POWER_FLOOR = 1e-10
_RANGE = np.log(1e8)  # 80 dB below an utterance's peak is taken for silence
# A program that writes to a pipe can't go back to the header, so it gives a size of about 2 GiB.
_UNKNOWN_SIZE = 0x7FFF0000
_UNKNOWN_FRAMES = 1 << 62  # libsndfile gives more than this for a FLAC file that doesn't say


def columns_of(table: pa.Table, audio: Audio) -> list[str]:
    """The columns that the job names; or else those of audio bytes; or else those of its paths."""
    if audio.columns:
        return [name for name in audio.columns if name in table.column_names]
    stored, paths = [], []
    for name in table.column_names:
        first = images.first_value(table[name])
        if isinstance(first, dict):
            first = first["bytes"] or first.get("path")
        if isinstance(first, bytes) and ending_of(first):
            stored.append(name)
        elif isinstance(first, str) and first.lower().endswith(AUDIO_ENDINGS):
            paths.append(name)
    return stored or paths


def ending_of(data: bytes) -> str | None:
    """The usual file ending for those bytes, if they begin as audio does."""
    return None if data[8:12] == b"WEBP" else _SIGNATURES.get(data[:4])


def decoded(data: bytes, audio: AudioFormat) -> Array:
    """The features that the job asks for: float32 of [frames, mels], or of [samples]."""
    features = samples_of(data, audio.sample_rate)
    if audio.features == "log_mel":
        features = log_mel(features, audio)
        if audio.normalize:
            features = np.maximum(features, features.max() - _RANGE)
    if audio.normalize:
        features = (features - features.mean()) / max(features.std(), 1e-5)
    return features.astype(np.float32)


def samples_of(data: bytes, sample_rate: int) -> Array:
    """One channel at that rate, from -1 to 1. A bad file raises `ValueError`."""
    import soundfile
    import soxr

    _refuse_if_cut(data)
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            rate, stated = file.samplerate, file.frames
            if stated > _UNKNOWN_FRAMES:
                raise ValueError("it doesn't state its length. Encode it to a file, not to a pipe")
            if stated > LONGEST_SECONDS * rate:
                raise ValueError(f"it is over {LONGEST_SECONDS // 60} minutes long. Cut it up")
            channels = file.read(stated, always_2d=True)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it is damaged, cut short or not audio ({error.error_string})") from None
    if len(channels) < stated:
        raise ValueError(f"it is cut short, after {len(channels):,} of {stated:,} samples")
    if not len(channels):
        raise ValueError("it has no samples")
    if not np.isfinite(channels).all():
        raise ValueError("it has samples that are not finite")
    samples: Array = channels.mean(axis=1)
    return samples if rate == sample_rate else soxr.resample(samples, rate, sample_rate)


def log_mel(samples: Array, audio: AudioFormat) -> Array:
    """The natural log of the power in each mel band, under a Hann window at each hop."""
    window = round(audio.sample_rate * audio.window_ms / 1000)
    hop = round(audio.sample_rate * audio.hop_ms / 1000)
    fft_size = 1 << (window - 1).bit_length()
    samples = np.pad(samples, (0, max(0, window - len(samples))))
    frames = np.lib.stride_tricks.sliding_window_view(samples, window)[::hop]
    spectra = np.fft.rfft(frames * np.hanning(window + 1)[:-1], fft_size)
    filters = _mel_filters(audio.mels, fft_size, audio.sample_rate)
    # `einsum` uses no BLAS, whose bits would depend on the machine's cores.
    power = np.einsum("tf,mf->tm", spectra.real**2 + spectra.imag**2, filters)
    return np.asarray(np.log(np.maximum(power, _POWER_FLOOR)))


@cache
def _mel_filters(mels: int, fft_size: int, sample_rate: int) -> Array:
    """Triangles of [mels, frequencies], evenly spaced on HTK's mel scale, as Kaldi's are."""

    def to_mel(hertz: Array | float) -> Array:
        return np.asarray(1127 * np.log1p(hertz / 700))

    edges, gap = np.linspace(to_mel(_LOWEST_HZ), to_mel(sample_rate / 2), mels + 2, retstep=True)
    frequencies = to_mel(np.fft.rfftfreq(fft_size, 1 / sample_rate))
    return np.asarray(np.maximum(0, 1 - np.abs(frequencies - edges[1:-1, None]) / gap))


def _refuse_if_cut(data: bytes) -> None:
    """libsndfile silently reads what is left of a WAV or a SPHERE file."""
    stated = _stated_end(data)
    if len(data) < stated < _UNKNOWN_SIZE:
        raise ValueError(
            f"it is cut short: its header promises {stated:,} bytes, and it has {len(data):,}"
        )


def _stated_end(data: bytes) -> int:
    """Where the header says that the samples end, or 0 if it doesn't say."""
    if data.startswith(b"NIST") and b"shorten" not in data[:1024]:
        fields = dict(re.findall(rb"(\w+) -i (\d+)", data[:1024]))
        names = b"sample_count", b"channel_count", b"sample_n_bytes"
        samples, channels, width = (int(fields.get(name, 0)) for name in names)
        return 1024 + samples * channels * width
    if data.startswith(b"RF64"):  # its first chunk has the size of all that follows 8 bytes
        return 8 + int.from_bytes(data[20:28], "little")
    chunk = {b"RIFF": "<4sI", b"RIFX": ">4sI"}.get(data[:4])
    start = 12
    while chunk and start + 8 <= len(data):
        name, size = struct.unpack_from(chunk, data, start)
        if name == b"data":
            return int(start + 8 + size)
        start += 8 + size + size % 2
    return 0
