"""The options of `evaluate` that refer to event time: window aggregates and the label delay."""

import argparse
import shlex
from typing import TYPE_CHECKING

from liquid_service.commands._input import make_number_parser

if TYPE_CHECKING:
    from liquid_stream import WindowAggregates
    from liquid_stream.datasets import FileStream, Scenario
    from liquid_stream.evaluation.label_delay import TimeDelay


def add_aggregate_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("window aggregates and late labels")
    for flag, metavar, description in (
        ("--entities", "COLUMNS", "add the recent history of these columns' values, as in card_id,merchant_id"),
        ("--windows", "DURATIONS", "the time scales of that history (default: 1h,1d,7d,30d)"),
        ("--numbers", "COLUMNS", "the columns to average (default: the first eight numeric ones)"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=description)
    group.add_argument("--time-field", metavar="COLUMN", help="the time of each row")
    group.add_argument(
        "--label-delay",
        type=_parse_label_delay,
        default=0,
        metavar="DELAY",
        help="learn each row this many rows late or, with --time-field, after a duration such as 7d",
    )


def _parse_label_delay(text: str) -> float | str:
    """Return a number of rows, or the text of a duration."""
    if text.strip().lstrip("+-").isdigit():
        return make_number_parser(0)(text)
    if not text.strip()[-1:].isalpha():
        raise argparse.ArgumentTypeError(f"must be a number of rows or a duration such as 7d, not {text}")
    return text


def validate_aggregate_options(args: argparse.Namespace) -> None:
    """Raise ValueError for an invalid duration or combination, before the file is read."""
    from liquid_service.settings import split_list
    from liquid_stream.aggregates.durations import parse_duration

    is_delay_a_duration = isinstance(args.label_delay, str)
    for duration in split_list(args.windows) + ([args.label_delay] if is_delay_a_duration else []):
        parse_duration(duration)
    if (args.windows or args.numbers) and not args.entities:
        raise ValueError("--windows and --numbers need --entities")
    if bool(args.time_field) != bool(args.entities or is_delay_a_duration):
        raise ValueError("--time-field goes with --entities or with a --label-delay such as 7d, which both need it")
    if args.entities and args.context:
        raise ValueError("--entities cannot be combined with --context, whose held-out rows are not in time order")


def create_aggregates(args: argparse.Namespace, source: FileStream | Scenario) -> WindowAggregates | None:
    from liquid_service.settings import parse_entities, split_list
    from liquid_stream import WindowAggregates
    from liquid_stream.aggregates.aggregator import DEFAULT_WINDOWS

    if not args.entities:
        return None
    kinds = _get_column_kinds(source)
    aggregates = WindowAggregates(
        entities=[[_resolve_column(name, kinds) for name in columns] for columns in parse_entities(args.entities)],
        time_field=_resolve_column(args.time_field, kinds),
        windows=split_list(args.windows) or DEFAULT_WINDOWS,
        numbers=[_resolve_column(name, kinds) for name in split_list(args.numbers)] or None,
    )
    aggregates.exclude_columns([name for name, kind in kinds.items() if kind != "number"])
    return aggregates


def get_label_delay(args: argparse.Namespace, source: FileStream | Scenario) -> int | TimeDelay:
    from liquid_stream.aggregates.durations import parse_duration
    from liquid_stream.evaluation.label_delay import TimeDelay

    if not isinstance(args.label_delay, str):
        return int(args.label_delay)
    return TimeDelay(parse_duration(args.label_delay), _resolve_column(args.time_field, _get_column_kinds(source)))


def format_entity_suggestion(entities: list[str], time_field: str) -> str:
    flags = shlex.join(["--entities", ",".join(entities), "--time-field", time_field])
    printable_flags = flags if flags.isprintable() else repr(flags)  # the names come from the file
    return f"Some ids recur, and the rows are in time order. To add each id's recent history, try {printable_flags}"


def _get_column_kinds(source: FileStream | Scenario) -> dict[str, str | None]:
    from liquid_stream.datasets import FileStream

    if not isinstance(source, FileStream):
        raise ValueError("--time-field and --entities are for files, not for built-in streams")
    return source.columns


def _resolve_column(name: str, kinds: dict[str, str | None]) -> str:
    """Return the file's name for a feature column, or raise ValueError."""
    from liquid_stream.datasets.files.base import match_column_names

    matches = match_column_names([name], kinds)
    if name not in matches:
        raise ValueError(
            f"{name!r} is not among the file's features, which are {', '.join(map(repr, list(kinds)[:100]))}"
        )
    return matches[name]
