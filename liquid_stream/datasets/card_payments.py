"""Synthetic card payments whose fraud shows only in the history of a card or a merchant."""

import numpy as np
import pandas as pd

CARD_COUNT = 400
MERCHANT_COUNT = 300
PAYMENTS_PER_DAY = 400
THEFTS_PER_DAY = 0.8
BREACHES_PER_DAY = 0.2
BREACH_DAYS = 21
BREACH_FRAUD_RATE = 0.9
CARD_TESTS_PER_DAY = 120
CARD_TEST_FRAUD_RATE = 0.6


def generate_card_payments(day_count: int = 60, seed: int = 0, card_testing_day: int | None = None) -> pd.DataFrame:
    """Generate about 400 payments a day in time order, of which about 2% are fraud.

    Cards differ widely in their typical amount. A stolen card makes several payments of about five times that amount
    within hours. At a breached merchant, most payments are fraud for three weeks, and look like any other.

    Parameters
    ----------
    day_count
        The length of the stream, which begins on 1 January 2026.
    seed
        The random seed.
    card_testing_day
        From this day on there are also many small payments through the channel `api`, most of them fraud.

    Returns
    -------
    A frame with the columns `payment_id`, `created_at`, `card_id`, `merchant_id`, `amount`, `channel` and `is_fraud`.
    """
    rng = np.random.default_rng(seed)
    typical_amounts = rng.lognormal(3.5, 1, CARD_COUNT)
    parts = [_generate_purchases(day_count, typical_amounts, rng), _generate_thefts(day_count, typical_amounts, rng)]
    if card_testing_day is not None:
        parts.append(_generate_card_tests(card_testing_day, day_count, rng))
    payments = pd.concat(parts).sort_values("day", ignore_index=True)
    return pd.DataFrame(
        {
            "payment_id": [f"p{index}" for index in payments.index],
            "created_at": pd.Timestamp("2026-01-01") + pd.to_timedelta(payments["day"], "D").dt.floor("s"),
            "card_id": "c" + payments["card"].astype(str),
            "merchant_id": "m" + payments["merchant"].astype(str),
            "amount": payments["amount"].round(2),
            "channel": payments["channel"],
            "is_fraud": payments["is_fraud"],
        }
    )


def _generate_payments(days: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    """Return a payment on each of `days`, with a random card, merchant and channel."""
    return pd.DataFrame(
        {
            "day": days,
            "card": rng.integers(CARD_COUNT, size=len(days)),
            "merchant": rng.integers(MERCHANT_COUNT, size=len(days)),
            "channel": rng.choice(["web", "app", "shop"], len(days)),
        }
    )


def _generate_purchases(day_count: int, typical_amounts: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    payments = _generate_payments(rng.uniform(0, day_count, PAYMENTS_PER_DAY * day_count), rng)
    is_breached = np.zeros(len(payments), bool)
    for start in np.arange(0, day_count, 1 / BREACHES_PER_DAY):
        is_during_breach = payments["day"].between(start, start + BREACH_DAYS)
        is_breached |= (is_during_breach & (payments["merchant"] == rng.integers(MERCHANT_COUNT))).to_numpy()
    return payments.assign(
        amount=typical_amounts[payments["card"]] * rng.lognormal(0, 0.3, len(payments)),
        is_fraud=is_breached & (rng.random(len(payments)) < BREACH_FRAUD_RATE),
    )


def _generate_thefts(day_count: int, typical_amounts: np.ndarray, rng: np.random.Generator) -> pd.DataFrame:
    theft_count = round(THEFTS_PER_DAY * day_count)
    burst_sizes = rng.integers(4, 9, theft_count)
    start_days = rng.uniform(0, day_count - 0.25, theft_count).repeat(burst_sizes)
    cards = rng.integers(CARD_COUNT, size=theft_count).repeat(burst_sizes)
    payments = _generate_payments(start_days + rng.uniform(0, 0.25, len(cards)), rng)
    return payments.assign(
        card=cards, amount=typical_amounts[cards] * rng.lognormal(1.6, 0.3, len(cards)), is_fraud=True
    )


def _generate_card_tests(start_day: int, day_count: int, rng: np.random.Generator) -> pd.DataFrame:
    row_count = CARD_TESTS_PER_DAY * (day_count - start_day)
    payments = _generate_payments(rng.uniform(start_day, day_count, row_count), rng)
    return payments.assign(
        channel="api", amount=rng.lognormal(0.3, 0.5, row_count), is_fraud=rng.random(row_count) < CARD_TEST_FRAUD_RATE
    )
