"""The k-Best-Accuracy-Trend (k-BAT) mechanism."""

from ...errors import validate_count
from ...numerics.arrays import Array
from ..base import Ensemble
from ..voters import Voters
from . import delegation_functions, metrics
from .batch_ensemble import BatchEnsemble, BatchMechanism


class KBAT(BatchMechanism):
    """The `k` voters whose score is rising fastest learn. All voters predict, with weight 1.

    Every voter learns until the window is full.

    Parameters
    ----------
    k
        The number of gurus that learn each batch. A tie for the best trend adds more.
    window
        The number of batches over which a trend is computed. It must suit the length of a context.
    metric
        `"accuracy"`, `"balanced_accuracy"`, `"f1"`, `"precision"`, `"recall"`, or a function of `(y_true, y_pred)`.
    delegation
        The function by which the other voters select a better voter: `"random_better"`,
        `"proportional_better"`, `"proportional_weighted"` or `"max_diversity"`.

    References
    ----------
    [^1]: Blair, Armstrong and Larson (2024). Liquid Ensemble Selection for Continual Learning, section 4.1.
    """

    title = "k-BAT"

    def __init__(
        self, k: int = 1, window: int = 50, metric: metrics.Metric = "accuracy", delegation: str = "proportional_better"
    ) -> None:
        validate_count("k", k)
        validate_count("window", window, 2)
        metrics.require_metric(metric)
        if delegation not in delegation_functions.DELEGATION_FUNCTIONS:
            raise ValueError(
                f"delegation must be one of {', '.join(delegation_functions.DELEGATION_FUNCTIONS)}, not {delegation!r}"
            )
        self.k = k
        self.window = window
        self.metric = metric
        self.delegation = delegation

    def create_ensemble(self, voters: Voters) -> Ensemble:
        return KBATEnsemble(voters, self)


class KBATEnsemble(BatchEnsemble):
    """Selects the `k` voters with the highest score trend as students."""

    def __init__(self, voters: Voters, settings: KBAT) -> None:
        validate_count(f"n_voters, with {settings.k} learning at a time,", len(voters), settings.k)
        super().__init__(voters, settings.window, settings.metric)
        self.k = settings.k
        self.delegation_function = delegation_functions.DELEGATION_FUNCTIONS[settings.delegation]

    def select_students(self, probabilities: Array) -> None:
        if self.score_history.is_full:
            trends = self.score_history.compute_trends()
            self.student_delegations = delegation_functions.sample_delegations(
                trends, self.k, self.delegation_function, self.student_delegations, probabilities, self.voters.rng
            )
