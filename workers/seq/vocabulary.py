"""Converting between text and token ids.

A job has one vocabulary, so that one model serves all of its problems. It holds the special tokens,
a tag for each problem, and then a range of ids for each kind of token: characters, words,
subwords, and each problem's classes.
"""

from __future__ import annotations

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.protocols import Files
from orchestrator.spec.problems import ProblemView
from orchestrator.storage.cache import cached
from workers.seq.texts import Texts, TextSources

FORMAT = 1
PAD, END, UNKNOWN = range(3)
TOKENS, SUBWORDS = "vocabulary.json", "subwords.model"
SIZES = {"words": 32_000, "subwords": 8_000}  # by default
MOST_SENTENCES = 1_000_000  # to learn subwords from
_SPECIAL = ["<pad>", "</s>", "<unk>"]


def _split(kind: str, line: str) -> list[str]:
    if kind.startswith("classes"):
        return [line] if line else []
    return line.split() if kind == "words" else list(line)


class Vocabulary:
    def __init__(self, files: Files) -> None:
        self.files = files
        about = json.loads(files[TOKENS])
        if about["format"] > FORMAT:
            raise JobError("the run's vocabulary was written by a newer orch. Upgrade to read it.")
        self.tokens: list[str] = about["tokens"]
        self.tags: dict[str, int] = about["tags"]  # by problem
        self._id_ranges = {kind: range(*ends) for kind, ends in about["kinds"].items()}
        self._truncated: list[str] = about["cut"]  # the kinds whose rarest tokens were left out
        self._ids = {
            kind: {self.tokens[i]: i for i in id_range}
            for kind, id_range in self._id_ranges.items()
        }

    @classmethod
    def learned(
        cls, views: list[ProblemView], sources: TextSources, note: Callable[[str], None]
    ) -> Vocabulary:
        """Learn a vocabulary from the training rows of every problem, or load it from the cache."""
        uses: dict[str, dict[Any, tuple[Texts, Any]]] = {}
        sizes: dict[str, int] = {}
        for view in views:
            for side in view.text_sides:
                kind = view.kind(side)
                origin = view.origin
                uses.setdefault(kind, {})[origin.name, side] = sources.train(origin), side
                sizes[kind] = max(sizes.get(kind, 0), origin.vocab_size or 0)
        sizes = {kind: size or SIZES.get(kind, 0) for kind, size in sizes.items()}

        def write(folder: Path) -> None:
            note("learning the vocabulary")
            sides = {kind: list(uses[kind].values()) for kind in sorted(uses)}
            for name, data in _learn([view.name for view in views], sides, sizes).items():
                (folder / name).write_bytes(data)

        def read(folder: Path) -> Vocabulary:
            return cls({path.name: path.read_bytes() for path in folder.iterdir()})

        rows = {
            kind: [[t.identity, side] for t, side in each.values()] for kind, each in uses.items()
        }
        cache_key = [FORMAT, sentencepiece.__version__, [view.name for view in views], rows, sizes]
        return cached(cache_key, write, read)

    @property
    def tag_ids(self) -> range:
        return range(len(_SPECIAL), len(_SPECIAL) + len(self.tags))

    def encode(self, kind: str, lines: list[str]) -> list[list[int]]:
        if kind == "subwords":  # SentencePiece's id 0 is its unknown token
            offset = self._id_ranges[kind].start - 1
            return [
                [offset + i if i else UNKNOWN for i in ids]
                for ids in self._pieces.encode(lines, num_threads=1)
            ]
        ids = self._ids[kind]
        return [[ids.get(token, UNKNOWN) for token in _split(kind, line)] for line in lines]

    def decode(self, kind: str, ids: Iterable[int]) -> str:
        text = (" " if kind == "words" else "").join(self.tokens[i] for i in ids)
        if kind == "subwords":
            return text.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").strip()
        return text

    def first_half(self, kind: str, line: str) -> str:
        """The first half of the line's tokens, as they are written, even if they are unknown."""
        if kind == "subwords":
            pieces = self._pieces.encode(line, out_type=str)
            return str(self._pieces.decode(pieces[: -(-len(pieces) // 2)]))
        tokens = _split(kind, line)
        return (" " if kind == "words" else "").join(tokens[: -(-len(tokens) // 2)])

    def allowed(self, kind: str) -> Array:
        """Which ids an output of that kind may hold."""
        mask = np.zeros(len(self.tokens), bool)
        id_range = self._id_ranges[kind]
        mask[id_range.start : id_range.stop] = mask[END] = True
        mask[UNKNOWN] = kind in self._truncated
        return mask

    @cached_property
    def _pieces(self) -> sentencepiece.SentencePieceProcessor:
        return sentencepiece.SentencePieceProcessor(model_proto=self.files[SUBWORDS])


def _learn(problems: list[str], sides: dict[str, list[Any]], sizes: dict[str, int]) -> Files:
    files: Files = {}
    found: dict[str, list[str]] = {}
    truncated = []
    for kind, uses in sides.items():
        lines = (line for texts, side in uses for block in texts.side(side) for line in block)
        if kind == "subwords":
            stride = -(-sum(texts.blocks.rows for texts, _ in uses) // MOST_SENTENCES)
            files[SUBWORDS] = _subwords(islice(lines, 0, None, stride), sizes[kind])
            pieces = sentencepiece.SentencePieceProcessor(model_proto=files[SUBWORDS])
            found[kind] = pieces.id_to_piece(list(range(1, len(pieces))))
        else:
            counts = Counter(token for line in lines for token in _split(kind, line))
            ranked = sorted(counts, key=lambda token: (-counts[token], token))
            found[kind] = ranked[: sizes[kind]] if kind == "words" else ranked
            if len(found[kind]) < len(ranked):
                truncated.append(kind)
    tokens = _SPECIAL + [f"<{name}>" for name in problems]
    starts = list(accumulate(map(len, found.values()), initial=len(tokens)))
    about = {
        "format": FORMAT,
        "tags": {name: len(_SPECIAL) + index for index, name in enumerate(problems)},
        "kinds": {kind: starts[index : index + 2] for index, kind in enumerate(found)},
        "cut": truncated,
        "tokens": [*tokens, *chain.from_iterable(found.values())],
    }
    return files | {TOKENS: json.dumps(about, indent=0).encode()}


def _subwords(lines: Iterator[str], size: int) -> bytes:
    """Train a byte-pair encoding. It only counts, so every node learns the same subwords."""
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=filter(None, lines), model_writer=model,
            model_type="bpe", vocab_size=size, hard_vocab_limit=False, character_coverage=1.0,
            normalization_rule_name="identity", max_sentence_length=1 << 16, num_threads=1,
            bos_id=-1, eos_id=-1, minloglevel=2,
        )  # fmt: skip
    except RuntimeError as error:
        if least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            message = f"a vocab_size of {size} can't hold the characters. Use at least {least[1]}."
            raise JobError(message, "problems") from None
        raise JobError(f"SentencePiece can't learn from these rows: {error}", "problems") from None
    return model.getvalue()
