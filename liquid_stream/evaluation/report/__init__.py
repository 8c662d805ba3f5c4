"""Render a model comparison as one HTML page with no scripts and no external assets."""

import math
from typing import Any

import jinja2

from liquid_stream.evaluation.report import formatting

MAX_LISTED_CLASSES = 30
MIN_CONTEXT_ROWS = 32
"""With fewer rows, the absence of a difference between a context and the others is inconclusive."""


def render_html_report(result: dict[str, Any]) -> str:
    """Render the result of `compare_models`, with `conclusion` and optionally `source`, `columns` and `notes` added."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(percent=formatting.format_percent, count="{:,}".format)
    recalls = [{entry["label"]: entry["recall"] for entry in model["recall"]} for model in result["models"]]
    classes_by_recall = sorted(result["classes"], key=lambda entry: recalls[0].get(entry["label"], 0))
    return environment.get_template("page.html").render(
        result,
        result=result,
        recalls=recalls,
        classes_by_recall=classes_by_recall,
        axis_rows=max((point["source_row"] for model in result["models"] for point in model["curve"]), default=1),
        formatting=formatting,
        compute_axis_ticks=_compute_axis_ticks,
        MAX_LISTED_CLASSES=MAX_LISTED_CLASSES,
        MIN_CONTEXT_ROWS=MIN_CONTEXT_ROWS,
    )


def _compute_axis_ticks(row_count: int) -> range:
    """Return round numbers from 0 to `row_count`: at most five, so that they fit on a narrow screen."""
    magnitude = 10 ** int(math.log10(max(row_count / 4, 1)))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if 4 * magnitude * factor >= row_count)
    return range(0, row_count + 1, step)
