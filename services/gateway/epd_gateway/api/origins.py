"""Which web pages may call the API: the gateway's own, and those of --allowed-origins.

Any site that a user visits can make the browser send a POST here. By pointing its own name at our
address (DNS rebinding), it can also pass for our page, and read the answers. A page cannot set
`Origin`, `Host` or `Sec-Fetch-Site`, and programs are not judged at all.
"""

import ipaddress
import socket
from collections.abc import Mapping

from epd.status import ForeignOrigin
from epd_gateway.settings import GatewaySettings

PAGE_HEADER = "x-epd-page"
"""Our page sends it. Another origin's could only after a preflight, which is refused."""

_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".lan", ".home.arpa")
"""Nobody can register a name under these."""


def allowed_origins(settings: GatewaySettings) -> list[str]:
    """vLLM's flag of this name takes a JSON list."""
    return [origin.strip("[\"'").rstrip("]\"'/").lower() for origin in settings.allowed_origins]


class Origins:
    def __init__(self, settings: GatewaySettings) -> None:
        self._allowed = allowed_origins(settings)
        self._names = {socket.gethostname().lower(), settings.host.lower()}
        self._names |= {_name(origin.partition("://")[2]) for origin in self._allowed}
        # A page under a rebound name has no key, and our certificate is not for that name.
        self._takes_any_name = bool(settings.api_key or settings.ssl_certfile)

    def check(self, headers: Mapping[str, str]) -> None:
        if "*" in self._allowed:
            return
        if (origin := headers.get("origin")) is not None:
            if origin.lower() not in self._allowed and not self._is_ours(origin.lower(), headers):
                raise ForeignOrigin(
                    f"pages from {origin[:200]} may not call this gateway (--allowed-origins)"
                )
        elif _is_plain_browser(headers) and not self._may_be(host := headers.get("host", "")):
            raise ForeignOrigin(
                f"{host[:200]} could be another site's name for this gateway. "
                f"Set --api-key, or name http://{host[:200]} in --allowed-origins"
            )

    def _is_ours(self, origin: str, headers: Mapping[str, str]) -> bool:
        scheme, _, address = origin.partition("://")
        if scheme not in ("http", "https"):  # such as `null`, from a sandbox or a file
            return False
        if site := headers.get("sec-fetch-site"):
            return site == "same-origin" and (scheme == "https" or self._may_be(address))
        # A proxy may have changed `Host`.
        same_origin = address == headers.get("host", "").lower() or PAGE_HEADER in headers
        return same_origin and self._may_be(address)

    def _may_be(self, address: str) -> bool:
        """Whether a page at this address is known to have come from us."""
        name = _name(address)
        if self._takes_any_name or name in self._names:
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return "." not in name or name.endswith(_PRIVATE_DOMAINS)
        return True


def _name(address: str) -> str:
    return (address[1:].partition("]") if address[:1] == "[" else address.partition(":"))[0].lower()


def _is_plain_browser(headers: Mapping[str, str]) -> bool:
    """A page's GET to its own origin has no `Origin`. Over TLS or to loopback it has a `Sec-`."""
    is_browser = "accept-language" in headers and "Mozilla/" in headers.get("user-agent", "")
    return is_browser and "sec-fetch-site" not in headers
