"""Roll a running trainer back to an earlier snapshot."""

import argparse
import json

from liquid_service.commands import snapshots


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", type=int, help="the last good snapshot, from `liquid-stream snapshots`")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--skip", action="store_true", help="skip the messages learned after that snapshot")
    mode.add_argument("--relearn", action="store_true", help="learn those messages again")
    parser.add_argument("--until", type=int, metavar="SNAPSHOT", help="skip only up to this one, and relearn the rest")
    snapshots.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from liquid_service.client import call

    request = {"snapshot": args.snapshot, "mode": "skip" if args.skip else "relearn", "until": args.until}
    snapshot = call(args.url, "/rollback", json.dumps(request).encode(), args.token)
    print(f"Rolled back to {snapshot['rows_learned']} rows learned, as model version {snapshot['model_version']}.")
    return 0
