"""`LiquidClassifier`: the public interface of the model."""

import contextlib
import inspect
import os
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np

from . import snapshot
from .base import StreamClassifier
from .decision import DecisionRule
from .delegation import Drift, Mechanism, Territories, graph
from .delegation.linear_experts import LinearExperts
from .delegation.voters import TrainingSettings, Voters
from .encoders import ColumnEncoders
from .errors import InputError, validate_count, validate_hidden_layers, validate_positive
from .explanations import (
    ContextRecord,
    ContextTracker,
    DriftReason,
    FeatureProfile,
    Reason,
    Shift,
    compute_occlusion_reasons,
)
from .learners.nets.net import Net
from .model.drift_log import DriftLog
from .model.online_model import OnlineModel
from .numerics.arrays import Array, pad_array
from .numerics.locking import ModelLock, synchronized
from .parsing.column_types import parse_declared_kinds
from .parsing.labels import validate_labels
from .schema.batch import Batch
from .schema.block import Block
from .schema.column_presence import Missingness
from .schema.limits import Limits
from .schema.sample_weights import validate_sample_weights
from .schema.schema import Schema
from .snapshot.settings import decode_settings, encode_settings
from .verdict import Verdict

if TYPE_CHECKING:
    import torch

type TorchModule = torch.nn.Module
"""An alias is evaluated lazily, so inspecting a signature does not need torch, which takes seconds to import."""

Preset = Literal["default", "fast"]

_NO_LOCK = contextlib.nullcontext()


