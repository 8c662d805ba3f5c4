import gc
import importlib
import os
import pkgutil
import random

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import liquid_service

SLOW_PATHS = (
    "tests/service/spark/test_recovery.py",
    "tests/deploy/test_install.py",
    "tests/service/",
    "tests/test_docs.py",
    "tests/test_classifier.py",
    "tests/model/",
    "tests/classics/",
    "tests/schema/",
    "tests/delegation/",
    "tests/preprocessing/",
    "tests/datasets/",
    "tests/encoders/",
    "tests/jit/",
    "tests/safety/",
)
"""These tests run first and in this order, so that the workers finish at about the same time."""

# Behind a mirror of the model hub this may be set to years. httpcore2 passes it to epoll, which overflows at 2^31 ms.
if timeout := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout), 86_400))

# Verifying the bytecode of Kafka's and Spark's classes takes a fifth of the CPU time in which a JVM starts.
os.environ.setdefault("JDK_JAVA_OPTIONS", "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote")

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

gc.set_threshold(20_000)  # as in `liquid-stream serve`

# Seeded, and with no time limits: the first example may have to compile the kernels, and the machine may be busy.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
    database=None,
    max_examples=50,
)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def get_rank(item):
        return next((rank for rank, path in enumerate(SLOW_PATHS) if item.nodeid.startswith(path)), len(SLOW_PATHS))

    items.sort(key=get_rank)


def pytest_collection_finish():
    """Import the modules that the commands import lazily.

    Hypothesis draws constants from the imported modules, so its examples would otherwise depend on which tests a worker
    has run before.
    """
    for module in pkgutil.walk_packages(liquid_service.__path__, "liquid_service."):
        importlib.import_module(module.name)
    gc.freeze()  # otherwise each full collection traverses the millions of objects of the imported modules


@pytest.fixture(scope="session", autouse=True)
def set_subprocess_hash_seed():
    """Use another seed than scripts/test, so that a comparison between processes detects a dependence on hash order."""
    os.environ["PYTHONHASHSEED"] = "1"


@pytest.fixture(autouse=True)
def seed_global_generators():
    """River's estimator checks draw from these generators."""
    random.seed(0)
    np.random.seed(0)
