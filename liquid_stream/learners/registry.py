"""The learners that are stacked with the nets and the mixture. To add one, subclass `Learner` and register it here."""

from .base import Learner
from .boosting import BoostedTrees
from .detrended import DetrendedRegression
from .discriminant import StreamingLDA
from .embedding_net import EmbeddingNet
from .factorization import FactorizationMachine
from .forest import OnlineRandomForest
from .linear import BayesianLinear
from .moving_means import MovingMeans
from .naive_bayes import NaiveBayes
from .persistence import RecentLabels

LEARNER_CLASSES: dict[str, type[Learner]] = {
    "detrended": DetrendedRegression,
    "linear": BayesianLinear,
    "forest": OnlineRandomForest,
    "means": MovingMeans,
    "discriminant": StreamingLDA,
    "boosting": BoostedTrees,
    "embedding": EmbeddingNet,
    "factorization": FactorizationMachine,
    "bayes": NaiveBayes,
    "persistence": RecentLabels,
}
