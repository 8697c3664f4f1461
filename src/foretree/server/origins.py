"""Keeps web pages out. A browser lets any page post to a local port, and rebinding its name lets it read the answer."""

import ipaddress
import socket
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from foretree.runtime.errors import brief
from foretree.server.errors import ApiError

LOCAL_SUFFIXES = (".localhost", ".local", ".internal")  # which nobody can register
PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def with_cors(app: ASGIApp, allowed: list[str]) -> ASGIApp:
    """Around the whole application, or a page could not read the answer to a fault."""
    if not allowed:
        return app
    return CORSMiddleware(
        app,
        allow_origins=allowed,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["Retry-After"],
        allow_private_network=True,  # Chrome asks before it lets a public page reach a local address
    )


def refuse_pages(headers: Mapping[str, str], allowed: Collection[str], on_loopback: bool) -> None:
    """Browsers send an Origin with every POST. Applications that are not pages send none, or another scheme."""
    origin, host = headers.get("origin"), headers.get("host", "")
    if "*" in allowed or origin in allowed:
        return
    is_local = _is_local(_host_name(f"//{host}"))
    is_page = origin is not None and origin.lower().startswith(("http:", "https:", "null"))
    if is_page and not (is_local and origin == f"http://{host}"):
        raise ApiError(403, f"pages from {brief(origin)} may not use this server: see --allow-origin", code="forbidden")
    is_known = is_local or _host_name(f"//{host}") in map(_host_name, allowed)
    if on_loopback and not is_known and not any(name in headers for name in PROXY_HEADERS):
        raise ApiError(403, f"this server is not {brief(host)}: see --allow-origin", code="forbidden")


def _host_name(address: str) -> str | None:
    try:
        return urlsplit(address).hostname or ""
    except ValueError:
        return None


def _is_local(name: str | None) -> bool:
    if name is None:
        return False
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return name in ("", "localhost", socket.gethostname().lower()) or name.endswith(LOCAL_SUFFIXES)
