"""Score a file with a saved snapshot."""

import argparse
import sys
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from liquid_service.commands._input import add_file_options, open_file, show_progress, validate_output_path

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from liquid_stream import LiquidClassifier, Rows, WindowAggregates
    from liquid_stream.datasets import FileStream

PREDICTION_BATCH_ROWS = 4_096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a CSV, Parquet or JSON file, or a directory of images")
    parser.add_argument(
        "--snapshot", type=Path, required=True, metavar="PATH", help="a snapshot, or a service's state directory"
    )
    parser.add_argument(
        "--output", type=Path, metavar="OUT", help="a .csv, .jsonl or .parquet file (default: CSV on standard output)"
    )
    parser.add_argument(
        "--keep", action="append", default=[], metavar="COLUMN", help="copy this column to the output; repeatable"
    )
    parser.add_argument("--probabilities", action="store_true", help="add a column for each class")
    parser.add_argument(
        "--allow-missing", action="store_true", help="continue if the file lacks some of the model's columns"
    )
    add_file_options(parser)


def run(args: argparse.Namespace) -> int:
    from liquid_service.settings import parse_encoder_names
    from liquid_stream.datasets.files import is_image_directory, write_tables
    from liquid_stream.datasets.files.image_directory_reader import PATH_COLUMN
    from liquid_stream.schema.columns import OVERFLOW_COLUMN

    validate_output_path(args.output, args.file, args.snapshot)
    model, aggregates = _load_model(args.snapshot, parse_encoder_names(args.encoder))
    if not model.labels:
        raise ValueError(f"the model in {args.snapshot} has learned nothing yet")
    model_kinds = {name: kind for name, kind in model.kinds.items() if kind != "ignored" and name != OVERFLOW_COLUMN}
    if aggregates:
        model_kinds = _get_event_kinds(model_kinds, aggregates)
    # A file's column names are strings, but the model's can be of any hashable type.
    model_names = {str(name): name for name in model_kinds}
    model_columns = {str(name): kind for name, kind in model_kinds.items()}
    passthrough_columns = [PATH_COLUMN, *args.keep] if is_image_directory(args.file) else args.keep
    stream = open_file(
        args.file,
        args,
        model_columns=model_columns,
        keep=list(dict.fromkeys(passthrough_columns)),
        encoders=model.encoding.by_column,
    )
    missing_columns = stream.absent_model_columns
    if missing_columns and not args.allow_missing:
        listing = ", ".join(map(repr, missing_columns[:20]))
        raise ValueError(
            f"{args.file} lacks {len(missing_columns)} column(s) that the model learned: {listing}; "
            "add them, or pass --allow-missing to treat them as empty"
        )
    for note in stream.notes:
        print(note, file=sys.stderr)
    with suppress(BrokenPipeError):  # for example, when the output is piped into `head`
        write_tables(_iter_prediction_tables(model, aggregates, stream, model_names, args.probabilities), args.output)
    return 0


def _load_model(path: Path, encoders: dict[str, str]) -> tuple[LiquidClassifier, WindowAggregates | None]:
    """Load a snapshot file, or the newest valid snapshot in a state directory, whose service may be running."""
    from liquid_service.checkpoints.snapshot_directory import load_file_aggregates
    from liquid_service.errors import UnavailableError
    from liquid_stream import EncoderError, LiquidClassifier, SnapshotError

    if not path.is_dir():
        return LiquidClassifier.load(path, encoders=encoders), load_file_aggregates(path)
    for snapshot_path in sorted(path.glob("snapshots/[0-9]*.liquid"), reverse=True):
        try:
            return LiquidClassifier.load(snapshot_path, encoders=encoders), load_file_aggregates(snapshot_path)
        except EncoderError:
            raise
        except (SnapshotError, FileNotFoundError, UnavailableError) as error:
            print(f"Skipped {snapshot_path}: {error}", file=sys.stderr)
    raise ValueError(f"{path} contains no valid snapshot; pass a service's --state-dir or a snapshot file")


def _get_event_kinds(model_kinds: dict[Hashable, str], aggregates: WindowAggregates) -> dict[Hashable, Any]:
    """Return the columns that the file must have. The kind of one that only `aggregates` read is None, or inferred."""
    aggregated_columns = filter(None, [*aggregates.key_columns, aggregates.time_field, *aggregates.number_columns])
    return dict.fromkeys(aggregated_columns) | aggregates.select_input_kinds(model_kinds)


def _add_aggregates(X: pd.DataFrame, aggregates: WindowAggregates, is_first_batch: bool) -> Rows:
    """Record `X` as the next events. Print a warning if the file begins among those that are already recorded."""
    from liquid_stream import Rows
    from liquid_stream.aggregates.events import BatchSource

    rows = Rows.from_input(X)  # unlike a frame, it may lack columns, as --allow-missing permits
    last_event_time = aggregates.last_event_time
    if (
        is_first_batch
        and last_event_time is not None
        and aggregates.parse_events(BatchSource(rows), []).times[0] < last_event_time
    ):
        print(
            "The file begins before the last event in the snapshot's window aggregates, so its rows see later events "
            "and perhaps their own labels. To measure accuracy on past rows, use `evaluate`.",
            file=sys.stderr,
        )
    return aggregates.add_events(rows)


def _iter_prediction_tables(
    model: LiquidClassifier,
    aggregates: WindowAggregates | None,
    stream: FileStream,
    model_names: dict[str, Hashable],
    include_probabilities: bool,
) -> Iterator[pa.Table]:
    """Yield the passthrough columns and the predictions, in tables of at most `PREDICTION_BATCH_ROWS` rows.

    `model_names` maps the file's column names to the model's. An output column whose name is in use gets a suffix of
    underscores.
    """
    import pyarrow as pa

    from liquid_stream.schema.label_encoder import get_most_probable_labels

    has_numeric_labels = set(map(type, model.labels)) in ({int}, {float}, {bool}, {int, float})
    labels = model.labels if has_numeric_labels else [str(label) for label in model.labels]
    label_type = pa.array(labels).type
    row_count = 0
    with show_progress("Predicting", len(stream)) as progress:
        for features, passthrough in stream.iter_unlabelled_chunks():
            X = features.rename(columns=model_names)
            for start in range(0, len(X), PREDICTION_BATCH_ROWS):
                batch: Any = X[start : start + PREDICTION_BATCH_ROWS]
                if aggregates:
                    batch = _add_aggregates(batch, aggregates, is_first_batch=not row_count)
                probabilities = model.predict_proba_many(batch).to_numpy()
                output_columns = [
                    ("prediction", pa.array(get_most_probable_labels(labels, probabilities), label_type)),
                    ("confidence", probabilities.max(axis=1).round(6)),
                ]
                if include_probabilities:
                    names = [f"p({label})" for label in model.labels]
                    output_columns += zip(names, probabilities.T.round(6), strict=True)
                stop = start + len(probabilities)
                columns = {name: passthrough[name][start:stop] for name in passthrough.column_names}
                for name, values in output_columns:
                    while name in columns:
                        name += "_"
                    columns[name] = values
                yield pa.table(columns)
                row_count += len(probabilities)
                progress(row_count)
