"""The images or the audio to decode. Each travels as one "line": its bytes, in base64."""

from __future__ import annotations

import base64
import os
from collections.abc import Sequence
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.formats import audio, images, media, texts
from orchestrator.formats.discovery import expand, sounds_among
from orchestrator.formats.files import AUDIO_ENDINGS, IMAGE_ENDINGS, File
from orchestrator.references import absolute
from orchestrator.spec.media import Frames, Patches
from orchestrator.storage.store import DiskStore


def paths_in(source: str, medium: Patches | Frames, encoding: str | None) -> tuple[list[str], bool]:
    """The files in a folder or a glob; or those that a text file lists, and then True."""
    is_audio = isinstance(medium, Frames)
    files = expand([absolute(source, Path.cwd())], any_kind=True, encoding=encoding)
    endings = AUDIO_ENDINGS if is_audio else IMAGE_ENDINGS
    if found := [file.name for file in files if file.name.lower().endswith(endings)]:
        return sounds_among(found) if is_audio else found, False
    first = files[0]
    if first.kind:
        raise JobError(
            f"{first.name} is a table. Decode files, or score it with `orch eval --data`."
        )
    if len(files) > 1 or first.name.lower().endswith(AUDIO_ENDINGS + IMAGE_ENDINGS):
        raise JobError(
            f"this problem reads {'audio' if is_audio else 'images'}, and {source} has none. Give "
            f"a file ({', '.join(endings)}), a folder, a glob, or a text file that lists paths."
        )
    folders = [os.path.dirname(first.name), os.getcwd()]
    return [line and images.located(line, folders).name for line in texts.lines(first)], True


def as_line(path: str, medium: Patches | Frames) -> str:
    """The file is decoded here too, so that an error can name it."""
    try:
        with File(path).open() as file:
            content = file.read()
    except OSError as error:
        why = "it isn't there" if isinstance(error, FileNotFoundError) else error
        raise JobError(f"can't read {path}: {why}.") from None
    try:
        media.vectors_of(content, medium)
    except Exception as error:
        raise JobError(f"{path} is {media.flaw_of(error, isinstance(medium, Frames))}.") from None
    return base64.b64encode(content).decode()


def check_is_new(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise JobError(f"{folder} is not a new or empty folder. Save the inputs in another.")


def save(
    folder: Path, lines: Sequence[str], outputs: Sequence[str], medium: Patches | Frames
) -> None:
    """Write each input as it came, numbered from 1, and its output in a `.txt` beside it."""
    store = DiskStore(str(folder))
    for number, (line, output) in enumerate(zip(lines, outputs, strict=True), 1):
        if content := base64.b64decode(line):
            stem = f"{number:0{len(str(len(lines)))}}"
            if isinstance(medium, Frames):
                ending = audio.ending_of(content) or ".audio"
            else:
                ending = images.ending_of(content)
            store.write(stem + ending, content, durable=False)
            store.write(f"{stem}.txt", f"{output}\n".encode(), durable=False)
