"""A process that serves the models that a Spark job publishes."""

import logging
import time
from collections import Counter
from typing import override

from liquid_service.checkpoints.model_factory import create_initial_model
from liquid_service.join.health import LabelHealth
from liquid_service.log.read_only import ReadOnlyLog
from liquid_service.node import Node
from liquid_service.published.directory import ModelDirectory
from liquid_service.published.loader import ModelLoader
from liquid_service.settings import Settings
from liquid_service.state.keyed_view import KeyedView
from liquid_service.state.trainer_state import ServingView
from liquid_stream import KeyedClassifier, warm_up

logger = logging.getLogger(__name__)


class PublishedModelNode(Node):
    """A replica that loads the models in `models_from`, and lists that directory again every `snapshot_seconds`."""

    log: ReadOnlyLog

    def __init__(self, settings: Settings) -> None:
        assert settings.models_from is not None
        template, _ = create_initial_model(settings)
        self._template = template.frozen()
        options = settings.key_options
        options["spill_directory"] = None  # this process has no state directory
        self._loader = ModelLoader(ModelDirectory(settings.models_from), KeyedClassifier(template, **options))
        super().__init__(settings)

    @override
    def _run_loop(self) -> None:
        warm_up()
        while not self.stop_event.is_set():
            self._load_models()
            self.stop_event.wait(self.settings.snapshot_seconds)

    def _load_models(self) -> None:
        start_time = time.monotonic()
        try:
            has_changed = self._loader.load_changes(self.stop_event)
        except OSError as error:
            message = f"models_from cannot be listed: {error}"
            if message != self.controls.pause_reason:
                logger.warning("Retrying, because %s", message)
            self.controls.pause_reason = message
            return
        if has_changed or self.view is None:
            self.view = self._create_view()
        errors = self._loader.errors
        self.controls.pause_reason = errors[0] if errors else None
        if not errors:
            self.log.last_current_time = start_time

    def _create_view(self) -> ServingView:
        classifier = self._loader.classifier.frozen()
        statistics = classifier.statistics
        rows_learned = sum(entry.rows_learned for entry in statistics.values())
        keys = KeyedView(classifier, statistics, rows_learned, self._export_key)
        return ServingView(self._template, self._loader.version, {}, Counter(), LabelHealth(), None, keys)

    def _export_key(self, key: str) -> bytes | None:
        try:
            return self._loader.classifier.export_key(key)
        except KeyError:
            return None
