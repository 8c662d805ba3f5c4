"""The demo on synthetic payments: window aggregates, delayed labels, an explained drift and an input shift."""

import json
import time
from collections import deque
from typing import Any

import pandas as pd

from liquid_service.client import call
from liquid_service.commands._demo_utils import print_flushed, wait_for_status
from liquid_service.commands._input import show_progress
from liquid_service.service import Service
from liquid_stream.datasets import generate_card_payments

SETTINGS: dict[str, Any] = {
    "entities": ("card_id", "merchant_id"),
    "time_field": "created_at",
    "windows": ("1h", "1d", "7d"),
}
"""The stream is too short for the default window of 30 days, whose counts would rise throughout."""
BATCH_ROWS = 200
LABEL_DELAY_BATCHES = 2
MIN_SHIFT_SIZE = 1.0
DAY_COUNT = 30
CARD_TESTING_DAY = 24


class _PaymentSender:
    """Requests predictions for each batch, and sends its labels `LABEL_DELAY_BATCHES` batches later."""

    def __init__(self, service: Service, rows_per_second: float) -> None:
        self._service = service
        self._rows_per_second = rows_per_second
        self._pending_labels: deque[pd.Series] = deque()
        self._start_time = time.monotonic()
        self._labelled_count = 0

    def send_phase(self, name: str, payments: pd.DataFrame) -> None:
        """Send `payments`, whose index continues that of the previous phase, and print the scores and any drift."""
        first_labelled_row = self._labelled_count
        with show_progress(f"  {name}", len(payments)) as progress:
            for start in range(0, len(payments), BATCH_ROWS):
                batch = payments[start : start + BATCH_ROWS]
                _request_predictions(self._service, batch, ids=batch.index.tolist())
                self._pending_labels.append(batch["is_fraud"])
                if len(self._pending_labels) > LABEL_DELAY_BATCHES:
                    self._send_labels(self._pending_labels.popleft())
                # The next prediction then reads aggregates that include this batch.
                wait_for_status(self._service, rows_learned=self._labelled_count, lag=0)
                progress(start + len(batch))
                time.sleep(max(0, self._start_time + batch.index[-1] / self._rows_per_second - time.monotonic()))
        self._print_status(name, first_labelled_row)

    def _send_labels(self, labels: pd.Series) -> None:
        _post_json(self._service, "/label", ids=labels.index.tolist(), y=labels.tolist())
        self._labelled_count += len(labels)

    def _print_status(self, name: str, first_row: int) -> None:
        status = call(self._service.url, "/status")
        scores = status["scores"]
        print_flushed(
            f"  {name}: {scores['base_rate']:.1%} fraud, ROC AUC {scores['roc_auc']:.3f}, "
            f"recall {scores['positive_recall']:.0%} at a precision of {scores.get('precision', 0):.0%}"
        )
        for drift in status["latest_drifts"]:
            if drift["row"] >= first_row:
                print_flushed(f"  A drift at row {drift['row']:,}. What changed: {drift['reason']}")


def run_demo(service: Service, rows_per_second: float) -> None:
    print_flushed(
        "Synthetic card payments are scored as they arrive, and each label follows about a day later.\n"
        "With --entities card_id,merchant_id, the service adds each card's and merchant's recent history.\n"
    )
    payments = generate_card_payments(day_count=DAY_COUNT, card_testing_day=CARD_TESTING_DAY)
    days = (payments["created_at"] - payments["created_at"].min().normalize()).dt.days
    payments = payments.drop(columns="payment_id").astype({"created_at": str})
    wait_for_status(service, ready=True)
    sender = _PaymentSender(service, rows_per_second)
    sender.send_phase("first days", payments[days < CARD_TESTING_DAY // 2])
    sender.send_phase("ordinary days", payments[days.between(CARD_TESTING_DAY // 2, CARD_TESTING_DAY - 1)])
    ordinary_payments = payments[(days == CARD_TESTING_DAY) & (payments["channel"] != "api")]
    _explain_riskiest_payment(service, ordinary_payments)
    sender.send_phase("card testing", payments[days >= CARD_TESTING_DAY])
    _simulate_unit_change(service, ordinary_payments.drop(columns="created_at"))


def _post_json(service: Service, path: str, **message: Any) -> Any:
    return call(service.url, path, json.dumps(message).encode())


def _request_predictions(service: Service, payments: pd.DataFrame, **options: Any) -> Any:
    return _post_json(service, "/predict", X=payments.drop(columns="is_fraud").to_dict("records"), **options)


def _explain_riskiest_payment(service: Service, payments: pd.DataFrame) -> None:
    response = _request_predictions(service, payments)
    fraud_index = response["labels"].index(True)
    riskiest_row = max(range(len(payments)), key=lambda row: response["probabilities"][row][fraud_index])
    payment = payments.iloc[riskiest_row]
    print_flushed(
        f"\nThe riskiest of the next {len(payments)} payments is {payment['amount']:.2f} from {payment['card_id']} to "
        f"{payment['merchant_id']}. The largest contributions to the log odds of its prediction:"
    )
    (reasons,) = _request_predictions(service, payments.iloc[[riskiest_row]], reasons=5)["reasons"]
    for reason in reasons:
        print_flushed(f"  {reason['push']:+5.1f}  {reason['column']}")
    print_flushed("")


def _simulate_unit_change(service: Service, payments: pd.DataFrame) -> None:
    """Request predictions with amounts in cents until /status reports that they shifted by over `MIN_SHIFT_SIZE`."""
    print_flushed("\nNow an upstream service starts to send amounts in cents. No label has arrived.")
    shifted_payments = payments.assign(amount=100 * payments["amount"])
    shifts: list[dict[str, Any]] = []
    while not shifts:
        _request_predictions(service, shifted_payments)
        time.sleep(0.1)
        all_shifts = call(service.url, "/status")["shifted_columns"]
        shifts = [shift for shift in all_shifts if shift["column"] == "amount" and shift["size"] > MIN_SHIFT_SIZE]
    print_flushed(f"  The unlabelled rows show the shift. amount: {shifts[0]['how']}")
