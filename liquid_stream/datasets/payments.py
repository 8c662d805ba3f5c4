"""Synthetic card payments with id columns, a rare positive class, and one drift with a known cause."""

import numpy as np
import pandas as pd

from liquid_stream.datasets.incremental import domain_incremental
from liquid_stream.datasets.scenario import Scenario

ROWS_PER_PHASE = 8_000


def generate_payments(seed: int = 0) -> Scenario:
    """Generate a stream in which fraud is at first large payments on new accounts, and later also card testing.

    Card testing adds small payments through the API channel.
    """
    rng = np.random.default_rng(seed)
    before_drift = _generate_phase(2 * ROWS_PER_PHASE, card_testing_rate=0.0, rng=rng)
    after_drift = _generate_phase(ROWS_PER_PHASE, card_testing_rate=0.25, rng=rng)
    payments = pd.concat([before_drift, after_drift], ignore_index=True)
    context_names = (
        ["ordinary days"] * ROWS_PER_PHASE
        + ["more of those"] * ROWS_PER_PHASE
        + ["card testing"] * (ROWS_PER_PHASE // 2)
        + ["more of that"] * (ROWS_PER_PHASE // 2)
    )
    return domain_incremental(payments.drop(columns="is_fraud"), payments["is_fraud"], context_names, seed=seed)


def _generate_phase(row_count: int, card_testing_rate: float, rng: np.random.Generator) -> pd.DataFrame:
    is_theft = rng.random(row_count) < 0.02
    is_card_testing = rng.random(row_count) < card_testing_rate
    mean_log_amounts = np.where(is_card_testing, 0.5, np.where(is_theft, 5.8, 3.6))
    amounts = rng.lognormal(mean_log_amounts, 0.7)
    return pd.DataFrame(
        {
            "payment_id": [f"p{number:09}" for number in rng.integers(10**9, size=row_count)],
            "customer_id": [f"c{number}" for number in rng.integers(5_000, size=row_count)],
            "amount": amounts.round(2),
            "account_days": rng.exponential(np.where(is_theft, 40, 500)).round(),
            "channel": np.where(is_card_testing, "api", rng.choice(["web", "app", "shop"], row_count)),
            "country": rng.choice(["DE", "FR", "NL", "ES"], row_count),
            "is_fraud": is_theft | (is_card_testing & (rng.random(row_count) < 0.6)),
        }
    )
