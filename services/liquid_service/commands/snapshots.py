"""List the snapshots that a running trainer can roll back to."""

import argparse
import os
from datetime import UTC, datetime

_ROW_FORMAT = "{:>8}  {:19}  {:>13}  {:>12}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the trainer (default: %(default)s)")
    parser.add_argument("--token", default=os.environ.get("LIQUID_TEACH_TOKEN"), help="default: LIQUID_TEACH_TOKEN")


def run(args: argparse.Namespace) -> int:
    from liquid_service.client import call

    snapshots = call(args.url, "/snapshots", token=args.token)["snapshots"]
    print(_ROW_FORMAT.format("snapshot", "time (UTC)", "model version", "rows learned", "partition:offset"))
    for snapshot in snapshots:
        timestamp = f"{datetime.fromtimestamp(snapshot['time'], UTC):%Y-%m-%d %H:%M:%S}"
        offsets = " ".join(f"{partition}:{offset}" for partition, offset in snapshot["offsets"].items())
        notes = offsets, snapshot["mark"], "only models" if snapshot["has_only_models"] else ""
        details = "  ".join(filter(None, notes))
        print(
            _ROW_FORMAT.format(snapshot["id"], timestamp, snapshot["model_version"], snapshot["rows_learned"], details)
        )
    return 0
