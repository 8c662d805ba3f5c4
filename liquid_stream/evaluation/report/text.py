"""Render a model comparison as plain text for a terminal."""

from typing import Any

from liquid_stream.evaluation.report import formatting

MAX_CONTEXT_NAME_LENGTH = 30


def format_text_report(result: dict[str, Any]) -> str:
    """Format the result of `compare_models`, with `source`, `conclusion`, `columns` and `missing` added."""
    models = result["models"]
    row_counts = formatting.format_row_counts(result)
    lines = [
        f"{result['source']}: {row_counts}, {len(result['classes'])} classes, test-then-train",
        "",
        *result["conclusion"]["sentences"],
        "",
        *result.get("notes", ()),
        *formatting.format_column_summary(result),
        *_format_score_table(models, formatting.select_score_columns(result)),
        *formatting.format_score_notes(result),
    ]
    for model in models:
        lines += formatting.format_important_columns(model)
        if "drifts" in model and model["name"] != formatting.NO_DELAY_MODEL_NAME:
            lines.append(formatting.format_drift_summary(model))
            for drift in model["drifts"][: formatting.DRIFT_PREVIEW_COUNT]:
                lines.append(f"  row {drift['row']:,}, {drift['kind']}: {_escape_text(drift['reason'])}")
    if result["contexts"]:
        lines.append("\nOn held-out rows:")
        lines += _format_score_table(models, formatting.CONTEXT_SCORE_TITLES)
        lines.append(f"{models[0]['title']}: accuracy on each context (columns) after learning each context (rows)")
        lines += _format_accuracy_matrix(models[0]["matrix"], result["contexts"])
    return "\n".join(lines)


def _escape_text(text: str) -> str:
    """Escape the control characters in text that comes from the data, as `repr` does."""
    return repr(text)[1:-1]


def _format_score_table(models: list[dict[str, Any]], score_titles: dict[str, str]) -> list[str]:
    rows = [["", *score_titles.values()]]
    for model in models:
        cells = [formatting.format_score(model, key) for key in score_titles]
        rows.append([formatting.format_model_title(model), *cells])
    return _format_table(rows)


def _format_accuracy_matrix(matrix: list[list[float]], contexts: list[dict[str, Any]]) -> list[str]:
    rows = [["", *map(str, range(1, len(contexts) + 1))]]
    for number, (context, accuracies) in enumerate(zip(contexts, matrix, strict=True), 1):
        name = _escape_text(context["name"])[:MAX_CONTEXT_NAME_LENGTH]
        rows.append([f"{number}. {name}", *map(formatting.format_percent, accuracies)])
    return _format_table(rows)


def _format_table(rows: list[list[str]]) -> list[str]:
    """Align the first column to the left and the others to the right, with a blank line before and after."""
    name_width, *cell_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "   ".join([name.ljust(name_width), *map(str.rjust, cells, cell_widths, strict=True)]) for name, *cells in rows
    ]
    return ["", *lines, ""]
