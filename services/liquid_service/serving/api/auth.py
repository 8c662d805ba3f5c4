"""Authorization by bearer token, and the cross-origin checks that protect anonymous access."""

import hmac
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from liquid_service.errors import RejectedError
from liquid_service.settings import Settings, is_loopback

AccessLevel = Literal["public", "read", "predict", "teach"]

TOKEN_NAMES_BY_ACCESS_LEVEL: dict[AccessLevel, tuple[str, ...]] = {
    "public": (),
    "read": ("predict", "teach"),
    "predict": ("predict",),
    "teach": ("teach",),
}
"""The tokens that grant each access level. Any one of them is sufficient."""


class Authorizer:
    """Check requests against the settings `predict_token`, `teach_token` and `allow_anonymous`."""

    def __init__(self, settings: Settings) -> None:
        secrets = {"predict": settings.predict_token, "teach": settings.teach_token}
        tokens = {name: secret.get_secret_value().encode() for name, secret in secrets.items() if secret}
        self._tokens_by_access_level = {
            access_level: [tokens[name] for name in token_names if name in tokens]
            for access_level, token_names in TOKEN_NAMES_BY_ACCESS_LEVEL.items()
        }
        self._anonymous_access_levels: set[AccessLevel] = set()
        # Setting predict_token also disables anonymous training, even if teach_token is not set.
        if settings.is_anonymous_allowed and not settings.predict_token:
            self._anonymous_access_levels.update(("read", "predict"))
            if not settings.teach_token:
                self._anonymous_access_levels.add("teach")
        self._requires_loopback_host = not settings.allow_anonymous

    def check_access(self, access_level: AccessLevel, method: str, headers: Mapping[bytes, bytes]) -> None:
        """Raise `RejectedError` unless a request with these lower-case ASGI `headers` has `access_level`."""
        if access_level == "public":
            return
        if access_level in self._anonymous_access_levels:
            self._check_origin_and_host(method, headers)
            return
        valid_tokens = self._tokens_by_access_level[access_level]
        if not valid_tokens:
            raise RejectedError(f"this endpoint is disabled, because no {access_level}_token is set", "forbidden")
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        is_valid_token = any(hmac.compare_digest(token.strip(), valid_token) for valid_token in valid_tokens)
        if scheme.lower() != b"bearer" or not is_valid_token:
            token_names = " or ".join(TOKEN_NAMES_BY_ACCESS_LEVEL[access_level])
            raise RejectedError(
                f'send the {token_names} token in the header "Authorization: Bearer TOKEN"', "unauthorized"
            )

    def _check_origin_and_host(self, method: str, headers: Mapping[bytes, bytes]) -> None:
        """Reject cross-site request forgery and DNS rebinding.

        A browser sends Origin with every POST, and a domain that was rebound to a loopback address shows in Host. The
        service's /docs page may post from a loopback origin, which no other site can have.
        """
        host = headers.get(b"host")
        has_loopback_host = host is not None and _is_loopback_host(host)
        if method == "POST" and b"origin" in headers:
            is_same_origin = has_loopback_host and headers[b"origin"] == b"http://" + headers[b"host"]
            if not is_same_origin:
                raise RejectedError(
                    "a web page may not post here without a token (the request has an Origin header)", "forbidden"
                )
        if self._requires_loopback_host and host is not None and not has_loopback_host:
            raise RejectedError(
                "the Host header must be localhost or a loopback address, unless tokens are set", "forbidden"
            )


@lru_cache(16)
def _is_loopback_host(host: bytes) -> bool:
    hostname = re.sub(r":\d*$", "", host.decode("latin-1").lower())
    return is_loopback(hostname.removeprefix("[").removesuffix("]"))
