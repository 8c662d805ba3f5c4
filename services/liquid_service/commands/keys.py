"""List, inspect, export, roll back or delete the keys of a running service with --key-field."""

import argparse
import json
from pathlib import Path
from urllib.parse import urlencode

from liquid_service.commands import snapshots

_ROW_FORMAT = "{:>12}  {:>7}  {:>8}  {:>6}  {:>9}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    actions = {
        "list": _list_keys,
        "inspect": _inspect_key,
        "export": _export_key,
        "rollback": _roll_back_key,
        "delete": _delete_key,
    }
    action_parsers = {}
    for name, action in actions.items():
        action_parser = action_parsers[name] = subparsers.add_parser(name, help=action.__doc__)
        action_parser.set_defaults(action=action)
        snapshots.add_arguments(action_parser)
        if action is not _list_keys:
            action_parser.add_argument("key", help="the value of the key field")
    action_parsers["export"].add_argument("file", type=Path, help="the model file to write")
    action_parsers["rollback"].add_argument("snapshot", type=int, help="a snapshot from `liquid-stream snapshots`")


def run(args: argparse.Namespace) -> int:
    args.action(args)
    return 0


def _list_keys(args: argparse.Namespace) -> None:
    """List every key with its statistics."""
    from liquid_service.client import call

    print(_ROW_FORMAT.format("rows learned", "classes", "accuracy", "drifts", "delegated", "key"))
    after = ""
    while after is not None:
        page = call(args.url, f"/keys?{urlencode({'after': after})}", token=args.token)
        for summary in page["keys"]:
            accuracy = "-" if summary["accuracy"] is None else f"{summary['accuracy']:.1%}"
            delegated_weight = f"{1 - summary['delegation_weights']['own']:.0%}"
            key = summary["key"] if summary["key"].isprintable() else repr(summary["key"])
            counts = summary["rows_learned"], summary["class_count"]
            print(_ROW_FORMAT.format(*counts, accuracy, summary["drift_count"], delegated_weight, key))
        after = page["next_after"]


def _inspect_key(args: argparse.Namespace) -> None:
    """Print one key's statistics, labels, columns and drifts as JSON."""
    from liquid_service.client import call

    print(json.dumps(call(args.url, f"/keys/inspect?{urlencode({'key': args.key})}", token=args.token), indent=2))


def _export_key(args: argparse.Namespace) -> None:
    """Save one key's model as a file."""
    from liquid_service.client import send_request

    args.file.write_bytes(send_request(args.url, f"/keys/export?{urlencode({'key': args.key})}", token=args.token))


def _roll_back_key(args: argparse.Namespace) -> None:
    """Restore one key's model from a snapshot."""
    _submit_command(args, "rollback", {"key": args.key, "snapshot": args.snapshot})


def _delete_key(args: argparse.Namespace) -> None:
    """Delete one key's model, waiting rows and aggregates, and erase it from the snapshots."""
    _submit_command(args, "delete", {"key": args.key})


def _submit_command(args: argparse.Namespace, name: str, request: dict[str, str | int]) -> None:
    from liquid_service.client import call

    position = call(args.url, f"/keys/{name}", json.dumps(request).encode(), args.token)
    print(f"The {name} command is in the log, at partition {position['partition']} offset {position['offset']}.")
