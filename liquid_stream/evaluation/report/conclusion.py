"""The conclusion of an evaluation: whether the first model is useful, and whether its scores can be trusted."""

from collections.abc import Iterator
from typing import Any

from liquid_stream.aggregates.durations import format_duration
from liquid_stream.evaluation.report import formatting
from liquid_stream.evaluation.report.formatting import format_percent, format_score

MIN_SKILL = 0.01
"""The minimum skill of a model that counts as better than the base rate."""
MIN_ROC_AUC = 0.55
"""The minimum ROC AUC of a model that counts as better than chance."""
MIN_ROWS = 100
MIN_MINORITY_ROWS = 10
"""The minimum number of rows outside the most frequent class."""
MAX_LISTED_LEAKS = 5
_ORDER_DESCRIPTIONS = {
    "label": "The file is sorted by label",
    "blocks": "The file is sorted by label in blocks",
    "groups": "The file is sorted by label within each value of {column!r}",
    "column": "The file is sorted by {column!r}, which largely determines the label",
    "runs": "The file is sorted into long runs of one label",
}
_LEAK_DESCRIPTIONS = {
    "value": "its value alone predicts the label almost perfectly",
    "missingness": "whether it is missing identifies a class",
    "keywords": "a few of its words predict the label almost perfectly",
}


def build_conclusion(result: dict[str, Any]) -> dict[str, Any]:
    """Return the `status` of the result of `compare_models`, and `sentences` that explain it, the verdict first.

    `result` may also have the keys `order` and `leaks`.
    """
    status, verdict = _select_verdict(result)
    sentences = [verdict, *_format_order(result), *_format_leaks(result)]
    if status != "too_few_rows":
        sentences += [*_format_binary_scores(result["models"][0]), *_format_runs(result), *_format_ranking(result)]
    return {"status": status, "sentences": sentences}


def _select_verdict(result: dict[str, Any]) -> tuple[str, str]:
    """Return a status and its sentence. A reason to distrust the scores takes precedence over the scores."""
    model = result["models"][0]
    title = model["title"]
    order = result.get("order", {})
    minority_count = sum(entry["rows"] for entry in result["classes"][1:])
    if model["skill"] is None or result["rows"] < MIN_ROWS or minority_count < MIN_MINORITY_ROWS:
        return "too_few_rows", "No verdict: there are too few rows, or too few outside the most frequent class."
    if order.get("sorted_by") and not order["shuffled"]:
        return "sorted", "Do not rely on the test-then-train scores: the order of the rows reveals the label."
    if leaks := result.get("leaks"):
        return "leak", f"Do not rely on these scores yet: {leaks[0]['column']!r} is a likely leak."
    is_ranking_useful = (model["roc_auc"] or 0) >= MIN_ROC_AUC
    is_calibrated = model["skill"] >= MIN_SKILL and (is_ranking_useful or model["roc_auc"] is None)
    if not (is_calibrated or is_ranking_useful):
        return "no_skill", f"Do not use it: {title} is no better than guessing by the base rate."
    if _has_label_runs(result, model["last_learned_label_accuracy"]) and (
        model["last_learned_label_accuracy"] >= model["accuracy"]
    ):
        return "no_better_than_last_label", f"Do not use it: {title} is no better than repeating its latest label."
    if not is_calibrated:
        return "uncalibrated", f"{title} ranks rows better than chance, but its probabilities are not yet reliable."
    return "useful", f"{title} beats guessing by the base rate: its log loss is {format_percent(model['skill'])} lower."


def _has_label_runs(result: dict[str, Any], repetition_accuracy: float) -> bool:
    """Whether repeating a label is clearly more accurate than predicting the most frequent one."""
    majority_error = 1 - result["classes"][0]["rows"] / result["rows"]
    return 1 - repetition_accuracy < 0.9 * majority_error


def _format_order(result: dict[str, Any]) -> Iterator[str]:
    order = result.get("order", {})
    if order.get("sorted_by"):
        description = _ORDER_DESCRIPTIONS[order["sorted_by"]].format(column=order["column"])
        if order["shuffled"]:
            yield f"{description}, so its rows were shuffled. All scores and row numbers refer to the shuffled order."
        else:
            yield f"{description}, and was not shuffled. Sort it by time, or shuffle it."
    elif order.get("shuffled"):
        yield "The rows were shuffled. All scores and row numbers refer to the shuffled order."


def _format_leaks(result: dict[str, Any]) -> Iterator[str]:
    leaks = result.get("leaks", [])
    for leak in leaks[:MAX_LISTED_LEAKS]:
        yield f"Likely leak in {leak['column']!r}: {_LEAK_DESCRIPTIONS[leak['kind']]}."
    if other_leaks := leaks[MAX_LISTED_LEAKS:]:
        yield f"Other likely leaks: {formatting.join_items([repr(leak['column']) for leak in other_leaks])}."
    if leaks:
        yield "If such a column is not known at the time of prediction, exclude it with --ignore and evaluate again."


def _format_binary_scores(model: dict[str, Any]) -> Iterator[str]:
    if "positive" not in model:
        return
    yield (
        f"ROC AUC is {model['roc_auc']:.3f} (chance: 0.5), "
        f"and PR AUC is {model['pr_auc']:.3f} (chance: {model['base_rate']:.3f})."
    )
    prefix = f"At the threshold {model['threshold']:g}"
    if model["precision"] is None:
        yield f"{prefix}, no row is predicted as {model['positive']!r}."
    else:
        recall = format_percent(model["positive_recall"])
        precision = format_percent(model["precision"])
        yield f"{prefix}, the class {model['positive']!r} has a recall of {recall} and a precision of {precision}."


def _format_runs(result: dict[str, Any]) -> Iterator[str]:
    """Yield a sentence if the no-change classifier (Bifet and others, 2013) is at least as accurate as the model."""
    model = result["models"][0]
    accuracy = result["previous_label_accuracy"]
    if _has_label_runs(result, accuracy) and accuracy >= model["accuracy"]:
        yield (
            f"The labels come in runs. If the previous row's label is known in time, repeating it scores "
            f"{format_percent(accuracy)}, against {format_percent(model['accuracy'])} for {model['title']}."
        )


def _format_ranking(result: dict[str, Any]) -> Iterator[str]:
    """Yield the two best models among those that ran on the whole stream, and the cost of the label delay."""
    models = result["models"]
    key, score_title = next(iter(formatting.select_score_columns(result).items()))
    candidates = [
        model
        for model in models
        if model[key] is not None
        and model["name"] != formatting.NO_DELAY_MODEL_NAME
        and not formatting.is_stopped_early(model)
    ]
    if len(candidates) > 1:
        best, second, *_ = sorted(candidates, key=lambda model: model[key], reverse=key != "log_loss")
        yield (
            f"Best by {score_title}: {best['title']}, {format_score(best, key)}. "
            f"Next: {second['title']}, {format_score(second, key)}."
        )
    for model in models[1:]:
        if model["name"] == formatting.NO_DELAY_MODEL_NAME:
            seconds = models[0]["label_delay_seconds"]
            delay = format_duration(seconds) if seconds else f"{models[0]['label_delay']:,} rows"
            yield (
                f"A label delay of {delay} changes {score_title} "
                f"from {format_score(model, key)} to {format_score(models[0], key)}."
            )
