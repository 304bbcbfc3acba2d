"""Reading a folder of audio files as a table, with the transcripts in the files beside them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats import decoding, image_folder
from orchestrator.formats.files import AUDIO_ENDINGS, AudioFolder, File
from orchestrator.references import child

_COLUMNS = {"text": ".txt", "phones": ".phn", "words": ".wrd"}  # each with its files' ending
_MANY_TRANSCRIPTS = ".trans.txt"  # LibriSpeech's, in which a line starts with an utterance's name
_SPAN = re.compile(r"0 \d{4,} ")  # TIMIT's text starts with its first and its last sample
_SEGMENT = re.compile(r"\d+\s+\d+\s+(\S+)")
_CHUNK_ROWS = 256


class SpeechReader:
    """Its columns are `audio`, a path; and the transcripts, or else `label`, the top subfolder."""

    def __init__(self, folder: AudioFolder) -> None:
        self._folder = folder
        self._sounds = [path for path in folder.members if path.lower().endswith(AUDIO_ENDINGS)]
        self._by_name = {path.lower(): path for path in folder.members}

    def names(self) -> list[str]:
        found = [name for name in _COLUMNS if any(self._has(name, path) for path in self._sounds)]
        return ["audio", *(found or image_folder.label_columns(self._sounds))]

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for start in range(0, len(self._sounds), _CHUNK_ROWS):
            paths = self._sounds[start : start + _CHUNK_ROWS]
            found = {"audio": paths, "label": image_folder.folder_labels(paths)}
            for name in _COLUMNS.keys() & columns:
                found[name] = [self._transcript(name, path) for path in paths]
            yield pa.table(found)

    def _has(self, column: str, sound: str) -> bool:
        is_listed = column == "text" and _stem(sound) in self._listed
        return is_listed or _stem(sound) + _COLUMNS[column] in self._by_name

    def _transcript(self, column: str, sound: str) -> str:
        if not self._has(column, sound):
            raise JobError(
                f"{child(self._folder.name, sound)} has no {_COLUMNS[column].upper()} file beside "
                f"it, as other audio files have. Add it, or leave the column {column!r} out."
            )
        path = self._by_name.get(_stem(sound) + _COLUMNS[column])
        if path is None:
            return self._listed[_stem(sound)]
        lines = self._lines(path)
        if column == "text":
            text = " ".join(word for line in lines for word in line.split())
            return _SPAN.sub("", text, 1) if _SPAN.match(text) else text
        labels = []
        for number, line in enumerate(lines, 1):
            if segment := _SEGMENT.fullmatch(line):
                labels.append(segment[1])
            elif line:
                raise JobError(
                    f"{child(self._folder.name, path)}:{number}: a line should have a first "
                    f"sample, a last sample and a label, like '0 3050 h#', not {line!r:.60}."
                )
        return " ".join(labels)

    @cached_property
    def _listed(self) -> dict[str, str]:
        """The texts in files of many transcripts, by the stems of their audio files."""
        texts = {}
        for name, path in self._by_name.items():
            for line in self._lines(path) if name.endswith(_MANY_TRANSCRIPTS) else []:
                utterance, _, text = line.partition(" ")
                texts[posixpath.join(posixpath.dirname(name), utterance.lower())] = text
        return texts

    def _lines(self, path: str) -> list[str]:
        folder = self._folder
        copy = folder.local_copy and child(folder.local_copy, path)
        file = File(child(folder.name, path), encoding=folder.encoding, local_copy=copy)
        lines = [line.strip() for line in decoding.lines(file)]
        if any("\0" in line for line in lines):
            raise JobError(f"{file.name} is not text. Save it as UTF-8.")
        return lines


def _stem(path: str) -> str:
    """In lower case. Copies of TIMIT often name a converted file `SA1.WAV.wav`."""
    return posixpath.splitext(path.lower())[0].removesuffix(".wav")
