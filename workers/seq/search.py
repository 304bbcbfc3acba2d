"""Beam search and sampling, over any model that gives the next token's log-probabilities."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from workers.seq.vocabulary import END

# One decoding step. It takes each hypothesis's parent in the previous call, and its new token. It
# returns log-probabilities of [hypotheses, vocabulary]. In the first call, parents are the inputs.
Advance = Callable[[Array, Array], Array]
Found = list[tuple[list[int], float]]  # outputs (without END) and their scores, best first


@dataclass(frozen=True)
class Rules:
    """Constraints on the outputs for a batch of inputs."""

    first: int  # the token that starts the decoder
    allowed: Array  # bool [vocabulary]
    prefixes: Sequence[Sequence[int]]  # for each input, the tokens that its output must begin with
    limits: Array  # for each input, the most tokens in its output, not counting END
    is_class: bool = False  # an output is then exactly one token, and is scored by that alone

    def mask(self, log_probs: Array, owners: Array, position: int) -> Array:
        """Set tokens that are not allowed at `position` to -inf. `owners` has each row's input."""
        masked = np.where(self.allowed, log_probs, -np.inf)
        if self.is_class and position == 0:
            masked[:, END] = -np.inf
        for row, owner in enumerate(owners.tolist()):
            prefix = self.prefixes[owner]
            if position < len(prefix) or position >= self.limits[owner]:
                token = prefix[position] if position < len(prefix) else END
                masked[row] = -np.inf
                masked[row, token] = 0 if self.is_class else log_probs[row, token]
        return masked


def penalty(length: Any, strength: float) -> Any:
    """The length penalty that divides a log-probability (Wu et al., 2016). `length` counts END."""
    return ((5 + length) / 6) ** strength


def beam_search(
    advance: Advance, rules: Rules, size: int, strength: float, keep: int
) -> list[Found]:
    """The `keep` best outputs of each input.

    Each step keeps the `size` likeliest extensions, and those that end leave the beam. So a beam
    of 1 is greedy, and a large enough one is exhaustive. An input is done once no hypothesis
    could still get among its best.
    """
    found: list[Found] = [[] for _ in rules.prefixes]
    owners = parents = np.arange(len(found))
    tokens = np.full((len(found), 1), rules.first)
    sums = np.zeros(len(found))
    while len(owners):
        position = tokens.shape[1] - 1
        totals = sums[:, None] + rules.mask(advance(parents, tokens[:, -1]), owners, position)
        parents, chosen = _top_extensions(totals, owners, size)
        owners = owners[parents]
        sums = totals[parents, chosen]
        tokens = np.column_stack([tokens[parents], chosen])

        for row in np.flatnonzero(chosen == END):
            best = found[owners[row]]
            score = sums[row] / penalty(position + 1, strength)
            best.append((tokens[row, 1:-1].tolist(), float(score)))
            best[:] = sorted(best, key=lambda each: -each[1])[:keep]
        to_beat = np.array([best[-1][1] if len(best) == keep else -np.inf for best in found])
        best_alive = np.full(len(found), -np.inf)
        alive = chosen != END
        np.maximum.at(best_alive, owners[alive], sums[alive])
        # Log-probabilities only fall, so no score can exceed this bound.
        upper_bounds = best_alive / penalty(rules.limits + 1, strength)
        alive &= (upper_bounds > to_beat)[owners]
        owners, parents, sums, tokens = (each[alive] for each in (owners, parents, sums, tokens))
    return found


def sample(
    advance: Advance, rules: Rules, temperature: float, draws: Sequence[np.random.Generator]
) -> list[Found]:
    """One output for each input, drawn with its own generator. Its score is its log-probability."""
    outputs: list[list[int]] = [[] for _ in draws]
    owners = parents = np.arange(len(draws))
    chosen = np.full(len(draws), rules.first)
    sums = np.zeros(len(draws))
    position = 0
    while len(owners):
        log_probs = rules.mask(advance(parents, chosen), owners, position)
        noise = np.array(
            [draws[owner].gumbel(size=log_probs.shape[1]) for owner in owners.tolist()]
        )
        chosen = (log_probs + temperature * noise).argmax(1)
        sums[owners] += log_probs[np.arange(len(owners)), chosen]
        parents = np.flatnonzero(chosen != END)
        owners = owners[parents]
        chosen = chosen[parents]
        position += 1
        for owner, token in zip(owners, chosen.tolist(), strict=True):
            outputs[owner].append(token)
    return [[(tokens, total)] for tokens, total in zip(outputs, sums.tolist(), strict=True)]


def _top_extensions(totals: Array, owners: Array, size: int) -> tuple[Array, Array]:
    """The rows and tokens of each owner's `size` largest totals, in the order of the owners."""
    per_row = min(size, totals.shape[1])
    tokens = np.argpartition(-totals, per_row - 1, axis=1)[:, :per_row].ravel()
    rows = np.repeat(np.arange(len(totals)), per_row)
    order = np.lexsort((tokens, -totals[rows, tokens], owners[rows]))
    rows, tokens = rows[order], tokens[order]
    ranks = np.arange(len(rows)) - np.searchsorted(owners[rows], owners[rows])
    kept = (ranks < size) & np.isfinite(totals[rows, tokens])
    return rows[kept], tokens[kept]
