"""Estimate the label delay of each class, and from that the age at which a row is mature."""

import math

import msgspec

MATURITY_QUANTILE = 0.99
_BINS_PER_OCTAVE = 4
_MIN_DELAY_SECONDS = 0.001
_DECAY_WINDOW_LABELS = 100_000
_BIN_LIFETIME_FACTOR = 4
"""A bin stops counting toward the horizon when it has had no label for this multiple of its own delay."""
_MAX_OUTLIERS = 2
"""Up to this many late labels of a class do not move the horizon."""
_LABELS_PER_OUTLIER = 20
"""One outlier is allowed for every this many labels of minority classes."""
_BALANCED_MINORITY_FRACTION = 0.1
_MIN_MINORITY_LABELS = 20
_HORIZON_GROWTH_THRESHOLD = 1.1
_SETTLING_FRACTION = 0.05
"""A bulk upload of labels shows its longest delay only once it is complete. So when one may have begun, or the horizon
has grown by the factor `_HORIZON_GROWTH_THRESHOLD`, the horizon is unreliable for this fraction of its length."""
_MIN_OBSERVED_HORIZONS = 2
"""Delays longer than the stream's age cannot be observed, so a rare class must be seen over this many horizons."""
_REFRESH_INTERVAL_LABELS = 1024


class DelayBin(msgspec.Struct, array_like=True, gc=False):
    count: float = 0.0
    max_delay: float = 0.0
    last_seen: float = 0.0


class LabelDelays(msgspec.Struct):
    """A decaying histogram of the label delay for each class, in seconds of event time.

    Attributes
    ----------
    histograms
        Logarithmic bins by class index and bin index.
    horizon
        The `MATURITY_QUANTILE` of the delay of the slowest class.
    """

    histograms: dict[int, dict[int, DelayBin]] = {}
    class_counts: dict[int, float] = {}
    label_count: float = 0.0
    minority_count: float = 0.0
    first_event_time: float | None = None
    last_minority_time: float = 0.0
    horizon: float = 0.0
    settled_horizon: float = 0.0
    settled_at: float = 0.0
    refreshed_at: float = 0.0
    labels_since_refresh: int = 0

    def record_delay(self, class_index: int, delay: float, now: float) -> None:
        if now and (self.first_event_time is None or now - delay < self.first_event_time):
            self.first_event_time = now - delay
        histogram = self.histograms.setdefault(class_index, {})
        bin_index = int(_BINS_PER_OCTAVE * math.log2(1 + delay / _MIN_DELAY_SECONDS))
        if bin_index not in histogram:
            histogram[bin_index] = DelayBin()
        delay_bin = histogram[bin_index]
        delay_bin.count += 1
        delay_bin.max_delay = max(delay_bin.max_delay, delay)
        delay_bin.last_seen = now
        class_count = self.class_counts.get(class_index, 0) + 1
        self.class_counts[class_index] = class_count
        self.minority_count = min(self.minority_count + 1, self.label_count + 1 - class_count)
        self.label_count += 1
        if 2 * class_count <= self.label_count:
            if now - self.last_minority_time > _SETTLING_FRACTION * self.horizon:  # a bulk upload may have begun
                self.settled_at = max(self.settled_at, now + _SETTLING_FRACTION * self.horizon)
            self.last_minority_time = now
        self.labels_since_refresh += 1
        if self.label_count > _DECAY_WINDOW_LABELS:
            self._halve_counts()
        if delay > self.horizon:
            self._set_horizon(max(self.horizon, self._compute_class_horizon(class_index, now)), now)

    def _halve_counts(self) -> None:
        self.label_count /= 2
        self.minority_count /= 2
        for class_index, histogram in self.histograms.items():
            self.class_counts[class_index] /= 2
            for delay_bin in histogram.values():
                delay_bin.count /= 2

    def is_mature(self, age: float, now: float) -> bool:
        """Whether the labels of rows of this age have arrived, as far as they ever will."""
        if len(self.histograms) < 2:
            return False
        if self.labels_since_refresh >= _REFRESH_INTERVAL_LABELS or now - self.refreshed_at > self.horizon:
            self._set_horizon(max(self._compute_class_horizon(index, now) for index in self.histograms), now)
            self.refreshed_at = now
            self.labels_since_refresh = 0
        return age >= self.horizon and self._is_horizon_reliable(now)

    def _is_horizon_reliable(self, now: float) -> bool:
        """If nearly all labels are of one class, the others must have been observed for long enough."""
        if self.minority_count >= _BALANCED_MINORITY_FRACTION * self.label_count:
            return True
        observed_seconds = self.last_minority_time - (self.first_event_time or 0)
        return (
            self.minority_count >= _MIN_MINORITY_LABELS
            and observed_seconds >= _MIN_OBSERVED_HORIZONS * self.horizon
            and now >= self.settled_at
        )

    def _set_horizon(self, horizon: float, now: float) -> None:
        if horizon > _HORIZON_GROWTH_THRESHOLD * self.settled_horizon:
            self.settled_at = now + _SETTLING_FRACTION * horizon
            self.settled_horizon = horizon
        self.settled_horizon = min(self.settled_horizon, horizon)
        self.horizon = horizon

    def _compute_class_horizon(self, class_index: int, now: float) -> float:
        outlier_count = min(_MAX_OUTLIERS, self.minority_count // _LABELS_PER_OUTLIER)
        excess = max((1 - MATURITY_QUANTILE) * self.class_counts[class_index], outlier_count)
        return self._find_delay_exceeded_by(class_index, excess, now)

    def compute_quantile(self, class_index: int, quantile: float) -> float:
        """Return a quantile of a class's delay, rounded up to the longest delay in its bin."""
        return self._find_delay_exceeded_by(class_index, (1 - quantile) * self.class_counts[class_index], -math.inf)

    def _find_delay_exceeded_by(self, class_index: int, label_count: float, now: float) -> float:
        for _, delay_bin in sorted(self.histograms[class_index].items(), reverse=True):
            if now - delay_bin.last_seen <= _BIN_LIFETIME_FACTOR * delay_bin.max_delay:
                label_count -= delay_bin.count
                if label_count < 0:
                    return delay_bin.max_delay
        return 0.0
