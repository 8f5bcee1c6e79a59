"""Chooses each question's answer from the logits of its windows, by the rule of transformers' examples."""

from typing import NamedTuple

import numpy as np

from bert_engine.data.examples.examples import Examples, runs


class Choices(NamedTuple):
    """For each question. Where there is no answer, `starts` and `ends` are 0."""

    windows: np.ndarray
    starts: np.ndarray  # in characters of the context
    ends: np.ndarray
    scores: np.ndarray  # the probability of its start times that of its end, within its window


def choose(windows: Examples, logits: np.ndarray, longest: int, may_abstain: bool) -> Choices:
    """Takes the span of at most `longest` tokens whose logits have the highest sum, in any window.

    With `may_abstain` there is no answer if the null token's sum is higher than that in every window.
    """
    spans, firsts = windows["spans"], windows.token_offsets[:-1]
    owners, nulls = spans.owners, logits[firsts + windows["null"].values].astype(np.float64)
    of_context = logits[runs(firsts + windows["lead"].values, spans.lengths)]
    sums, more = _best_ends(of_context, spans.offsets[1:][owners] - np.arange(len(owners)), longest)

    questions = np.cumsum(np.diff(windows["question"].values, prepend=-1) != 0) - 1
    least_null = _argmax_by(-nulls.sum(1), questions, questions[-1] + 1)
    best = _argmax_by(sums, questions[owners], len(least_null))
    answered = best >= 0  # A context may have no tokens.
    if may_abstain:
        answered[answered] = sums[best[answered]] >= nulls.sum(1)[least_null[answered]]

    first = best[answered]
    chosen, chosen_sums = least_null.copy(), nulls.sum(1)[least_null]
    starts, ends = np.zeros((2, len(best)), np.int64)
    chosen[answered], chosen_sums[answered] = owners[first], sums[first]
    starts[answered], ends[answered] = spans.values[first, 0], spans.values[first + more[first], 1]
    totals = nulls.copy()
    filled = spans.lengths > 0
    totals[filled] = np.logaddexp(nulls[filled], log_sum_exp(of_context, spans.offsets[:-1][filled]))
    return Choices(chosen, starts, ends, np.exp(chosen_sums - totals.sum(1)[chosen]).clip(max=1))


def log_sum_exp(values: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Reduces the rows from each of `firsts` to the next."""
    if not len(firsts):
        return values[:0]
    highest = np.maximum.reduceat(values, firsts).astype(np.float64)
    shifted = values - highest.repeat(np.diff(firsts, append=len(values)), 0)
    return highest + np.log(np.add.reduceat(np.exp(shifted), firsts))


def _best_ends(logits: np.ndarray, left: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the highest sum of a span from each token, and how many more tokens it has. `left` are in its window."""
    ends = np.ascontiguousarray(logits[:, 1])
    best, more = ends.copy(), np.zeros(len(ends), np.int64)
    for distance in range(1, min(longest, left.max(initial=0))):
        better = (ends[distance:] > best[:-distance]) & (left[:-distance] > distance)
        np.copyto(best[:-distance], ends[distance:], where=better)
        np.copyto(more[:-distance], distance, where=better)
    return logits[:, 0].astype(np.float64) + best, more


def _argmax_by(values: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
    """Returns the place of the first highest value of each group, or -1 for an empty one."""
    highest, places = np.full(count, -np.inf), np.full(count, -1)
    np.fmax.at(highest, groups, values)
    found = np.flatnonzero(values == highest[groups])
    present, firsts = np.unique(groups[found], return_index=True)
    places[present] = found[firsts]
    return places
