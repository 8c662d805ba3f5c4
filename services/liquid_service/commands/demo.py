"""Run the service on a drifting stream: handwritten digits, or payments with rare fraud."""

import argparse
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from liquid_service.commands._input import make_number_parser

DEFAULT_RATES = {"digits": 600, "payments": 1000}
"""Rows per second, by stream."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stream", nargs="?", choices=DEFAULT_RATES, default="digits", help="default: %(default)s")
    parser.add_argument(
        "--port", type=make_number_parser(0), default=0, help="the live page's port (default: a free one)"
    )
    parser.add_argument(
        "--rate", type=make_number_parser(1, float), help="rows per second (default: 600, or 1000 for payments)"
    )
    parser.add_argument(
        "--stay",
        action=argparse.BooleanOptionalAction,
        default=sys.stdout.isatty(),
        help="keep serving the page at the end (default: only on a terminal)",
    )


def run(args: argparse.Namespace) -> int:
    if args.port > 65535:
        raise ValueError(f"--port must be at most 65535, not {args.port}")
    print("Starting the service. The first run compiles its kernels.", flush=True)

    from liquid_service.commands import _demo_digits, _demo_payments
    from liquid_service.commands._demo_utils import print_flushed
    from liquid_service.service import Service
    from liquid_service.settings import Settings

    run_demo = _demo_payments.run_demo if args.stream == "payments" else _demo_digits.run_demo
    stream_settings = _demo_payments.SETTINGS if args.stream == "payments" else {}
    with tempfile.TemporaryDirectory(prefix="liquid-demo-") as state_directory:
        # model_construct reads no LIQUID_ variable, so the demo cannot train a real model or write to its topic.
        settings = Settings.model_construct(port=args.port, state_dir=Path(state_directory), **stream_settings)
        with Service(settings) as service:
            print_flushed(f"\nLive page: {service.url}/\n")
            run_demo(service, args.rate or DEFAULT_RATES[args.stream])
            if args.stay:
                print_flushed(f"\nThe live page is still at {service.url}/. Press Ctrl-C to stop.")
                with suppress(KeyboardInterrupt):
                    service.node.stop_event.wait()
    return 0