class LiquidClassifier(StreamClassifier):
    """An ensemble of small learners in which delegation decides which voter learns and which predicts.

    One voter, the student, trains on the stream until it drifts. The others are inactive and retain what they have
    learned. Each row is predicted by the voters in whose territory it falls. There is no replay buffer and no fixed
    schema: features, categories and classes may appear at any time, and values may be missing.

    Parameters
    ----------
    mechanism
        `Territories()` by default. The paper's are `StudentExpert`, `KBAT`, `FullEnsemble` and `SingleLearner`.
    n_voters
        The number of voters, each with one net.
    hidden
        The sizes of each net's hidden layers.
    learning_rate
        Adam's step size. By default it is derived from the number of rows in a step.
    rows_per_step
        The maximum number of rows in one optimiser step. By default it is derived from the number of features.
    max_parameters
        If given, a voter whose loss has plateaued is widened by Net2Net, up to this many parameters.
    scale
        Whether to scale the features. Without scaling, values beyond a million are treated as missing.
    classes
        Labels that have outputs from the start, in this order. Other labels can still appear.
    limits
        Bounds on the number of features, categories and classes. See `Limits`.
    module
        A torch module that replaces the `hidden` layers. Each voter trains its own copy. It maps (n_rows, n_features),
        in the order of `features`, to (n_rows, n_units) for any n_units; the voter adds the output layer.
    device
        The torch device of the nets, such as `"cuda"`.
    seed
        Makes the result reproducible. The global random generators are never used.
    columns
        Column kinds that override the inferred ones, as in `{"zip": "category", "note": "ignore"}`.
    encoders
        A frozen encoder for each column of images or texts, whose vectors replace the column: a model on the Hugging
        Face hub or in a directory, `"torchvision:NAME"`, or a callable from a list of values to a matrix.
    threshold
        With two classes, the minimum probability at which the positive class is predicted.
    abstain
        The prediction is None if no class has at least this probability.
    positive
        The positive one of two classes. By default it is `True`, `1` or `"yes"`, and otherwise the rarer class.
    preset
        With `"fast"`, each voter is one additive model and the student predicts every row. That takes far less time
        and memory, but learns no interactions, and recalls a context only when its labels return.

    Examples
    --------
    >>> from river import datasets, evaluate, metrics
    >>> model = LiquidClassifier(seed=0)
    >>> accuracy = evaluate.progressive_val_score(datasets.ImageSegments(), model, metrics.Accuracy())
    >>> accuracy.get() > 0.9
    True
    >>> model.students, model.rows_learned
    ((0,), 2310)

    References
    ----------
    [^1]: Blair, Armstrong and Larson (2024). Liquid Ensemble Selection for Continual Learning.
    """

    def __init__(
        self,
        mechanism: Mechanism | None = None,
        n_voters: int = 8,
        hidden: tuple[int, ...] = (64, 64),
        learning_rate: float | None = None,
        rows_per_step: int | None = None,
        max_parameters: int | None = None,
        scale: bool = True,
        classes: Iterable[Hashable] | None = None,
        limits: Limits | None = None,
        module: TorchModule | None = None,
        device: str = "cpu",
        seed: int | None = None,
        columns: Mapping[Any, str] | None = None,
        encoders: Mapping[Any, Any] | None = None,
        threshold: float | None = None,
        abstain: float | None = None,
        positive: Hashable | None = None,
        preset: Preset = "default",
    ) -> None:
        if not isinstance(mechanism, Mechanism | None):
            raise TypeError(f"mechanism must be one such as Territories() or KBAT(), not {mechanism!r}")
        _validate_preset(preset, mechanism, module)
        validate_count("n_voters", n_voters)
        validate_hidden_layers(hidden)
        if rows_per_step is not None:
            validate_count("rows_per_step", rows_per_step)
        if max_parameters is not None:
            validate_count("max_parameters", max_parameters)
        if learning_rate is not None:
            validate_positive("learning_rate", learning_rate)
        decision_rule = DecisionRule(threshold, abstain, positive)

        self.mechanism = mechanism or Territories()
        self.n_voters = n_voters
        self.hidden = tuple(hidden)
        self.learning_rate = learning_rate
        self.rows_per_step = rows_per_step
        self.max_parameters = max_parameters
        self.scale = scale
        self.classes = (None if classes is None else tuple(classes)) or None  # River cannot clone an empty tuple
        self.module = module
        self.device = device
        self.seed = seed
        self.threshold = decision_rule.threshold
        self.abstain = decision_rule.abstain
        self.positive = decision_rule.positive
        self.preset = preset

        schema = Schema(limits, self.classes or (), columns, module is not None, ColumnEncoders(encoders, device))
        super().__init__(schema)
        nets = [self._create_net() for _ in range(n_voters)]
        voters = Voters(nets, self._training_settings, np.random.default_rng(seed))
        effective_mechanism = LinearExperts() if preset == "fast" else self.mechanism
        ensemble = effective_mechanism.create_ensemble(voters)
        trainer = effective_mechanism.create_trainer(ensemble, schema.label_encoder)
        self._model = OnlineModel(schema, ensemble, trainer, ContextTracker(n_voters), DriftLog())

    @classmethod
    def from_paper(
        cls, mechanism: Mechanism, classes: Iterable[Hashable] | None = None, seed: int | None = None, **settings: Any
    ) -> Self:
        """Create the paper's setup: 8 voters, two hidden layers of 64, one Adam step at 0.001 per batch, no scaling."""
        paper_settings: dict[str, Any] = {"learning_rate": 0.001, "rows_per_step": 1024, "scale": False}
        return cls(mechanism, classes=classes, seed=seed, **paper_settings | settings)

    @property
    def _uses_torch(self) -> bool:
        return self.preset != "fast" and (self.module is not None or self.device != "cpu")

    @property
    def _training_settings(self) -> TrainingSettings:
        return TrainingSettings(self.scale, self.learning_rate, self.rows_per_step, self.max_parameters)

    def _create_net(self) -> Net:
        if not self._uses_torch:
            return Net(self.hidden)
        from .learners.nets.autograd import TorchNet  # torch takes seconds to import

        return TorchNet(self.hidden, self.module, self.device)

    # Learning

    @synchronized
    def learn_one(self, x: dict[Any, Any], y: Any, w: float | None = None) -> None:
        """Learn the row `x` with the label `y` and an optional weight `w`."""
        if w is not None or not self._model.try_learn_row(x, y, self._lock):
            super().learn_one(x, y, w)

    @synchronized
    def predict_learn_many(self, X: Any, y: Any, w: Any = None) -> Verdict:
        """Learn like `learn_many`, and return each row's prediction from before it was learned. Novelty is NaN."""
        rows = self._decode_rows(X)
        if w is not None and not np.all(validate_sample_weights(rows, w)):  # rows of weight 0 are only predicted
            verdict = self.explain_many(rows)
            self.learn_many(rows, y, w)
            return verdict._replace(novelty=np.full(len(rows), np.nan))
        was_trained = self.rows_learned > 0
        missingness: list[Missingness] = []
        batch, class_indices, weights = self._prepare_training_batch(rows, y, w)
        votes = self._model.learn_batch(batch, class_indices, weights, self._lock, missingness) if len(batch) else []
        self._lock.end_update()
        missing_counts = self._schema.count_missing(missingness)
        verdict = Verdict.from_votes(
            self.labels, self.n_voters, len(batch), votes if was_trained else [], missing_counts
        )
        with contextlib.suppress(InputError):  # the rows are learned, so an inapplicable threshold must not raise
            return self._apply_decision_rule(verdict)
        return verdict

    @synchronized
    def observe_many(self, X: Any, y: Any) -> None:
        """Score the voters on labelled rows and select the experts again, without training."""
        self._model.require_trainer()
        batch = self._schema.encode_batch(self._decode_rows(X))
        class_indices = self._schema.label_encoder.find_indices(validate_labels(batch, y))
        self._model.observe_batch(batch, np.array(class_indices, np.int64), self._lock)

    @synchronized
    def check_many(self, X: Any, y: Any, w: Any = None) -> None:
        """Raise the `InputError` with which `learn_many` would refuse this batch, if any. The model is unchanged."""
        net = self._model.ensemble.voters.nets[0]
        self._schema.validate_training_batch(self._decode_rows(X), y, w, net.validate_feature_count)

    @synchronized
    def normalize_labels(self, y: list[Any]) -> list[Any]:
        """Return each label in the form that predictions use for its class. An unknown label is returned as it is."""
        class_indices = self._schema.label_encoder.find_indices(y)
        labels = self.labels
        return [label if index < 0 else labels[index] for label, index in zip(y, class_indices, strict=True)]

    def _prepare_training_batch(self, X: Any, y: Any, w: Any) -> tuple[Batch, Array, Array]:
        self._model.require_trainer()
        validate_feature_count = self._model.ensemble.voters.nets[0].validate_feature_count
        rows = self._decode_rows(X)
        return self._schema.encode_training_batch(rows, y, w, validate_feature_count, self._lock.begin_update)

    def _learn_batch(self, batch: Batch, y: Array, w: Array) -> None:
        self._model.learn_batch(batch, y, w, self._lock)

    # Predicting

    def predict_one(self, x: dict[Any, Any], **kwargs: Any) -> Any:
        """Return the predicted label of the row `x`, or None before any learning or on an abstention."""
        row_predictor = self._model.row_predictor
        if row_predictor is None or self._uses_torch or self.threshold is not None or self.abstain is not None:
            return super().predict_one(x, **kwargs)
        with _NO_LOCK if self._frozen else self._lock.mutex:  # cheaper than `synchronized`; see `predict_label`
            if not self._lock.is_updating and (row := row_predictor.encode_row(x)):
                return row_predictor.predict_label(row)
        return self._predict_one_as_batch(x, kwargs)

    @synchronized
    def _predict_one_as_batch(self, x: dict[Any, Any], options: dict[str, Any]) -> Any:
        return self._select_labels(self._predict_probabilities([x], options))[0]

    def _predict_row_probabilities(self, x: dict[Any, Any], options: dict[str, Any]) -> Array:
        row_predictor = self._model.row_predictor
        if row_predictor is not None and (row := row_predictor.encode_row(x)):
            return row_predictor.predict_probabilities(*row)
        return self._predict_probabilities([x], options)

    def _compute_probabilities(self, batch: Batch, **kwargs: Any) -> Array:
        return self._model.predict_probabilities(batch, allow_threads=self.module is None)

    @synchronized
    def explain_many(self, X: Any) -> Verdict:
        """Return the predictions with their probabilities, each voter's share of them, and each row's novelty."""
        batch = self._schema.encode_batch(self._decode_rows(X))
        votes, missingness = self._model.predict_votes(batch, allow_threads=self.module is None)
        missing_counts = self._schema.count_missing(missingness)
        verdict = Verdict.from_votes(self.labels, self.n_voters, len(batch), votes, missing_counts)
        return self._apply_decision_rule(verdict)

    @property
    def decision_rule(self) -> DecisionRule:
        return DecisionRule(self.threshold, self.abstain, self.positive)

    @property
    @synchronized
    def positive_index(self) -> int | None:
        """With two classes, the index of the positive one in `labels`."""
        class_counts = pad_array(self._model.ensemble.voters.class_counts.sum(0), 2)
        return self.decision_rule.find_positive_index(self.labels, class_counts.tolist())

    def _select_labels(self, probabilities: Array) -> list[Any]:
        if self.threshold is None and self.abstain is None:
            return super()._select_labels(probabilities)
        return self.decision_rule.select_labels(self.labels, probabilities, self.positive_index)

    def _apply_decision_rule(self, verdict: Verdict) -> Verdict:
        if (self.threshold is None and self.abstain is None) or not verdict.labels:
            return verdict
        return verdict._replace(predictions=self._select_labels(verdict.probabilities))

    @synchronized
    def worth_labelling(self, X: Any, n: int) -> list[int]:
        """Return the indices of the `n` most informative rows: those nearest a decision boundary, then novel ones.

        `X` is a batch of rows, or its `Verdict`.
        """
        validate_count("n", n, 0)
        verdict = X if isinstance(X, Verdict) else self.explain_many(X)
        uncertainty = self.decision_rule.compute_uncertainty(verdict.probabilities, self.positive_index)
        priority = uncertainty + (1 - uncertainty) * np.nan_to_num(verdict.novelty) / 2
        return list(np.argsort(-priority, kind="stable")[:n].tolist())

    # Explanations

    @synchronized
    def reasons_many(self, X: Any, most: int = 5) -> list[list[Reason]]:
        """For each row, return up to `most` columns with the largest contributions for or against its prediction."""
        validate_count("most", most)
        batch = self._schema.encode_batch(self._decode_rows(X))
        n_classes = len(self.labels)
        if not (n_classes and len(batch)):
            return [[] for _ in range(len(batch))]

        def predict_block(block: Block) -> Array:
            return self._model.ensemble.predict_probabilities(block, n_classes)

        probabilities = self._compute_probabilities(batch)
        class_indices = DecisionRule(self.threshold).select_labels(range(n_classes), probabilities, self.positive_index)
        return list(compute_occlusion_reasons(self._schema, batch, np.array(class_indices), predict_block, most))

    def reasons_one(self, x: dict[Any, Any], most: int = 5) -> list[Reason]:
        """Return `reasons_many` for one row."""
        return self.reasons_many([x], most)[0]

    @property
    @synchronized
    def drift_reasons(self) -> tuple[DriftReason, ...]:
        """What changed at each of `drifts`. The last entry is refined as more rows arrive."""
        reasons = self._model.context_tracker.get_drift_reasons(self._schema)
        unexplained_count = len(self.drifts) - len(reasons)  # snapshot format 1 stored no reasons
        return (DriftReason((), 0, 0),) * unexplained_count + tuple(reasons)

    @property
    @synchronized
    def contexts(self) -> tuple[ContextRecord, ...]:
        """The stored contexts: the rows in which each occurred, and the columns that distinguish it."""
        return tuple(self._model.context_tracker.build_records(self.rows_learned, self.learned, self._schema))

    @synchronized
    def compute_profile(self, X: Any) -> FeatureProfile:
        """Return summary statistics of the rows, for `shifts`. Profiles can be added together."""
        return FeatureProfile.from_batch(self._schema.encode_batch(self._decode_rows(X)), self._schema)

    @synchronized
    def shifts(self, X: Any) -> list[Shift]:
        """Return the columns in which the rows `X`, or their profile, differ from every context. It needs no labels."""
        profile = X if isinstance(X, FeatureProfile) else self.compute_profile(X)
        return self._model.context_tracker.find_shifts(profile, self._schema)

    # Copies and parameters

    @synchronized
    def frozen(self) -> Self:
        """Return a copy that only predicts. Any number of threads can use it while this model continues to learn."""
        frozen_model = self._create_view()
        frozen_model._lock = ModelLock()
        frozen_model._model = self._model.create_frozen_copy()
        frozen_model._schema = frozen_model._model.schema
        frozen_model._frozen = True
        return frozen_model

    @property
    def _mutable_attributes(self) -> set[str]:
        decision_names = {"threshold", "abstain", "positive"}
        training_names = {"learning_rate", "rows_per_step", "max_parameters", "limits", "columns"}
        return decision_names if self._frozen else decision_names | training_names

    def _set_params(self, params: dict[str, Any]) -> None:
        super()._set_params(params)
        if not self._frozen:
            self._model.ensemble.voters.apply_settings(self._training_settings)

    @property
    def limits(self) -> Limits:
        """The bounds on the model's growth. They can be set on a trained model."""
        return self._schema.limits

    @limits.setter
    @synchronized
    def limits(self, limits: Limits) -> None:
        self._schema.limits = limits

    @property
    def columns(self) -> dict[Hashable, str] | None:
        """The declared column kinds, which can be set on a trained model. `kinds` has those of all columns."""
        return dict(self._schema.columns.declared_kinds) or None

    @columns.setter
    @synchronized
    def columns(self, columns: Mapping[Any, str] | None) -> None:
        self._model.require_trainer()
        parse_declared_kinds(columns)  # raises for an unknown kind, before the update begins
        self._lock.begin_update()
        self._schema.declare_kinds(columns)
        self._lock.end_update()

    @property
    def encoders(self) -> dict[Any, Any] | None:
        """The encoders as they were specified."""
        return self._schema.encoders.specs

    @property
    def encoding(self) -> ColumnEncoders:
        """The loaded encoders. `encoding.encode_rows(Rows.from_input(X))` returns rows that need no more encoding."""
        return self._schema.encoders

    # Learned attributes

    @property
    @synchronized
    def rows_learned(self) -> int:
        """The number of rows that the model has been trained on."""
        return self._model.ensemble.voters.row_count

    @property
    def drift_detected(self) -> bool:
        """Whether the last call that received labels found a drift."""
        return self._model.drift_log.drift_detected

    @property
    def drifts(self) -> tuple[Drift, ...]:
        """The latest drifts, oldest first."""
        return self._model.drift_log.drifts

    @property
    def drift_counts(self) -> dict[str, int]:
        """The total number of drifts to a `"new"` and to a `"recalled"` context."""
        return self._model.drift_log.counts

    @property
    @synchronized
    def students(self) -> tuple[int, ...]:
        """The voters that learn the next batch."""
        return graph.find_active_voters(self._model.ensemble.student_delegations)

    @property
    @synchronized
    def experts(self) -> tuple[int, ...]:
        """The voters that predict."""
        return graph.find_active_voters(self._model.ensemble.expert_delegations)

    @property
    @synchronized
    def delegations(self) -> tuple[int, ...]:
        """For each voter, the voter to which it delegates prediction. An expert delegates to itself."""
        return tuple(self._model.ensemble.expert_delegations.tolist())

    @property
    @synchronized
    def weights(self) -> tuple[int, ...]:
        """The number of votes that each voter holds for prediction."""
        return tuple(graph.compute_guru_weights(self._model.ensemble.expert_delegations).tolist())

    @property
    @synchronized
    def student_delegations(self) -> tuple[int, ...]:
        """For each voter, the voter to which it delegates learning."""
        return tuple(self._model.ensemble.student_delegations.tolist())

    @property
    @synchronized
    def student_weights(self) -> tuple[int, ...]:
        """The number of votes that each voter holds for learning."""
        return tuple(graph.compute_guru_weights(self._model.ensemble.student_delegations).tolist())

    @property
    @synchronized
    def learner_weights(self) -> dict[str, float]:
        """Each type of learner's share of the student's predictions. They sum to 1; one that has delegated has 0."""
        return self._model.ensemble.get_learner_weights()

    @property
    @synchronized
    def scores(self) -> tuple[float, ...]:
        """Each voter's latest score, or NaN."""
        return tuple(self._model.ensemble.score_history.latest_scores.tolist())

    @property
    @synchronized
    def trends(self) -> tuple[float, ...]:
        """The slope of each voter's recent scores."""
        return tuple(self._model.ensemble.score_history.compute_trends().tolist())

    @property
    @synchronized
    def learned(self) -> tuple[dict[Any, int], ...]:
        """For each voter, the number of rows of each class that it has learned."""
        return tuple(
            {label: count for label, count in zip(self.labels, class_counts, strict=False) if count}
            for class_counts in self._model.ensemble.voters.class_counts.tolist()
        )

    # Snapshots

    @property
    @synchronized
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments as JSON, except the device. A function or module is represented by its name."""
        arguments = {name: getattr(self, name) for name in inspect.signature(LiquidClassifier).parameters}
        return encode_settings(arguments | {"encoders": self.encoding.get_manifest()})

    @synchronized
    def to_bytes(self, extra: dict[str, Any] | None = None) -> bytes:
        """Return a snapshot of the whole model. `extra` is any JSON object; `snapshot.read_extra` returns it."""
        self._model.require_trainer()
        has_code = any(map(callable, vars(self.mechanism).values()))
        state = {"settings": self.settings, "has_code": has_code} | self._model.get_state()
        return snapshot.pack_snapshot(state, extra or {})

    @classmethod
    def from_bytes(
        cls,
        data: bytes,
        device: str = "cpu",
        module: TorchModule | None = None,
        mechanism: Mechanism | None = None,
        encoders: Mapping[Any, Any] | None = None,
    ) -> Self:
        """Load a snapshot onto any device. It contains no code, so pass your own `module` or `mechanism` again.

        Its encoders must be on this machine or be specified in `encoders`, and must have the same weights.
        """
        state = snapshot.unpack_snapshot(data)
        settings = decode_settings(state, module, mechanism)
        settings["encoders"] = ColumnEncoders.from_manifest(settings.get("encoders", []), encoders, device).specs
        classifier = cls(**settings, device=device)
        classifier._model.set_state(state)
        return classifier

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot atomically: after a crash, `path` holds either the old file or the new one."""
        snapshot.write_atomically(path, self.to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Load a snapshot file. `options` are those of `from_bytes`."""
        return cls.from_bytes(Path(path).read_bytes(), **options)


def _validate_preset(preset: object, mechanism: Mechanism | None, module: object) -> None:
    if preset not in get_args(Preset):
        raise ValueError(f'preset must be "default" or "fast", not {preset!r}')
    if preset == "fast" and mechanism not in (None, Territories()):
        raise ValueError(f'preset="fast" selects the learners, so it cannot be combined with mechanism={mechanism}')
    if preset == "fast" and module is not None:
        raise ValueError('preset="fast" has no nets, so it cannot be combined with a module')
