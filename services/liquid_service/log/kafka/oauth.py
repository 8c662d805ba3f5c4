"""Access tokens for the SASL mechanism OAUTHBEARER."""

import base64
import json
import threading
import time
import urllib.error
import urllib.parse
import urllib.request

from kafka.net.sasl.oauth import AbstractTokenProvider

from liquid_service.errors import FatalError, UnavailableError
from liquid_service.settings import KafkaSettings

_RENEWAL_LIFETIME_FRACTION = 0.5
"""A token is renewed after this fraction of its lifetime."""
_DEFAULT_LIFETIME_SECONDS = 60
_REQUEST_TIMEOUT_SECONDS = 4


class OAuthTokenProvider(AbstractTokenProvider):
    """Caches a token from an OAuth endpoint (the client credentials grant of RFC 6749) or from the MSK IAM signer.

    `token` and `extensions` implement kafka-python's interface.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._token = ""
        self._renewal_time = 0.0

    def token(self) -> str:
        with self._lock:
            if time.time() >= self._renewal_time:
                create_token = self._sign_msk_token if self._settings.kafka_msk_region else self._request_token
                self._token, lifetime_seconds = create_token()
                self._renewal_time = time.time() + _RENEWAL_LIFETIME_FRACTION * lifetime_seconds
            return self._token

    def extensions(self) -> dict[str, str]:
        return self._settings.kafka_token_extensions

    def _request_token(self) -> tuple[str, float]:
        """Return a token from `kafka_token_url`, and its lifetime in seconds."""
        settings = self._settings
        assert settings.kafka_username and settings.kafka_password
        url = str(settings.kafka_token_url)
        form_fields = {"grant_type": "client_credentials"}
        if settings.kafka_token_scope:
            form_fields["scope"] = settings.kafka_token_scope
        client_id = urllib.parse.quote_plus(settings.kafka_username)
        client_secret = urllib.parse.quote_plus(settings.kafka_password.get_secret_value())
        credentials = base64.b64encode(f"{client_id}:{client_secret}".encode()).decode()
        request = urllib.request.Request(url, urllib.parse.urlencode(form_fields).encode())
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
        try:
            with urllib.request.urlopen(request, timeout=_REQUEST_TIMEOUT_SECONDS) as response:
                body = json.load(response)
            return body["access_token"], float(body.get("expires_in", _DEFAULT_LIFETIME_SECONDS))
        except (OSError, ValueError, KeyError) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code in (400, 401, 403):
                raise FatalError(
                    f"{url} refused the login ({error}): check kafka_username, kafka_password and kafka_token_scope"
                ) from None
            raise UnavailableError(f"the token request to {url} failed: {error!r}") from None

    def _sign_msk_token(self) -> tuple[str, float]:
        """Return a token that is signed with the host's AWS credentials, and its lifetime in seconds."""
        try:
            from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
        except ImportError:
            raise FatalError(
                'kafka_msk_region needs the MSK IAM signer: run pip install ".[msk]" in the repository'
            ) from None
        try:
            token, expiry_ms = MSKAuthTokenProvider.generate_auth_token(self._settings.kafka_msk_region)
        except Exception as error:  # without credentials, the signer dereferences None
            raise UnavailableError(f"cannot sign a token for MSK ({error!r}): check the AWS credentials") from None
        return token, expiry_ms / 1000 - time.time()
