"""Statistics of the label stream that reveal a broken source."""

import math

import msgspec

_MIN_LABEL_GAP_SECONDS = 600
_FIRST_LABEL_TIMEOUT_SECONDS = 86_400
_MIN_MISSED_LABELS = 10
_MIN_UNLABELLED_ROWS = 100
_MIN_RUN_LABELS = 20
_ANOMALY_FACTOR = 3
"""A gap between labels or a run of one class is abnormal at this multiple of the longest recent one."""
_PEAK_DECAY_PERIODS = 30
"""The longest gap or run decays with a time constant of this multiple of its length."""
_DECAY_WINDOW_ROWS = 10_000


class LabelActivity(msgspec.Struct):
    """Gaps and runs in the label stream. Times are event times in seconds.

    Attributes
    ----------
    last_label_time
        The time of the last label, or of the first row if there has been none.
    run_length
        How many of the latest labels are all of the class `run_class`.
    mature_count, labelled_count
        Decaying counts of the mature rows, and of those among them that got a label.
    """

    row_count: int = 0
    label_count: int = 0
    rows_since_label: int = 0
    last_label_time: float = 0.0
    longest_label_gap: float = 0.0
    run_class: int = -1
    run_length: int = 0
    longest_run: float = 0.0
    mature_count: float = 0.0
    labelled_count: float = 0.0

    def record_row(self, now: float) -> None:
        self.row_count += 1
        self.rows_since_label += 1
        self.last_label_time = self.last_label_time or now

    def record_label(self, class_index: int, now: float) -> None:
        self.longest_label_gap = _update_peak(self.longest_label_gap, self.get_seconds_since_label(now))
        self.last_label_time = now
        self.label_count += 1
        self.rows_since_label = 0
        if class_index != self.run_class:
            self.longest_run = _update_peak(self.longest_run, self.run_length)
            self.run_class = class_index
            self.run_length = 0
        self.run_length += 1

    def record_mature_row(self, has_label: bool) -> None:
        self.mature_count += 1
        if has_label:
            self.labelled_count += 1
        if self.mature_count > _DECAY_WINDOW_ROWS:
            self.mature_count /= 2
            self.labelled_count /= 2

    def get_seconds_since_label(self, now: float) -> float:
        return now - self.last_label_time if self.last_label_time else 0.0

    def have_labels_stopped(self, now: float, label_after: float | None) -> bool:
        """Whether rows keep arriving and labels do not. `label_after` is how long the first label may take."""
        gap_seconds = self.get_seconds_since_label(now)
        if not self.label_count:
            timeout_seconds = label_after or _FIRST_LABEL_TIMEOUT_SECONDS
            return self.row_count >= _MIN_UNLABELLED_ROWS and gap_seconds > timeout_seconds
        rows_per_label = (self.row_count - self.rows_since_label) / self.label_count
        has_rows = self.rows_since_label >= max(_MIN_UNLABELLED_ROWS, _MIN_MISSED_LABELS * rows_per_label)
        return has_rows and gap_seconds > max(_MIN_LABEL_GAP_SECONDS, _ANOMALY_FACTOR * self.longest_label_gap)

    @property
    def is_one_class(self) -> bool:
        """Whether the latest labels are all of one class, for much longer than they have been before."""
        return self.run_length >= max(_MIN_RUN_LABELS, _ANOMALY_FACTOR * self.longest_run)


def _update_peak(peak: float, length: float) -> float:
    return max(length, peak * math.exp(-length / (_PEAK_DECAY_PERIODS * peak)) if peak else 0.0)
