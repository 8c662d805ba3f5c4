"""Student-Expert delegation."""

from ...errors import validate_count
from ...numerics.arrays import Array
from ..base import Ensemble
from ..voters import Voters
from . import delegation_functions, metrics
from .batch_ensemble import BatchMechanism
from .kbat import KBAT, KBATEnsemble


class StudentExpert(BatchMechanism):
    """k-BAT selects the students, and the voters that were most accurate on the last labelled batch predict.

    To adapt to a test stream it needs that stream's labels: pass them to `observe_many`.

    Parameters
    ----------
    students
        The number of gurus that learn each batch.
    experts
        The number of gurus that predict. A tie for the best accuracy adds more.
    window
        The number of batches over which a trend is computed. It must suit the length of a context.
    metric
        The score whose trend selects the students. See `KBAT`.

    References
    ----------
    [^1]: Blair, Armstrong and Larson (2024). Liquid Ensemble Selection for Continual Learning, section 4.3.
    """

    title = "Student-Expert"

    def __init__(
        self, students: int = 1, experts: int = 1, window: int = 50, metric: metrics.Metric = "accuracy"
    ) -> None:
        validate_count("students", students)
        validate_count("experts", experts)
        validate_count("window", window, 2)
        metrics.require_metric(metric)
        self.students = students
        self.experts = experts
        self.window = window
        self.metric = metric

    def create_ensemble(self, voters: Voters) -> Ensemble:
        return _StudentExpertEnsemble(voters, self)


class _StudentExpertEnsemble(KBATEnsemble):
    """Also selects the `expert_count` voters with the highest accuracy on the last batch as experts."""

    def __init__(self, voters: Voters, settings: StudentExpert) -> None:
        validate_count(f"n_voters, with {settings.experts} experts,", len(voters), settings.experts)
        super().__init__(voters, KBAT(settings.students, settings.window, settings.metric))
        self.expert_count = settings.experts

    def select_experts(self, accuracy: Array, probabilities: Array) -> None:
        self.expert_delegations = delegation_functions.sample_delegations(
            accuracy,
            self.expert_count,
            self.delegation_function,
            self.expert_delegations,
            probabilities,
            self.voters.rng,
        )
