"""The summary of the label join that /status, the live page and the metrics show."""

from typing import Literal

import msgspec

from liquid_service.messages import Label

type LabelProblem = Literal["stopped", "one_class"]

PROBLEM_MESSAGES: dict[LabelProblem, str] = {
    "stopped": "Rows keep arriving but their labels do not. Check the label source, label_field and id_field.",
    "one_class": "The labels are all of one class. If only that class is reported, set default_label and label_after.",
}


class ClassDelay(msgspec.Struct):
    """The delay of one class's recent labels, in seconds of event time."""

    label: Label
    count: int
    median_seconds: float
    p99_seconds: float


class LabelHealth(msgspec.Struct):
    """Durations are in seconds of event time.

    Attributes
    ----------
    maturity_seconds
        The age at which a labelled row is learned although earlier rows have no label. None while it is unknown.
    labelled_share
        The fraction of recent mature rows that got a label.
    delays
        The slowest classes first.
    problems
        The detected problems, each with a message that states the remedy.
    """

    maturity_seconds: float | None = None
    labelled_share: float | None = None
    seconds_since_label: float | None = None
    delays: list[ClassDelay] = []
    problems: dict[LabelProblem, str] = {}
