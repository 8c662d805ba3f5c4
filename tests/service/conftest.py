import uuid
from contextlib import ExitStack

import pytest

from liquid_service.service import Service
from liquid_service.settings import Settings
from tests.service.harness import ForkedServiceProcess, KafkaBroker, ServiceProcess, ServiceTestClient, run_server


@pytest.fixture(scope="package")
def broker(tmp_path_factory):
    with run_server(KafkaBroker(tmp_path_factory.mktemp("kafka"))) as broker:
        broker.wait_for_group_coordinator()
        yield broker


@pytest.fixture
def topic():
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def kafka_settings(broker, topic):
    """Settings for a new topic on the shared broker."""
    return {"kafka": broker.address, "topic": topic}


@pytest.fixture(params=["embedded", "kafka"])
def log_settings(request):
    return request.getfixturevalue("kafka_settings") if request.param == "kafka" else {}


@pytest.fixture
def start_service_process(tmp_path):
    """A factory that runs `liquid-stream serve` as a subprocess and, if `start` is true, waits until it is ready.

    The process is forked with its modules and kernels loaded. With `is_forked=False` it is a new interpreter.
    """
    processes = []

    def create_process(start=True, is_forked=True, **settings):
        process_class = ForkedServiceProcess if is_forked else ServiceProcess
        process = process_class(tmp_path / f"service-{len(processes)}", **{"snapshot_seconds": 0.2} | settings)
        processes.append(process)
        return process.start() if start else process

    yield create_process
    for process in processes:
        process.kill()


@pytest.fixture
def start_service(tmp_path):
    """A factory that runs the service in the test's process, which avoids the import time of a subprocess.

    It returns a `ServiceTestClient` with the additional attributes `node`, `state_dir` and `stop`. If `ready` is true,
    it first waits until the service has a model or a fatal error.
    """
    with ExitStack() as fixture_stack:

        def create_service(ready=True, **settings):
            defaults = {"port": 0, "state_dir": tmp_path / uuid.uuid4().hex, "snapshot_seconds": 0.2}
            service_stack = fixture_stack.enter_context(ExitStack())
            service = service_stack.enter_context(Service(Settings(**defaults | settings)))
            client = ServiceTestClient()
            client.url = service.url
            client.node = service.node
            client.state_dir = service.node.settings.state_dir
            client.stop = service_stack.close
            if ready:
                client.wait_until(lambda: service.node.view or service.node.fatal_error, "a model")
            return client

        yield create_service
