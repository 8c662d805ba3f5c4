"""Drifting streams: built in, constructed from any labelled data, or read from a file."""

from liquid_stream.datasets.builtin import STREAMS, load_stream
from liquid_stream.datasets.card_payments import generate_card_payments
from liquid_stream.datasets.files import FileError, FileStream
from liquid_stream.datasets.incremental import (
    blurred,
    class_incremental,
    domain_incremental,
    instance_incremental,
    task_free,
    task_incremental,
)
from liquid_stream.datasets.mnist import load_mnist, rotated_mnist, split_mnist
from liquid_stream.datasets.scenario import Context, LabelledData, Scenario

__all__ = [
    "STREAMS",
    "Context",
    "FileError",
    "FileStream",
    "LabelledData",
    "Scenario",
    "blurred",
    "class_incremental",
    "domain_incremental",
    "generate_card_payments",
    "instance_incremental",
    "load_mnist",
    "load_stream",
    "rotated_mnist",
    "split_mnist",
    "task_free",
    "task_incremental",
]
