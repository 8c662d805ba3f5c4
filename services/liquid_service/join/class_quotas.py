"""A token bucket for each class, which keeps overdue labels from being learned as a run of one class."""

import msgspec

MAX_RELATIVE_RATE = 1.5
"""Overdue labels raise a class's rate among the learned rows to at most this multiple of its base rate."""
MIN_BURST = 8
BURST_ROWS = 128
"""A bucket holds the class's share of `BURST_ROWS` rows, and at least `MIN_BURST`."""
_DECAY_WINDOW_LABELS = 100_000


class ClassQuota(msgspec.Struct, array_like=True, gc=False):
    """`spent_tokens` is how far the bucket was below full after `updated_at` released rows."""

    label_count: float = 0.0
    spent_tokens: float = 0.0
    updated_at: int = 0


class ClassQuotas(msgspec.Struct):
    """Each released row takes a token from its own class's bucket, and refills all buckets by their base rates."""

    quotas: dict[int, ClassQuota] = {}
    label_count: float = 0.0
    released_count: int = 0

    def count_label(self, class_index: int) -> None:
        """Update the base rates with a label that has arrived or was assumed."""
        if class_index not in self.quotas:
            self.quotas[class_index] = ClassQuota()
        self.quotas[class_index].label_count += 1
        self.label_count += 1
        if self.label_count > _DECAY_WINDOW_LABELS:
            self.label_count /= 2
            for quota in self.quotas.values():
                quota.label_count /= 2

    def has_token(self, class_index: int) -> bool:
        spent_tokens, capacity = self._compute_level(self.quotas[class_index])
        return spent_tokens + 1 <= capacity

    def take_token(self, class_index: int) -> None:
        quota = self.quotas[class_index]
        spent_tokens, capacity = self._compute_level(quota)
        quota.spent_tokens = min(spent_tokens + 1, 2 * capacity)  # rows in event order may overdraw it
        quota.updated_at = self.released_count
        self.released_count += 1

    def _compute_level(self, quota: ClassQuota) -> tuple[float, float]:
        """Return the bucket's spent tokens and its capacity."""
        base_rate = quota.label_count / self.label_count
        refill = MAX_RELATIVE_RATE * base_rate * (self.released_count - quota.updated_at)
        return max(quota.spent_tokens - refill, 0), max(MIN_BURST, BURST_ROWS * base_rate)
