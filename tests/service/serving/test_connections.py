"""Connection handling, with real HTTP clients and raw sockets."""

import http.client
import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from threading import Barrier

import httpx
import pytest

from liquid_service.client import HttpSender, call
from liquid_service.serving.api import admission, http_protocol
from tests.processes import require_program, run_command
from tests.service.drifting_stream import encode_batch

JAVA_CLIENT_SOURCE = """
import java.net.URI;
import java.net.http.*;

class Post {
    public static void main(String[] args) throws Exception {
        var body = HttpRequest.BodyPublishers.ofString(args[1]);
        var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
        System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).statusCode());
    }
}
"""


def open_connection(service):
    return socket.create_connection(("127.0.0.1", httpx.URL(service.url).port), timeout=30)


def test_request_with_upgrade_header_keeps_its_body(start_service, tmp_path):
    service = start_service()
    url = f"{service.url}/learn"
    body = encode_batch(0).decode()
    curl_command = [require_program("curl"), "-fs", "--noproxy", "*", "--http2", "--data-binary", body]
    run_command(*curl_command, url, url)
    run_command(*curl_command, "-H", "Transfer-Encoding: chunked", url)
    source_file = tmp_path / "Post.java"
    source_file.write_text(JAVA_CLIENT_SOURCE)
    assert run_command(require_program("java"), "-XX:TieredStopAtLevel=1", source_file, url, body) == "200"
    service.wait_for_status(rows_learned=64)


def test_chunked_bodies_reserve_only_the_received_bytes(start_service):
    service = start_service()
    client_count = 16
    barrier = Barrier(client_count)

    def generate_chunks():
        yield encode_batch(0)[:10]
        barrier.wait(120)
        time.sleep(0.1)
        yield encode_batch(0)[10:]

    def post_chunked_body(_):
        return service.post("/learn", content=generate_chunks()).status_code

    with ThreadPoolExecutor(client_count) as executor:
        assert set(executor.map(post_chunked_body, range(client_count))) == {200}


def assert_closed_without_response(connection):
    with suppress(ConnectionResetError):  # the service closed it before reading the last data
        assert connection.recv(1024) == b""


@pytest.mark.parametrize("data", [b"", b"GET /"])
def test_connection_with_incomplete_headers_times_out(start_service, monkeypatch, data):
    monkeypatch.setattr(http_protocol, "HEADER_TIMEOUT_SECONDS", 0.2)
    with open_connection(start_service()) as connection:
        if data:
            connection.sendall(data)
        assert_closed_without_response(connection)


def test_incomplete_headers_after_a_response_time_out(start_service, monkeypatch):
    monkeypatch.setattr(http_protocol, "HEADER_TIMEOUT_SECONDS", 3600)
    with open_connection(start_service()) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        response = http.client.HTTPResponse(connection)
        response.begin()
        response.read()
        assert response.status == 200
        monkeypatch.setattr(http_protocol, "HEADER_TIMEOUT_SECONDS", 0.2)
        connection.sendall(b"GET /")
        assert_closed_without_response(connection)


def test_idle_connections_cannot_exhaust_file_descriptors(start_service_process):
    service = start_service_process()
    resource.prlimit(service.process.pid, resource.RLIMIT_NOFILE, (256, 256))
    with ExitStack() as idle_connections:
        for _ in range(10):
            for _ in range(30):
                idle_connections.enter_context(open_connection(service))
            call(service.url, "/healthz")  # returns after the service has accepted the earlier connections
        call(service.url, "/learn", encode_batch(0))
        service.wait_for_status(rows_learned=16)
        assert service.wait_for_snapshot()["rows_learned"] == 16
    assert service.get_metrics()["liquid_snapshots_total{outcome=failed}"] == 0


@pytest.mark.parametrize(("size_mib", "token", "expected_status"), [(17, "t", "413"), (15, "wrong", "401")])
def test_client_receives_a_rejection_sent_before_the_end_of_its_body(
    start_service, monkeypatch, size_mib, token, expected_status
):
    monkeypatch.setattr(admission, "_DRAIN_TIMEOUT_SECONDS", 120)
    service = start_service(teach_token="t")
    with (
        HttpSender(service.url, token, retry_timeout_seconds=0) as sender,
        pytest.raises(ValueError, match=expected_status),
    ):
        sender.send(b" " * (size_mib * 2**20))
