"""Sentences and table cells that describe a model comparison, shared by the text and HTML reports.

`result` is the dict that `compare_models` returns, and `model` is an entry of its `models` list.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

MAX_LISTED_COLUMNS = 20
DRIFT_PREVIEW_COUNT = 8
NO_DELAY_MODEL_NAME = "on-time"
"""The name of the copy of the first model that receives its labels without delay."""
MAX_SUMMARIZED_IMPORTANCES = 5
SCORE_TITLES = {
    "accuracy": "Accuracy",
    "roc_auc": "ROC AUC",
    "pr_auc": "PR AUC",
    "log_loss": "Log loss",
    "precision": "Precision",
    "positive_recall": "Recall",
    "macro_f1": "Macro F1",
    "calibration_error": "Calibration error",
    "rows_per_second": "Rows/s",
}
CONTEXT_SCORE_TITLES = {
    "final_accuracy": "Final accuracy",
    "forgetting": "Forgetting",
    "backward_transfer": "Backward transfer",
    "forward_transfer": "Forward transfer",
}
_SCORE_FORMATS = {"rows_per_second": ",.0f", "log_loss": ".4f", "roc_auc": ".3f", "pr_auc": ".3f"}


def select_score_columns(result: dict[str, Any]) -> dict[str, str]:
    """Return the titles of the scores to show, by key.

    The first score ranks the models. It is accuracy unless the classes are imbalanced.
    """
    first_model = result["models"][0]
    if "positive" in first_model:
        probability_keys = ["roc_auc", "pr_auc", "log_loss", "precision", "positive_recall"]
    else:
        probability_keys = ["log_loss"]
    keys = [*probability_keys, "accuracy"] if first_model.get("imbalanced") else ["accuracy", *probability_keys]
    return {key: SCORE_TITLES[key] for key in [*keys, "macro_f1", "calibration_error", "rows_per_second"]}


def format_row_counts(result: dict[str, Any]) -> str:
    held_out_count = sum(context["test_rows"] for context in result["contexts"])
    if not held_out_count:
        return f"{result['rows']:,} rows"
    return f"{result['rows'] + held_out_count:,} rows ({result['rows']:,} learned, {held_out_count:,} held out)"


def format_important_columns(model: dict[str, Any]) -> Iterator[str]:
    if entries := model.get("important_columns", [])[:MAX_SUMMARIZED_IMPORTANCES]:
        listing = ", ".join(f"{entry['column']!r} {entry['importance']:.0%}" for entry in entries)
        yield f"Most important columns for {model['title']}: {listing}."


def is_stopped_early(model: dict[str, Any]) -> bool:
    return "others_on_the_same_rows" in model


def format_percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{100 * fraction:z.1f}%"


def format_model_title(model: dict[str, Any]) -> str:
    if is_stopped_early(model):
        return f"{model['title']} (first {model['rows']:,} rows)"
    return model["title"]


def format_score(model: dict[str, Any], key: str) -> str:
    value = model.get(key)
    if value is not None and key in _SCORE_FORMATS:
        return format(value, _SCORE_FORMATS[key])
    return format_percent(value)


def format_drift_summary(model: dict[str, Any]) -> str:
    counts = model["drift_counts"]
    total_count = sum(counts.values())
    if not total_count:
        return f"{model['title']} reported no drift."
    rows = [str(drift["row"]) for drift in model["drifts"][:DRIFT_PREVIEW_COUNT]]
    if total_count > len(rows):
        rows.append("...")
    breakdown = f"{counts['new']:,} new and {counts['recalled']:,} recalled"
    return f"{model['title']} found {total_count:,} drift(s), {breakdown}, at row {', '.join(rows)}."


def format_column_summary(result: dict[str, Any]) -> Iterator[str]:
    """Yield a line for the columns of each kind, one for those with missing values, and one for each problem."""
    groups: dict[str, list[str]] = {}
    for name, kind in result["columns"].items():
        title = "Ignored" if kind == "ignored" else f"Read as {kind}"
        groups.setdefault(title, []).append(repr(name))
    for name, kind in result.get("secondary_kinds", {}).items():
        groups.setdefault(f"Also read as {kind}", []).append(repr(name))
    if result["missing"]:
        groups["Missing"] = [f"{count:,} in {name!r}" for name, count in Counter(result["missing"]).most_common()]
    for title, items in groups.items():
        yield f"{title}: {join_items(items)}."
    for names, message in format_column_problems(result):
        yield f"Check {names}: {message}."


def format_column_problems(result: dict[str, Any]) -> list[tuple[str, str]]:
    """Return each distinct message in `column_problems`, preceded by the names of its columns."""
    names_by_message: dict[str, list[str]] = {}
    for problem in result.get("column_problems", ()):
        names_by_message.setdefault(problem["message"], []).append(repr(problem["column"]))
    return [(join_items(names), message) for message, names in names_by_message.items()]


def join_items(items: list[str]) -> str:
    omitted_count = len(items) - MAX_LISTED_COLUMNS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(items[:MAX_LISTED_COLUMNS]) + suffix


def format_score_notes(result: dict[str, Any]) -> Iterator[str]:
    """Yield the scores of the trivial baselines, and a like-for-like comparison for each model that stopped early."""
    models = result["models"]
    if result["classes"]:
        majority_class = result["classes"][0]
        accuracy = format_percent(majority_class["rows"] / result["rows"])
        yield f"Always predicting the most frequent label, {majority_class['label']!r}, would score {accuracy}."
        yield (
            f"Repeating the previous row's label would score {format_percent(result['previous_label_accuracy'])}, "
            f"and repeating the latest label that the model had learned, "
            f"{format_percent(models[0]['last_learned_label_accuracy'])}."
        )
    if base_log_loss := models[0]["base_log_loss"]:
        yield f"Always predicting the base rates would have a log loss of {base_log_loss:.4f}."
    titles = {model["name"]: model["title"] for model in models}
    for model in models:
        if accuracies := model.get("others_on_the_same_rows"):
            listing = ", ".join(f"{titles[name]} {format_percent(value)}" for name, value in accuracies.items())
            yield f"{model['title']} stopped after {model['rows']:,} rows. Accuracy on those same rows: {listing}."
