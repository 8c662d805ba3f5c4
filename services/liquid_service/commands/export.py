"""Save the model of a running service as a file, with the offsets at which `serve --start-from` resumes."""

import argparse
from pathlib import Path

from liquid_service.commands import snapshots
from liquid_service.commands._input import validate_output_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="the model file to write")
    parser.add_argument(
        "--model-only", action="store_true", help="omit the offsets and the rows of the label join, as for sharing"
    )
    snapshots.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from liquid_service.client import send_request
    from liquid_stream.snapshot import write_atomically

    validate_output_path(args.file)
    data = send_request(args.url, "/model?model_only=true" if args.model_only else "/model", token=args.token)
    write_atomically(args.file, data)
    print(f"Wrote {len(data):,} bytes to {args.file}.")
    return 0
