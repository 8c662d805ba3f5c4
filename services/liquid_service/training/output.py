"""The results of processing records, apart from the new state."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from liquid_service.errors import FatalError, RejectedError
from liquid_service.log import Record
from liquid_service.messages import schemas
from liquid_service.monitoring.reports import PredictionReport, StepReport

MAX_CONSECUTIVE_FAULTS = 20


@dataclass
class ProcessorOutput:
    """Predictions to publish, records to dead-letter, and events for the metrics."""

    predictions: list[schemas.Prediction] = field(default_factory=list)
    rejections: list[tuple[Record, RejectedError]] = field(default_factory=list)
    reports: list[StepReport | PredictionReport] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


class OutputCollector:
    """Accumulates a `ProcessorOutput`, and raises `FatalError` if too many consecutive records fail unexpectedly."""

    def __init__(self) -> None:
        self.output = ProcessorOutput()
        self._fault_sources: set[Hashable] = set()

    def add_report(self, report: StepReport | PredictionReport) -> None:
        self.output.reports.append(report)
        self._fault_sources.clear()

    def add_rejection(self, record: Record, rejected: RejectedError, key: str | None = None) -> None:
        """The unexpected failures of one `key` count as one, so that they do not stop the other keys."""
        self.output.rejections.append((record, rejected))
        self.output.counts["rejected"] += 1
        if rejected.code == "internal":
            self._fault_sources.add(key or (record.partition_key, record.offset))
            if len(self._fault_sources) >= MAX_CONSECUTIVE_FAULTS:
                raise FatalError(f"{MAX_CONSECUTIVE_FAULTS} consecutive records have failed. Last error: {rejected}")

    def take_output(self) -> ProcessorOutput:
        output = self.output
        self.output = ProcessorOutput()
        return output
