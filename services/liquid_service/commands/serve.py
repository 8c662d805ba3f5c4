"""Run the service: learn from Kafka or an embedded log, and serve predictions."""

import argparse
import gc
import logging
import os
import signal
import sys
from typing import Literal, get_args, get_origin

logger = logging.getLogger(__name__)

_SWITCH_INTERVAL_SECONDS = 0.00002
"""The trainer and the request handlers share the GIL. With the default interval, a request could wait 5 ms for it
many times."""
_REPEATABLE_SETTINGS = ("columns", "encoder", "topic", "label_topic", "entities", "windows", "numbers", "start_at")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from liquid_service.settings import Settings

    parser.epilog = "Each flag is also an environment variable (--state-dir is LIQUID_STATE_DIR) and a key in the file."
    parser.argument_default = argparse.SUPPRESS
    parser.allow_abbrev = False
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings.")
    parser.add_argument("--secrets-dir", metavar="DIR", help="A directory of files such as liquid_teach_token.")
    for name, field in Settings.model_fields.items():
        flag = f"--{name.replace('_', '-')}"
        help_text = field.description or ""
        if field.annotation is bool:
            parser.add_argument(flag, action="store_true", help=help_text)
            continue
        if get_origin(field.annotation) is Literal:
            help_text += f" One of: {', '.join(get_args(field.annotation))}."
        if field.default not in (None, ()) and not field.default_factory:
            default = ",".join(map(str, field.default)) if type(field.default) is tuple else field.default
            help_text += f" Default: {default}."
        metavar = "POSITION" if name == "start_at" else name.rpartition("_")[2].upper()
        action = "append" if name in _REPEATABLE_SETTINGS else "store"
        parser.add_argument(flag, action=action, metavar=metavar, help=help_text)


def run(args: argparse.Namespace) -> int:
    from liquid_service.settings import Settings

    settings = Settings.from_sources(**{name: value for name, value in vars(args).items() if name != "run"})
    logging.basicConfig(level=settings.log_level.upper(), format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    logging.getLogger("kafka").setLevel(logging.WARNING if settings.log_level == "debug" else logging.CRITICAL)
    valid_variables = {f"LIQUID_{name.upper()}" for name in (*Settings.model_fields, "config", "secrets_dir")}
    for name in sorted(name for name in os.environ.keys() - valid_variables if name.startswith("LIQUID_")):
        logger.warning("%s is not a setting, and is ignored", name)
    received_signals: list[int] = []
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda number, _frame: received_signals.append(number))

    from threadpoolctl import threadpool_limits

    from liquid_service.service import Service

    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    threadpool_limits(1, "blas")  # the library's limit; setting it once avoids setting it around each call
    gc.freeze()  # otherwise each full collection traverses every imported module while requests wait
    gc.set_threshold(20_000)  # a group of decoded messages allocates thousands of short-lived objects
    with Service(settings) as service:
        while not received_signals and not service.node.stop_event.wait(0.1):
            pass
    if isinstance(service.node.fatal_error, ValueError):
        raise service.node.fatal_error
    return 1 if service.node.fatal_error else 0
