"""Make a challenger the champion, or undo its promotion."""

import argparse
import json

from liquid_service.commands import snapshots


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("challenger", metavar="NAME", help="the challenger's --name")
    parser.add_argument("--undo", action="store_true", help="restore the model that the challenger replaced")
    snapshots.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from liquid_service.client import call

    path = "/promote/undo" if args.undo else "/promote"
    snapshot = call(args.url, path, json.dumps({"challenger": args.challenger}).encode(), args.token)
    outcome = "Restored the previous champion" if args.undo else f"Promoted {args.challenger}"
    print(f"{outcome}, with {snapshot['rows_learned']} rows learned, as model version {snapshot['model_version']}.")
    return 0
