"""The models that can be compared, by name."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from liquid_stream import LiquidClassifier
from liquid_stream.delegation import MECHANISMS, Mechanism, SingleLearner, Territories, normalize_mechanism_name
from liquid_stream.delegation.linear_experts import LinearExperts
from liquid_stream.evaluation.protocols import RowByRow


class ModelSpec(NamedTuple):
    """A display title, and a function that creates the model from a seed."""

    title: str
    factory: Callable[[int], Any]


def _create_liquid_classifier(mechanism_class: type[Mechanism], seed: int, **parameters: Any) -> LiquidClassifier:
    return LiquidClassifier(mechanism_class(), seed=seed, **parameters)


def _create_classic_model(class_name: str, seed: int) -> Any:
    from liquid_stream import classics

    return getattr(classics, class_name)(seed=seed)


def _create_river_forest(seed: int) -> RowByRow:
    from river.forest import ARFClassifier

    return RowByRow(ARFClassifier(seed=seed))


MODEL_SPECS = {
    **{
        normalize_mechanism_name(name, "-"): ModelSpec(
            mechanism_class.title, partial(_create_liquid_classifier, mechanism_class)
        )
        for name, mechanism_class in MECHANISMS.items()
        if mechanism_class is not SingleLearner
    },
    "fast": ModelSpec(LinearExperts.title, partial(_create_liquid_classifier, Territories, preset="fast")),
    "lwf": ModelSpec("LwF", partial(_create_classic_model, "LwF")),
    "icarl": ModelSpec("iCaRL", partial(_create_classic_model, "ICaRL")),
    "progressive": ModelSpec("Progressive net", partial(_create_classic_model, "ProgressiveNet")),
    "single": ModelSpec(SingleLearner.title, partial(_create_liquid_classifier, SingleLearner, n_voters=1)),
    "forest": ModelSpec("River's forest", _create_river_forest),
}
