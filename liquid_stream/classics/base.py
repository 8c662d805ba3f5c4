"""Base classes of the classic methods, which are told where each task begins and train by mini-batch Adam."""

import abc
import dataclasses
import inspect
import math
import os
from pathlib import Path
from typing import Any, Self

import numpy as np

from .. import snapshot
from ..base import StreamClassifier
from ..delegation.voters import get_default_rows_per_step
from ..errors import SnapshotError, validate_count, validate_hidden_layers, validate_positive
from ..learners.nets.net import Net
from ..numerics.arrays import Array
from ..numerics.interrupts import handle_pending_signals
from ..numerics.locking import synchronized
from ..preprocessing.scaler import OnlineScaler, RefitSchedule
from ..schema.batch import Batch
from ..schema.block import Block
from ..schema.limits import Limits
from ..schema.schema import Schema
from ..state import Stateful

REFERENCE_STEP_ROWS = 16
"""`learning_rate` is the step size for this many rows. It is scaled by the square root of the rows in a step."""


class TaskClassifier(StreamClassifier):
    """A classifier that learns a sequence of tasks. If `begin_task` is never called, the whole stream is task 0.

    A subclass stores each constructor parameter in an attribute of the same name, as River requires, and adds what it
    learns to the snapshot by extending `_get_components`, or `_get_state` and `_set_state`.
    """

    def __init__(
        self,
        hidden: tuple[int, ...],
        learning_rate: float,
        rows_per_step: int | None,
        limits: Limits | None,
        seed: int | None,
    ) -> None:
        validate_hidden_layers(hidden)
        validate_positive("learning_rate", learning_rate)
        if rows_per_step is not None:
            validate_count("rows_per_step", rows_per_step)
        super().__init__(Schema(limits, detects_identifiers=False))  # target encodings would change a frozen task
        self.hidden = tuple(hidden)
        self.learning_rate = learning_rate
        self.rows_per_step = rows_per_step
        self.limits = limits
        self.seed = seed
        self._rng = np.random.default_rng(seed)
        self._scaler = OnlineScaler()
        self._task_classes: list[dict[int, int]] = []  # per task, from a class index to its index within the task
        self._task_row_count = 0
        self._refit_schedule = RefitSchedule()

    @abc.abstractmethod
    def _initialize_task(self) -> None:
        """Preserve the result of the earlier tasks. Called before the first training step of each task."""

    @abc.abstractmethod
    def _train_step(self, block: Block, y: Array, w: Array) -> None:
        """Take one optimizer step on an unscaled `block`, with class indices `y` and sample weights `w`."""

    def _compensate_rescaling(self, gain: Array, shift: Array) -> None:
        """Preserve the outputs for earlier tasks, given that new input = old input * `gain` + `shift`."""

    @synchronized
    def begin_task(self) -> None:
        """Start the next task. Call it before each task, including the first. Tasks are numbered from 0."""
        self._task_classes.append({})
        self._task_row_count = 0
        self._refit_schedule = RefitSchedule()

    @property
    @synchronized
    def tasks(self) -> tuple[tuple[object, ...], ...]:
        """The labels seen in each task."""
        return tuple(tuple(self.labels[class_index] for class_index in classes) for classes in self._task_classes)

    @property
    @synchronized
    def rows_learned(self) -> int:
        """The number of rows learned in all tasks."""
        return self._schema.columns.presence.row_count

    @property
    def _mutable_attributes(self) -> set[str]:
        return {"learning_rate", "rows_per_step"}

    def _learn_batch(self, batch: Batch, y: Array, w: Array) -> None:
        if not self._task_classes:
            self.begin_task()
        if not self._task_row_count:
            self._initialize_task()
        task_classes = self._task_classes[-1]
        for class_index in sorted(set(y.tolist()) - task_classes.keys()):
            task_classes[class_index] = len(task_classes)
        rows_per_step = self.rows_per_step or get_default_rows_per_step(len(self._schema.features))
        for rows in batch.get_block_slices(rows_per_step):
            self._lock.begin_update()
            row_count = rows.stop - rows.start
            block = self._schema.build_training_block(batch, rows, y[rows], w[rows])
            self._scaler.update_statistics(block)
            self._task_row_count += row_count
            if self._task_row_count >= self._refit_schedule.next_refit_row:
                self._refit_schedule.record_refit(self._task_row_count, row_count)
                self._compensate_rescaling(*self._scaler.refit_transforms())
            self._train_step(block, y[rows], w[rows])
            self._lock.end_update()
            handle_pending_signals()

    def _apply_gradient(self, net: Net, inputs: Block, gradient: Array) -> None:
        """Take one Adam step, given the loss's `gradient` with respect to the logits, of shape (n_rows, n_outputs)."""
        step_size = self.learning_rate * math.sqrt(len(gradient) / REFERENCE_STEP_ROWS)
        net.apply_logit_gradient(inputs, np.ascontiguousarray(gradient, np.float32), step_size)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a snapshot of the parameters and of all training state to `path`.

        The write is atomic: after a crash, `path` holds either its previous content or the whole snapshot.
        """
        snapshot.write_atomically(path, self._pack_snapshot())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model that `save` wrote. It predicts and continues training exactly as the saved model would.

        Raises
        ------
        SnapshotError
            If the file is not a valid snapshot, or was saved by another class.
        """
        state = snapshot.unpack_snapshot(Path(path).read_bytes())
        saved_class = state.get("model_class", "LiquidClassifier")  # whose snapshots do not name their class
        if saved_class != cls.__name__:
            raise SnapshotError(
                f"{os.fspath(path)} was saved by {saved_class}, not by {cls.__name__}: use {saved_class}.load()"
            )
        params = state["params"]
        if params.get("limits") is not None:
            params["limits"] = Limits(**params["limits"])
        model = cls(**params)
        model._set_state(state)
        return model

    @synchronized
    def _pack_snapshot(self) -> bytes:
        params = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
        if params.get("limits") is not None:
            params["limits"] = dataclasses.asdict(params["limits"])
        # The state refers to the live arrays, so it is serialized under the lock.
        return snapshot.pack_snapshot({"model_class": type(self).__name__, "params": params, **self._get_state()}, {})

    def _get_components(self) -> dict[str, Stateful]:
        """Return the stateful components, by their keys in the snapshot. Renaming a key requires a migration."""
        return {"schema": self._schema, "scaler": self._scaler, "refit_schedule": self._refit_schedule}

    def _get_state(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "task_classes": [list(classes) for classes in self._task_classes],
            "task_row_count": self._task_row_count,
            **{key: component.get_state() for key, component in self._get_components().items()},
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        self._task_classes = [
            {class_index: i for i, class_index in enumerate(class_indices)} for class_indices in state["task_classes"]
        ]
        self._task_row_count = state["task_row_count"]
        for key, component in self._get_components().items():
            component.set_state(state[key])


class DistillationClassifier(TaskClassifier):
    """One net for all tasks, with a teacher: a frozen copy of the net from the start of the current task."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._net = Net(self.hidden)
        self._teacher = Net(self.hidden)

    def _grow_net(self, n_outputs: int) -> None:
        """Initialize the net, or extend it to the schema's features and to `n_outputs` outputs."""
        is_first_step = not self._net.n_classes
        self._net.prepare_training(len(self._schema.features), n_outputs, self._rng)
        if is_first_step:
            # He initialization, so that hidden features which the first task does not need remain after it.
            for weights, _ in self._net.get_layers()[:-1]:
                weights *= math.sqrt(6)

    def _initialize_task(self) -> None:
        self._teacher = self._net.copy(inference_only=True)

    def _compensate_rescaling(self, gain: Array, shift: Array) -> None:
        if self._teacher.n_classes:
            self._teacher.apply_input_rescaling(gain, shift)
            self._net.apply_input_rescaling(gain, shift)

    def _get_components(self) -> dict[str, Stateful]:
        return super()._get_components() | {"net": self._net, "teacher": self._teacher}
