"""Compare a challenger with the champion on the same mature rows, with a confidence interval."""

import argparse
import json
from typing import Any

from liquid_service.commands import snapshots
from liquid_service.commands._input import make_number_parser

_ROW_FORMAT = "{:8}  {:>8}  {:>10}  {:>10}  {}"
_METRICS = {"log_loss": ("log loss", ".4f"), "accuracy": ("accuracy", ".2%")}
_CONCLUSIONS = {
    "challenger_better": "The challenger is better",
    "champion_better": "The champion is better",
    "insufficient_evidence": "The evidence is insufficient",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("challenger", metavar="NAME", help="the challenger's --name")
    parser.add_argument("--rows", type=make_number_parser(1), metavar="N", help="use only the newest N common rows")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    snapshots.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from liquid_service.client import call

    request = {"challenger": args.challenger} | ({"rows": args.rows} if args.rows else {})
    comparison = call(args.url, "/compare", json.dumps(request).encode(), args.token)
    print(json.dumps(comparison) if args.json else _format_comparison(comparison))
    return 0


def _format_comparison(comparison: dict[str, Any]) -> str:
    lines = [f"Both models have scored the same {comparison['rows']:,} mature rows."]
    if comparison["rows"]:
        interval_title = f"{comparison['confidence']:.0%} interval"
        lines.append(_ROW_FORMAT.format("", "champion", "challenger", "difference", interval_title))
        lines += [_format_metric(comparison[name], *style) for name, style in _METRICS.items()]
    lines.append(f"{_CONCLUSIONS[comparison['conclusion']]}: {comparison['reason']}.")
    return "\n".join(lines)


def _format_metric(metric: dict[str, Any], title: str, number_format: str) -> str:
    means = [format(metric[name], number_format) for name in ("champion", "challenger")]
    bounds = [f"{bound:+{number_format}}" for bound in metric["interval"] or ()]
    return _ROW_FORMAT.format(title, *means, f"{metric['difference']:+{number_format}}", " to ".join(bounds) or "none")
