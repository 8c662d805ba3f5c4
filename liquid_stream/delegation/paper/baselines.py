"""The paper's two baselines."""

from ..base import Ensemble
from ..voters import Voters
from .batch_ensemble import BatchEnsemble, BatchMechanism


class FullEnsemble(BatchMechanism):
    """No voter delegates: every voter learns every batch and votes with weight 1."""

    title = "Full ensemble"

    def create_ensemble(self, voters: Voters) -> Ensemble:
        return BatchEnsemble(voters)


class SingleLearner(BatchMechanism):
    """Every voter delegates to the first voter, which alone learns and predicts."""

    title = "Single net"

    def create_ensemble(self, voters: Voters) -> Ensemble:
        ensemble = BatchEnsemble(voters)
        ensemble.student_delegations[:] = 0
        ensemble.expert_delegations[:] = 0
        return ensemble
