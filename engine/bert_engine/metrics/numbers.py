"""Scores for a number a text."""

import numpy as np

from bert_engine.metrics import Scores


def score_numbers(actual: np.ndarray, guessed: np.ndarray) -> Scores:
    """A correlation is 0 where either side is constant."""
    from scipy import stats  # Its import takes a second, which other tasks need not wait for.

    actual, guessed = actual.astype(np.float64), guessed.astype(np.float64)
    varies = np.ptp(actual) and np.ptp(guessed)
    return Scores(
        {
            "pearson": float(np.corrcoef(actual, guessed)[0, 1]) if varies else 0.0,
            "spearman": float(stats.spearmanr(actual, guessed).statistic) if varies else 0.0,
            "mse": float(np.square(actual - guessed).mean()),
        },
        [f"Always guessing the mean would score mse {actual.var():.4f}"],
    )
