"""Decides which hosts and addresses a media URL may reach. Nothing here touches the network."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

import httpx

from epd.errors import InvalidRequest, StartupError

_FLAG = "--allowed-media-domains"
_HOST_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")

_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Ranges that `is_global` accepts in some or all versions of Python.
_NOT_PUBLIC = (
    IPv4Network("168.63.129.16/32"),  # Azure's platform endpoint, inside every virtual network
    IPv4Network("192.0.0.0/24"),  # protocol assignments
    IPv4Network("192.88.99.0/24"),  # 6to4 relays
    IPv4Network("224.0.0.0/4"),  # multicast
    IPv6Network("2001::/23"),  # protocol assignments, Teredo among them
    IPv6Network("3fff::/20"),  # documentation
)


def is_public(address: str) -> bool:
    """An IPv6 address that stands for an IPv4 address is judged as that address."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        if ip in _NAT64:
            ip = IPv4Address(ip.packed[-4:])
        elif embedded := ip.ipv4_mapped or ip.sixtofour:
            ip = embedded
        elif ip not in _GLOBAL_UNICAST:
            return False
    return ip.is_global and not any(ip in network for network in _NOT_PUBLIC)


class HostPolicy:
    """A listed host may have any address. Others need a public one, and no list or a `*` in it."""

    def __init__(self, allowed_domains: Iterable[str]) -> None:
        entries = {entry.strip() for entry in allowed_domains}
        self._allows_unlisted = not entries or "*" in entries
        self._patterns = {_parse_pattern(entry) for entry in entries - {"*"}}

    def check_host(self, host: str) -> None:
        """Comes before resolving, so that a refused name does not even reach a name server."""
        if not (self._allows_unlisted or self._lists(host)):
            raise InvalidRequest(f"The media host {host} is not listed in {_FLAG}.")

    def permitted_addresses(self, host: str, addresses: list[str]) -> list[str]:
        """Returns those of the host's addresses that may be connected to: at least one."""
        if self._lists(host):
            return addresses
        if public := [address for address in addresses if is_public(address)]:
            return public
        raise InvalidRequest(
            f"The media host {host} has a private, loopback or otherwise non-public address. "
            f"List it in {_FLAG} to allow it."
        )

    def _lists(self, host: str) -> bool:
        host = _canonical(host)
        return any(
            host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern
            for pattern in self._patterns
        )


def _parse_pattern(entry: str) -> str:
    wildcard = "*." if entry.startswith("*.") else ""
    try:
        host = _canonical(httpx.URL(host=entry.removeprefix(wildcard)).raw_host.decode())
    except httpx.InvalidURL:
        host = ""
    if not (_HOST_NAME.fullmatch(host) or ":" in host):
        raise StartupError(
            f"{_FLAG} takes hosts such as example.com, *.example.com or 10.0.0.7, "
            f"with no scheme, port or path, but got {entry!r}."
        )
    return wildcard + host


def _canonical(host: str) -> str:
    try:
        return str(ip_address(host))
    except ValueError:
        return host.lower().removesuffix(".")
