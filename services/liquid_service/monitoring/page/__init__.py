"""The live page: one HTML document with inline style and script, and a content security policy that allows no other."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from string import Template


def _read_assets(*file_names: str) -> str:
    return "\n".join(files(__name__).joinpath(file_name).read_text(encoding="utf-8") for file_name in file_names)


def _compute_csp_hash(source: str) -> str:
    digest = sha256(source.encode()).digest()
    return f"'sha256-{b64encode(digest).decode()}'"


_STYLE = _read_assets("style.css")
_SCRIPT = _read_assets(
    "dom.js", "format.js", "charts.js", "labels.js", "keys.js", "scores.js", "problems.js", "main.js"
)
_CSP_DIRECTIVES = (
    "default-src 'none'",
    f"style-src {_compute_csp_hash(_STYLE)}",
    f"script-src {_compute_csp_hash(_SCRIPT)}",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)

LIVE_PAGE_HTML = Template(_read_assets("index.html")).substitute(style=_STYLE, script=_SCRIPT).encode()
LIVE_PAGE_HEADERS = {
    "Content-Security-Policy": "; ".join(_CSP_DIRECTIVES),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
