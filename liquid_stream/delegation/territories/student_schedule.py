"""Delegation by the student's own mixture and net. One that has earned no weight learns only the validation sample.

Both are still scored on every row, because drift detection and the selection of experts depend on them.
"""

from ..._jit.struct import JitStruct
from ...numerics.arrays import Array
from .stacked_learners import MIXTURE_SOURCE, NET_SOURCE, StackedLearners, count_effective_rows

TRIAL_ROWS = 16_384
"""Both learn this many effective rows after each drift or new class, because they alone retain a context that ends."""


class StudentSchedule(JitStruct):
    """Decides whether the student's mixture and net learn every row."""

    grace_rows = TRIAL_ROWS
    is_mixture_active = True
    is_net_active = True

    def begin_trial(self) -> None:
        self.grace_rows = TRIAL_ROWS
        self.is_mixture_active = True
        self.is_net_active = True

    def update_active_sources(self, learners: StackedLearners, class_counts: Array, has_inactive_classes: bool) -> None:
        """Review both sources. The mixture stays active while there are classes that the stack does not predict."""
        self.grace_rows -= count_effective_rows(learners.rows_since_review, class_counts)
        if self.grace_rows > 0:
            return
        mixture_sources = slice(MIXTURE_SOURCE, MIXTURE_SOURCE + 1)
        net_sources = slice(NET_SOURCE, NET_SOURCE + 1)
        self.is_mixture_active = has_inactive_classes or not learners.is_underperforming(mixture_sources, class_counts)
        self.is_net_active = not learners.is_underperforming(net_sources, class_counts)
