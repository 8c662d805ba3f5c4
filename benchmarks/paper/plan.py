"""The experiments: the two streams, the methods, and the number of seeds for each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import liquid_stream as ls
from liquid_stream import classics
from liquid_stream.datasets import Scenario, rotated_mnist, split_mnist

BATCH_SIZE = 128
SINGLE_NET_HIDDEN_SIZES = (512, 64)  # 435,402 weights; eight voters have 440,400
REPLAY_BUFFER_ROWS = 2_000
QUICK_MODE_DIVISOR = 20  # quick mode divides the rows and the windows by this
METRICS = ("accuracy", "balanced_accuracy", "f1")
DELEGATION_FUNCTIONS = ("random_better", "proportional_better", "proportional_weighted", "max_diversity")
GURU_COUNTS = {8: (1, 2, 3, 4), 30: (1, 3, 5, 7, 9, 11)}  # the values of k tried for each number of voters
BASELINE_NAMES = ("GEM", "Replay", "MIR", "CWR", "LwF", "MAS", "RWalk", "EWC", "SI")
SEED_COUNT = 10


@dataclass(frozen=True)
class StreamConfig:
    """A benchmark, with the settings that the paper's table uses on it."""

    name: str
    load_scenario: Callable[..., Scenario]
    window: int
    k: int
    metric: str
    delegation: str
    reduced_seed_count: int  # for the slower rows of the table
    sweep_seed_count: int  # for each setting in the figures
    quick: bool = False

    def to_quick_mode(self) -> StreamConfig:
        return replace(self, window=max(self.window // QUICK_MODE_DIVISOR, 3), quick=True)


SPLIT_MNIST = StreamConfig(
    "split", split_mnist, 50, 1, "balanced_accuracy", "proportional_better", reduced_seed_count=5, sweep_seed_count=3
)
ROTATED_MNIST = StreamConfig(
    "rotated", rotated_mnist, 400, 2, "f1", "random_better", reduced_seed_count=3, sweep_seed_count=2
)


@dataclass(frozen=True)
class MethodConfig:
    """A method to evaluate.

    Attributes
    ----------
    name
        The method's key in the results, and its title in the tables.
    build_model
        Creates the model from the keyword argument `seed`.
    seed_count
        The number of experiments, with seeds from 0.
    raw_pixels
        Whether the model receives pixels that are not normalised.
    task_at_test
        Whether the model receives the task of the test rows.
    traced_fields
        The fields to record for each training batch. If there are any, the model is not tested.
    """

    name: str
    build_model: Callable[..., Any]
    seed_count: int
    raw_pixels: bool = False
    task_at_test: bool = False
    traced_fields: tuple[str, ...] = ()


class Experiment(NamedTuple):
    stream: StreamConfig
    method: MethodConfig
    seed: int

    @property
    def name(self) -> str:
        return f"{self.stream.name}/{self.method.name}/{self.seed}"


def get_table_methods(stream: StreamConfig) -> list[MethodConfig]:
    """Return the rows of Table 1 or 2."""
    k = stream.k
    create_classic_method = partial(MethodConfig, seed_count=stream.reduced_seed_count, raw_pixels=True)
    return [
        MethodConfig("default", lambda seed: ls.LiquidClassifier(seed=seed), SEED_COUNT, raw_pixels=True),
        _create_paper_method(
            "Student-Expert", lambda: ls.StudentExpert(students=k, experts=k, window=stream.window), SEED_COUNT
        ),
        replace(create_kbat_method(stream), name="k-BAT", seed_count=SEED_COUNT),
        _create_paper_method("Full Ensemble", ls.FullEnsemble, stream.reduced_seed_count),
        _create_paper_method(
            "Single Learner", ls.SingleLearner, SEED_COUNT, n_voters=1, hidden=SINGLE_NET_HIDDEN_SIZES
        ),
        create_classic_method("ICaRL", lambda seed: classics.ICaRL(exemplars=REPLAY_BUFFER_ROWS, seed=seed)),
        create_classic_method("LwF with task", lambda seed: classics.LwF(seed=seed), task_at_test=True),
        create_classic_method(
            "ProgressiveNet with task", lambda seed: classics.ProgressiveNet(seed=seed), task_at_test=True
        ),
        *(
            MethodConfig(f"Avalanche {name}", partial(_create_baseline, name), stream.reduced_seed_count)
            for name in BASELINE_NAMES
        ),
    ]


def create_kbat_method(stream: StreamConfig, voter_count: int = 8, **overrides: Any) -> MethodConfig:
    """Return k-BAT with the table's settings, updated with `overrides`."""
    settings: dict[str, Any] = {"k": stream.k, "metric": stream.metric, "delegation": stream.delegation}
    settings |= overrides
    name = f"k-BAT {voter_count} " + " ".join(map(str, settings.values()))
    return _create_paper_method(
        name, lambda: ls.KBAT(window=stream.window, **settings), stream.sweep_seed_count, n_voters=voter_count
    )


def get_grid_methods(stream: StreamConfig, voter_count: int = 8) -> dict[tuple[int, str], MethodConfig]:
    """Return k-BAT for every pair of k and metric, for Figures 4 and 5."""
    return {
        (k, metric): create_kbat_method(stream, voter_count, k=k, metric=metric)
        for k, metric in product(GURU_COUNTS[voter_count], METRICS)
    }


def get_delegation_methods(stream: StreamConfig) -> dict[str, MethodConfig]:
    """Return k-BAT for every delegation function, for Figure 6."""
    return {name: create_kbat_method(stream, delegation=name) for name in DELEGATION_FUNCTIONS}


def get_activity_method(stream: StreamConfig) -> MethodConfig:
    """Return the method whose students and scores are traced for Figure 2."""
    return replace(
        create_kbat_method(stream, voters=5, metric="accuracy"),
        name="activity",
        seed_count=1,
        traced_fields=("students", "scores"),
    )


def get_curve_methods(stream: StreamConfig) -> dict[str, MethodConfig]:
    """Return the methods whose learning curves are traced for Figure 3, by legend label."""
    seed_count = stream.reduced_seed_count
    methods = {
        method.name: replace(method, name=f"{method.name} curve", seed_count=seed_count, traced_fields=("curve",))
        for method in get_table_methods(stream)
        if method.name in ("default", "k-BAT", "Full Ensemble", "Single Learner")
    }
    methods["k-BAT's gurus, after learning"] = replace(
        create_kbat_method(stream, metric="accuracy"),
        name="k-BAT gurus curve",
        seed_count=seed_count,
        traced_fields=("gurus",),
    )
    return methods


def iter_experiments(quick: bool = False) -> Iterator[Experiment]:
    """Yield every experiment once. Those that use the same data are consecutive, so that it is loaded once."""
    for full_stream in (SPLIT_MNIST, ROTATED_MNIST):
        stream = full_stream.to_quick_mode() if quick else full_stream
        methods = [
            *get_table_methods(stream),
            *get_grid_methods(stream).values(),
            *get_delegation_methods(stream).values(),
        ]
        if full_stream is SPLIT_MNIST:
            methods += [
                *get_grid_methods(stream, 30).values(),
                *get_curve_methods(stream).values(),
                get_activity_method(stream),
            ]
        methods_by_name = {method.name: method for method in methods}
        methods = sorted(methods_by_name.values(), key=lambda method: method.raw_pixels)
        for seed in range(1 if quick else SEED_COUNT):
            yield from (Experiment(stream, method, seed) for method in methods if seed < method.seed_count)


def _create_paper_method(
    name: str, create_mechanism: Callable[[], Any], seed_count: int, **parameters: Any
) -> MethodConfig:
    def build_model(seed: int) -> ls.LiquidClassifier:
        return ls.LiquidClassifier.from_paper(create_mechanism(), classes=range(10), seed=seed, **parameters)

    return MethodConfig(name, build_model, seed_count)


def _create_baseline(name: str, seed: int) -> Any:
    from benchmarks.paper.baselines import AvalancheBaseline  # only these runs need Avalanche

    return AvalancheBaseline(name, seed)
