"""The voters' recent scores and their trends."""

import numpy as np

from ..numerics.arrays import Array
from ..state import Stateful

SCORE_WINDOW = 20
"""The number of scores in a trend, unless the mechanism has a parameter for it."""


class ScoreHistory(Stateful):
    """A sliding window of each voter's scores.

    Attributes
    ----------
    window : int
        The maximum length of `history`.
    history : ndarray of shape (n_scores, n_voters)
        Oldest first.
    latest_scores : ndarray of shape (n_voters,)
        NaN before the first score.
    """

    _saved_attributes = ("history", "latest_scores")

    def __init__(self, n_voters: int, window: int) -> None:
        self.window = window
        self.history = np.zeros((0, n_voters))
        self.latest_scores = np.full(n_voters, np.nan)

    @property
    def is_full(self) -> bool:
        return len(self.history) == self.window

    def record_scores(self, scores: Array) -> None:
        self.latest_scores = scores
        self.history = np.concatenate([self.history[1 - self.window :], scores[None]])

    def compute_trends(self) -> Array:
        """Return each voter's least-squares slope. It is identical for equal histories, and exactly 0 if constant."""
        if len(self.history) < 2:
            return np.zeros(len(self.latest_scores))
        centered_steps = np.arange(len(self.history))[:, None] - (len(self.history) - 1) / 2
        score_changes = self.history - self.history[0]
        return np.asarray((centered_steps * score_changes).sum(0) / (centered_steps * centered_steps).sum())
