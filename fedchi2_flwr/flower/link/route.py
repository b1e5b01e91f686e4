"""The way from this machine to the SuperLink: directly, or through the environment's proxy.

A proxy's password is taken out of its URL here, before any library can quote that in an error.
"""

import ipaddress
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from http.cookiejar import CookieJar, DefaultCookiePolicy
from urllib.parse import unquote
from urllib.request import getproxies

import httpx

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.federation.roster import host_and_port

# A connection that carries nothing for this long is taken for dead. The SuperLink holds no request
# back, and pieces are cut to take a few seconds.
REQUEST_SECONDS = 10
# The SuperLink's uvicorn closes a connection that has been idle for 5 s. A request sent just before
# that, or over a slow link, would meet a closed connection. So the client gives one up earlier.
_KEEP_ALIVE_SECONDS = 3
_LIMITS = httpx.Limits(
    max_connections=100, max_keepalive_connections=20, keepalive_expiry=_KEEP_ALIVE_SECONDS
)
# The credentials end at the last "@", so a password may hold any character without escaping it.
_PROXY_URL = re.compile(
    r"(?:(?P<scheme>[a-z0-9]+)://)?(?:(?P<credentials>.*)@)?"
    r"(?P<host>\[[0-9a-f:]+\]|[\w.-]+)(?::(?P<port>[0-9]{1,5}))?/?",
    re.IGNORECASE,
)
_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_LAST_PORT = 65535


@dataclass(frozen=True)
class NamedProxy:
    """A proxy, and the environment variable that names it."""

    variable: str
    scheme: str
    # HOST:PORT.
    address: str
    credentials: tuple[str, str] | None = field(repr=False)

    def __str__(self) -> str:
        return f"the proxy {self.address} in {self.variable}"


def proxy_for(address: str) -> NamedProxy | None:
    """Return the proxy through which to reach HOST:PORT. Loopback never needs one."""
    settings = getproxies()
    host, port = host_and_port(address)
    exceptions = settings.get("no", "").replace(",", " ").split()
    if _is_loopback(host) or any(_covers(entry, host, port) for entry in exceptions):
        return None
    for kind in ("https", "all"):
        if settings.get(kind):
            return _parsed(f"{kind.upper()}_PROXY", settings[kind])
    return None


def http_client(tls: ssl.SSLContext, proxy: NamedProxy | None) -> httpx.Client:
    """Make a client that follows no redirect: a SuperLink could aim a node at its own network."""
    through = None
    if proxy:
        through = httpx.Proxy(f"{proxy.scheme}://{proxy.address}", auth=proxy.credentials)
    # Each response could set new cookies, which would fill the memory.
    no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
    try:
        return httpx.Client(
            verify=tls,
            proxy=through,
            cookies=no_cookies,
            timeout=REQUEST_SECONDS,
            limits=_LIMITS,
            trust_env=False,
        )
    except ImportError:
        raise InputError(
            f"{proxy} speaks SOCKS; run `pip install 'httpx[socks]'`, or name an HTTP proxy in "
            "HTTPS_PROXY"
        ) from None


def _parsed(variable: str, url: str) -> NamedProxy:
    # The value is not quoted, since there is no telling which part of it is the password.
    malformed = InputError(f"{variable} must be http://HOST:PORT or http://USER:PASSWORD@HOST:PORT")
    match = _PROXY_URL.fullmatch(url.strip())
    if not match or not url.strip().isprintable():
        raise malformed
    scheme = (match["scheme"] or "http").lower()
    if scheme not in _DEFAULT_PORTS:
        raise malformed
    port = int(match["port"] or _DEFAULT_PORTS[scheme])
    if not 0 < port <= _LAST_PORT:
        raise malformed
    credentials = None
    if match["credentials"]:
        user, _, password = match["credentials"].partition(":")
        credentials = unquote(user), unquote(password)
    return NamedProxy(variable, scheme, f"{match['host']}:{port}", credentials)


def _covers(entry: str, host: str, port: int) -> bool:
    """Tell whether an entry of NO_PROXY, which is a domain, an address or a network, has a host."""
    if entry == "*":
        return True
    name = entry.removesuffix(f":{port}").strip("[]").lstrip("*.").lower()
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(name, strict=False)
    return f".{host.lower()}".endswith(f".{name}")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
