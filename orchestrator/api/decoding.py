"""Decoding with a sequence run: from lines or its evaluation rows, to outputs and scores."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.api import inference, media_inputs, scoring
from orchestrator.api.addresses import Location
from orchestrator.api.inference import Which
from orchestrator.errors import JobError
from orchestrator.formats import texts
from orchestrator.protocols import Decoded, Search
from orchestrator.references import absolute
from orchestrator.runs.folder import RunFolder
from orchestrator.spec import problems
from orchestrator.spec.problems import ProblemView

Lines = Location | Iterable[str]  # a text file, or its lines

WIDEST_BEAM = 1024
_RANGES: dict[str, tuple[type, float, float]] = {
    "beam_size": (int, 1, WIDEST_BEAM),
    "length_penalty": (float, 0, 10),
    "extra_length": (int, 0, 65_536),
    "temperature": (float, 0, 100),
    "seed": (int, 0, 2**32 - 1),
}


class Decoder:
    """A model that stays loaded. Call it with lines, or with the paths of images or audio."""

    def __init__(self, ask: Callable[..., Any], view: ProblemView, search: Search) -> None:
        self._ask = ask
        self._view = view
        self._search = search
        self._line_count = 0  # counts the lines so far, since a line's number seeds its sampling
        self.step, messages = ask("about")
        for warning in messages:
            warnings.warn(warning, stacklevel=2)

    def __call__(self, lines: Sequence[str]) -> dict[str, Any]:
        return self.decode_sent(_as_sent(lines, self._view))

    def decode_sent(self, lines: Sequence[str]) -> dict[str, Any]:
        """Decode inputs in the form in which they travel, and in which `examples` gives them."""
        numbered = dict(enumerate((line.strip() for line in lines), self._line_count))
        self._line_count += len(lines)
        found = self._ask("decode", {n: line for n, line in numbered.items() if line}, self._search)
        decoded: list[Decoded] = [found.get(number, Decoded([])) for number in numbered]
        if cut := [number for number, each in enumerate(decoded, 1) if each.was_cut]:
            warnings.warn(
                f"{len(cut):,} of the lines, first line {cut[0]:,}, went over the problem's "
                f"max_length. Only their first {self._view.max_length} tokens were read.",
                stacklevel=2,
            )
        beams = [[{"text": text, "score": score} for text, score in each.beams] for each in decoded]
        return {
            "step": self.step,
            "problem": self._view.name,
            "outputs": [each[0]["text"] if each else "" for each in beams],
            "beams": beams,
        }

    def examples(self) -> list[tuple[str, str]]:
        return list(self._ask("examples", self._view.name))


@contextmanager
def decoder(
    folder: RunFolder, which: Which, workers: int, address: str | None, search: Search
) -> Iterator[Decoder]:
    view = _view(folder, search)
    with inference.converse(folder, "decode", which, workers, address) as ask:
        yield Decoder(ask, view, search)


def decode(
    folder: RunFolder,
    lines: Lines | None,
    references: Lines | None,
    which: Which,
    workers: int,
    address: str | None,
    search: Search,
    save_inputs: Location | None = None,
) -> dict[str, Any]:
    view = _view(folder, search)
    medium = view.origin.medium
    if save_inputs is not None:
        if not medium:
            raise JobError(f"{view.name} reads text, so it has no images or audio to save.")
        media_inputs.check_is_new(Path(save_inputs))
    if lines is None and references is not None:
        raise JobError("the evaluation rows have their own references. Give an input too.")
    if lines is None and not view.origin.has_eval:
        raise JobError(f"{view.name} has no evaluation rows. Give a file, or use --interactive.")
    encoding = folder.spec().data.encoding
    found = {}
    if medium and isinstance(lines, str | os.PathLike):
        inputs, is_listed = media_inputs.paths_in(os.fspath(lines), medium, encoding)
        found = {} if is_listed else {"files": inputs}
    else:
        inputs = _read(lines, encoding)
    inputs = _as_sent(inputs, view)
    targets = _read(references, encoding)
    unpaired = [*targets[len(inputs) :], *inputs[len(targets) :]]  # blank lines at the end are fine
    if references is not None and any(unpaired):
        raise JobError(f"there are {len(inputs):,} lines, but {len(targets):,} references.")

    with decoder(folder, which, workers, address, search) as decoding:
        if lines is None:
            inputs, targets = map(list, zip(*decoding.examples(), strict=True))
        done = decoding.decode_sent(inputs) | found
    if medium and save_inputs is not None:
        media_inputs.save(Path(save_inputs), inputs, done["outputs"], medium)
    if references is None and not (lines is None and view.source):
        return done | {"metrics": {}}
    triples = zip(inputs, done["outputs"], targets, strict=False)
    rows = [
        (given, output, reference) for given, output, reference in triples if given and reference
    ]
    if not rows:
        raise JobError("no line has both an input and a reference, so there is nothing to score.")
    if view.predicts_class:
        return done | {"metrics": scoring.class_scores(rows)}
    by_characters = view.kind(view.target) == "characters"
    return done | {"metrics": scoring.scores(rows, by_characters)}


def _as_sent(lines: Sequence[str], view: ProblemView) -> list[str]:
    if not (medium := view.origin.medium):
        return list(lines)
    paths = (os.fspath(line).strip() for line in lines)
    return [path and media_inputs.as_line(path, medium) for path in paths]


def _view(folder: RunFolder, search: Search) -> ProblemView:
    """The problem to decode, once the search is known to suit it."""
    inference.refuse_script(folder)
    if not (spec := folder.spec()).problems:
        raise JobError("only a job with problems decodes. Use `orch predict`, or `orch eval`.")
    for name, (kind, least, most) in _RANGES.items():
        value = getattr(search, name)
        if value is not None and not (type(value) in (int, kind) and least <= value <= most):
            number = "a whole number" if kind is int else "a number"
            raise JobError(f"{name} must be {number} from {least} to {most:,}, not {value!r}.")
    view = problems.chosen(spec.problems, search.problem)
    samples = search.temperature is not None or not (view.source or search.beam_size)
    if samples and (search.beam_size or search.all_beams or search.length_penalty is not None):
        has_temperature = search.temperature is not None
        why = "with a temperature" if has_temperature else "with no source or beam size"
        raise JobError(f"{why}, outputs are sampled, so there are no beams or length penalty.")
    if view.predicts_class and (search.extra_length, search.length_penalty) != (None, None):
        raise JobError(f"{view.name} predicts one class, so its outputs have no length to choose.")
    if not samples and search.seed is not None:
        raise JobError(
            "beam search draws nothing, so it takes no seed. Give a temperature to sample."
        )
    return view


def _read(lines: Lines | None, encoding: str | None) -> list[str]:
    if isinstance(lines, str | os.PathLike):
        files = texts.files([absolute(os.fspath(lines), Path.cwd())], [], encoding)
        if table := next((file for file in files if file.kind), None):
            raise JobError(f"{table.name} is a table. Give plain text, with one input a line.")
        return [line for file in files for line in texts.lines(file)]
    found = [
        os.fspath(each) if isinstance(each, os.PathLike) else each
        for each in ([] if lines is None else lines)
    ]
    if any(not isinstance(line, str) for line in found):
        raise JobError("lines must be strings.")
    return [line.strip() for line in found]
