"""Scoring decoded text against its references."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest

from rapidfuzz.distance import Levenshtein
from sacrebleu import BLEU


def scores(rows: Sequence[tuple[str, str, str]], by_characters: bool) -> dict[str, float]:
    """Each row is an input, its output and its reference. There must be at least one.

    Rows with the same input are one example with several references. Its errors are counted
    against the nearest of them.
    """
    examples: dict[str, tuple[str, list[str]]] = {}
    for given, output, reference in rows:
        examples.setdefault(given, (output, []))[1].append(reference)

    split: Callable[[str], list[str]] = list if by_characters else str.split
    edits = []
    reference_tokens = 0
    for output, candidates in examples.values():
        # Of references that are equally near, the longest counts.
        distance, negated_length = min(
            (Levenshtein.distance(split(output), tokens), -len(tokens))
            for tokens in map(split, candidates)
        )
        edits.append(distance)
        reference_tokens -= negated_length
    outputs, references = zip(*examples.values(), strict=True)
    # BLEU counts runs of four words, which single words don't have.
    has_words = not by_characters or any(" " in reference for _, _, reference in rows)
    bleu = BLEU(tokenize="13a" if has_words else "char", force=True)
    return {
        "bleu": bleu.corpus_score(outputs, list(zip_longest(*references))).score,
        "token_error_rate": sum(edits) / reference_tokens,
        "sequence_error_rate": sum(count > 0 for count in edits) / len(edits),
        "examples": len(edits),
    }


def class_scores(rows: Sequence[tuple[str, str, str]]) -> dict[str, float]:
    """The same rows, whose outputs and references are classes."""
    right = sum(output == reference for _, output, reference in rows)
    return {"accuracy": right / len(rows), "examples": len(rows)}
