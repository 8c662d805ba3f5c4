"""Protocols and scores for classifiers on drifting streams."""

from liquid_stream.evaluation.protocols import (
    RowByRow,
    accuracy_matrix,
    ordered,
    prequential,
    retained,
    score_on,
    train,
)
from liquid_stream.evaluation.scores import Score, backward_transfer, final_accuracy, forgetting, forward_transfer
from liquid_stream.probability_scores import ProbabilityScores

__all__ = [
    "ProbabilityScores",
    "RowByRow",
    "Score",
    "accuracy_matrix",
    "backward_transfer",
    "final_accuracy",
    "forgetting",
    "forward_transfer",
    "ordered",
    "prequential",
    "retained",
    "score_on",
    "train",
]
