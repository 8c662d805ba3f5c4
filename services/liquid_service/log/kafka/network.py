"""Workarounds for kafka-python's network layer."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from kafka.errors import KafkaConnectionError
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector


class _ConnectionManager(KafkaConnectionManager):
    """Patches each connection, and records the last bootstrap failure in `last_error`."""

    last_error: BaseException | None = None

    def get_connection(self, *args: Any, **options: Any) -> Any:
        connection = super().get_connection(*args, **options)
        if self.broker_version_data is None:
            connection.init_future.add_errback(setattr, self, "last_error")
        reauthenticator = connection._reauth
        if "_do_reauth" not in vars(reauthenticator):  # patch each connection once
            connection.connection_made = partial(_preserve_data_before_close, connection)
            reauthenticator._do_reauth = partial(_reauthenticate_connection, reauthenticator._do_reauth)
        return connection


async def _reauthenticate_connection(reauthenticate: Callable[[], Awaitable[None]]) -> None:
    """Report a failed SASL re-authentication as a retriable connection error.

    A broker rejects valid credentials on an open connection if their principal has changed. kafka-python closes the
    connection, and would fail its queued requests with the non-retriable SaslAuthenticationFailedError. Invalid
    credentials still raise that error on the next connection.
    """
    try:
        await reauthenticate()
    except Exception as error:
        raise KafkaConnectionError(f"reconnecting after {error}") from error


def _preserve_data_before_close(connection: Any, transport: Any) -> None:
    """Deliver data that is read together with the end of the stream, which kafka-python would discard.

    A broker that rejects a login sends the error and immediately closes the connection.
    """
    receive = transport._sock_recv

    def receive_data_before_error() -> tuple[bytes, Exception | None]:
        data, error = receive()
        return data, None if data else error  # the next read returns the error again

    transport._sock_recv = receive_data_before_error
    type(connection).connection_made(connection, transport)


class NetworkClientFactory:
    """The `kafka_client` argument of one client, which keeps a reference to the network client that it creates.

    A client that cannot connect reports only a timeout, whatever the cause, and leaves its I/O thread running.
    """

    def __init__(self) -> None:
        self._client: KafkaNetClient | None = None

    def __call__(self, **config: Any) -> KafkaNetClient:
        selector = NetworkSelector(**config)
        self._connection_manager = _ConnectionManager(selector, **config)
        self._client = KafkaNetClient(selector, self._connection_manager)
        return self._client

    def close_failed_client(self) -> BaseException | None:
        """Stop the I/O thread, and return the error of the last failed connection."""
        if self._client is None:
            return None
        cause = self._connection_manager.last_error
        self._client.close()
        return cause
