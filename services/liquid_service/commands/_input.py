"""The options and progress bar of the commands that read a file or a built-in stream."""

import argparse
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from liquid_stream.datasets import FileStream, Scenario


def make_number_parser(min_value: float, number_type: Callable[[str], float] = int) -> Callable[[str], float]:
    """Return an argparse `type` that accepts finite numbers of at least `min_value`."""

    def parse_number(text: str) -> float:
        value = number_type(text)
        if not min_value <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {min_value}, not {text}")
        return value

    parse_number.__name__ = "number"  # argparse reports a ValueError as "invalid <__name__> value"
    return parse_number


def add_file_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading a file")
    for flag, metavar, description in (
        ("--columns", "COLUMN=KIND", "set a column's kind, as in zip=category"),
        ("--encoder", "COLUMN=NAME", "encode a column's images or texts"),
        ("--ignore", "COLUMN", "exclude this column"),
        ("--text", "COLUMN", "read this column as categories, exactly as written"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{description}; repeatable")
    group.add_argument("--decimal", choices=".,", metavar="MARK", help="'.' or ',', if the numbers are ambiguous")
    group.add_argument("--date-order", choices=["day", "month"], help="what comes first in 01/02/2024")
    group.add_argument("--encoding", default="utf-8", help="the text encoding (default: utf-8)")


def add_source_options(parser: argparse.ArgumentParser, batch_size: int) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a CSV, Parquet or JSON file, a directory of images, or a built-in stream ('list' names them all)",
    )
    parser.add_argument("--label", metavar="COLUMN", help="the file's column to predict")
    parser.add_argument(
        "--batch-size",
        type=make_number_parser(1),
        default=batch_size,
        metavar="N",
        help="rows per batch (default: %(default)s)",
    )
    parser.add_argument(
        "--seed", type=make_number_parser(0), default=0, metavar="N", help="the random seed (default: 0)"
    )
    parser.add_argument("--mnist", type=Path, metavar="DIR", help="MNIST's files, to use instead of a download")
    add_file_options(parser)


def open_file(path: str | Path, args: argparse.Namespace, **options: Any) -> FileStream:
    """Scan a file with the flags of `add_file_options`. `options` are passed to `FileStream`."""
    from liquid_service.settings import parse_column_kinds
    from liquid_stream.datasets import FileStream

    file_options = {name: getattr(args, name) for name in ("ignore", "text", "decimal", "date_order", "encoding")}
    with show_progress("Checking the file") as progress:
        return FileStream(path, columns=parse_column_kinds(args.columns), progress=progress, **file_options, **options)


def open_source(args: argparse.Namespace, context: str | None = None, **options: Any) -> FileStream | Scenario:
    """Open `args.source` as a built-in stream or a file. The source `list` prints the built-in streams and exits."""
    from liquid_stream.datasets import STREAMS, load_stream

    if args.source == "list":
        print("\n".join(f"{name:16}{stream.description}" for name, stream in STREAMS.items()))
        raise SystemExit(0)
    path_exists = Path(args.source).exists()
    prefer_file = path_exists and (args.label or args.encoder)
    if args.source in STREAMS and not prefer_file:
        if args.label or context or args.columns or args.ignore or args.text or args.encoder:
            raise ValueError(
                f"{args.source} is a built-in stream; --label, --context and the options on columns are for files"
            )
        return load_stream(args.source, seed=args.seed, mnist=args.mnist)
    if not path_exists:
        raise ValueError(f"{args.source} is neither a file nor a built-in stream ({', '.join(STREAMS)})")
    # Without --label, the default name either matches a column or raises an error that lists the columns.
    return open_file(args.source, args, label=args.label or "label", context=context, **options)


def validate_output_path(path: Path | None, *other_paths: str | Path | None) -> None:
    """Raise ValueError if `path` cannot be created as a file, or would overwrite one of `other_paths`."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: give a file name in a directory that exists")
    if any(other and Path(other).resolve() == path.resolve() for other in other_paths):
        raise ValueError(f"writing {path} would replace another file that this command uses; choose another name")


@contextmanager
def show_progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yield a callback that takes the number of rows processed so far. The bar is drawn only on a terminal."""
    from tqdm import tqdm

    with tqdm(desc=description, total=total, unit=" rows", unit_scale=True, leave=False, disable=None) as bar:
        yield lambda row_count: bar.update(row_count - bar.n)
