"""The `liquid-stream` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from importlib.metadata import version

COMMANDS = (
    *("demo", "serve", "produce", "evaluate", "predict"),
    *("snapshots", "rollback", "export", "compare", "promote", "keys"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv`, which defaults to the process's arguments, and return the exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="liquid-stream", description="Online learning that follows a drifting stream without forgetting."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('liquid-stream')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Only the selected command defines its arguments, because that may import slow modules.
    selected_commands = [name for name in COMMANDS if arguments[:1] == [name]]
    for name in selected_commands or COMMANDS:
        command = importlib.import_module(f"liquid_service.commands.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        if selected_commands:
            command.add_arguments(subparser)
            subparser.set_defaults(run=command.run)
    args = parser.parse_args(arguments)
    try:
        return int(args.run(args))
    except (ValueError, OSError) as error:
        print(f"liquid-stream: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
