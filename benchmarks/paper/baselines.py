"""The paper's baselines, from Avalanche.

The paper gives no settings for them, so these were chosen here, untuned.
"""

import io
import pickle
import warnings
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import pandas as pd
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.benchmarks.utils.classification_dataset import TaskAwareClassificationDataset
from avalanche.training import Naive, plugins
from avalanche.training.determinism.rng_manager import RNGManager
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.paper.plan import BATCH_SIZE, REPLAY_BUFFER_ROWS, SINGLE_NET_HIDDEN_SIZES
from liquid_stream.datasets import Context

warnings.filterwarnings("ignore", "No loggers specified")


class _SynapticIntelligence(plugins.SynapticIntelligencePlugin):
    """Works around Avalanche 0.6.0, which on a CPU stores views of the weights, not copies, so SI has no effect."""

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        super().before_training_exp(strategy, **kwargs)
        self._clone_tensors(self.ewc_data[0])

    def before_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        super().before_training_iteration(strategy, **kwargs)
        self._clone_tensors(self.syn_data["old_theta"])

    @staticmethod
    def _clone_tensors(saved_weights: dict[str, Any]) -> None:
        for weights in saved_weights.values():
            weights.data = weights.data.clone()


PLUGINS: dict[str, Callable[[nn.Module], Any]] = {
    "GEM": lambda net: plugins.GEMPlugin(patterns_per_experience=REPLAY_BUFFER_ROWS // 5, memory_strength=0.5),
    "Replay": lambda net: plugins.ReplayPlugin(mem_size=REPLAY_BUFFER_ROWS),
    "MIR": lambda net: plugins.MIRPlugin(batch_size_mem=BATCH_SIZE, mem_size=REPLAY_BUFFER_ROWS),
    "CWR": plugins.CWRStarPlugin,
    "LwF": lambda net: plugins.LwFPlugin(),
    "MAS": lambda net: plugins.MASPlugin(),
    "RWalk": lambda net: plugins.RWalkPlugin(),
    "EWC": lambda net: plugins.EWCPlugin(ewc_lambda=1000),
    "SI": lambda net: _SynapticIntelligence(si_lambda=1),
}


class AvalancheBaseline:
    """One net with about as many weights as eight voters, and one output layer for all contexts."""

    def __init__(self, name: str, seed: int) -> None:
        RNGManager.set_random_seeds(seed)
        first_size, second_size = SINGLE_NET_HIDDEN_SIZES
        self.net = nn.Sequential(
            nn.Linear(784, first_size),
            nn.ReLU(),
            nn.Linear(first_size, second_size),
            nn.ReLU(),
            nn.Linear(second_size, 10),
        )
        self.plugin = PLUGINS[name](self.net)
        self.strategy = Naive(
            model=self.net,
            optimizer=torch.optim.Adam(self.net.parameters(), fused=True),
            criterion=nn.CrossEntropyLoss(),
            train_mb_size=BATCH_SIZE,
            plugins=[self.plugin],
            evaluator=None,
        )

    def prepare_training(self, context: Context) -> Callable[[], None]:
        """Build the context's tensors, which is not timed, and return a function that learns them."""
        labels = context.y.tolist()
        dataset = TaskAwareClassificationDataset(
            [TensorDataset(torch.tensor(context.X.to_numpy()), torch.tensor(labels))],
            data_attributes=[
                DataAttribute(labels, "targets"),
                DataAttribute([0] * len(labels), "targets_task_labels", use_in_getitem=True),
            ],
        )
        experience = benchmark_from_datasets(train=[dataset]).train_stream[0]

        def learn_context() -> None:
            # Avalanche's warnings about its internal deprecated calls bypass the filters.
            with warnings.catch_warnings(record=True):
                self.strategy.train(experience, shuffle=False)

        return learn_context

    @torch.no_grad()
    def predict_proba_many(self, X: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame(self.net(torch.tensor(X.to_numpy())).softmax(1).numpy())

    def __getstate__(self) -> bytes:
        """Return the state needed to continue training. Only its size is used; it is never loaded."""
        state = io.BytesIO()
        _StatePickler(state).dump((self.net, self.strategy.optimizer, self.plugin))
        return state.getvalue()


class _StatePickler(pickle.Pickler):
    """Pickles only the rows that Avalanche's buffers select, because the buffers are views of whole contexts."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, AvalancheDataset):
            return list, ([obj[i][0].numpy() for i in range(len(obj))],)
        return (list, ()) if isinstance(obj, GeneratorType) else NotImplemented
