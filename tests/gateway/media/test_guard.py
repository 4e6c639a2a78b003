"""The guard's decisions as pure functions: no name here is resolved, and no address contacted."""

import pytest

from epd.errors import InvalidRequest, StartupError
from epd_gateway.media.guard import HostPolicy, is_public

PUBLIC, PRIVATE = "93.184.216.34", "10.0.0.7"


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.9.9.9", "0.0.0.0", "10.0.0.1", "172.31.0.1", "192.168.1.1"),
        *("169.254.169.254", "100.100.100.200", "168.63.129.16", "192.0.0.192", "198.18.0.1"),
        *("224.0.0.1", "240.0.0.1", "255.255.255.255"),
        *("::", "::1", "fe80::1%eth0", "fd00:ec2::254", "fec0::1", "ff0e::1", "2001:db8::1"),
        *("::ffff:127.0.0.1", "::ffff:100.64.0.1", "::10.0.0.1", "::ffff:0:10.0.0.1"),
        *("64:ff9b::10.0.0.1", "64:ff9b:1::1", "2002:7f00:1::", "2001:0:4136:e378::1"),
    ],
)
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize(
    "address",
    [PUBLIC, "172.32.0.1", "2606:2800::1", f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2002:5db8::"],
)
def test_addresses_that_are_public(address):
    assert is_public(address)


@pytest.mark.parametrize(
    ("domains", "host", "reachable"),
    [
        ([], "example.com", [PUBLIC]),
        (["*"], "example.com", [PUBLIC]),
        (["*", "store"], "example.com", [PUBLIC]),
        (["*", "store"], "store", [PRIVATE, PUBLIC]),
        (["Example.COM"], "example.com.", [PRIVATE, PUBLIC]),
        (["*.example.com"], "a.b.example.com", [PRIVATE, PUBLIC]),
        (["bücher.example"], "xn--bcher-kva.example", [PRIVATE, PUBLIC]),
        (["[fd00:0::1]"], "fd00::1", [PRIVATE, PUBLIC]),
    ],
)
def test_only_listed_hosts_may_be_private(domains, host, reachable):
    policy = HostPolicy(domains)
    policy.check_host(host)
    assert policy.permitted_addresses(host, [PRIVATE, PUBLIC]) == reachable


@pytest.mark.parametrize(
    ("domain", "host"),
    [
        ("example.com", "www.example.com"),
        ("example.com", "example.com.test"),
        ("*.example.com", "example.com"),
        ("*.example.com", "badexample.com"),
    ],
)
def test_a_list_excludes_every_other_host(domain, host):
    with pytest.raises(InvalidRequest, match="not listed in --allowed-media-domains"):
        HostPolicy([domain]).check_host(host)


@pytest.mark.parametrize(
    "entry", ["", "https://example.com", "store:9000", "example.com/a", "*example.com", "a,b"]
)
def test_an_entry_that_could_never_match_stops_the_start(entry):
    with pytest.raises(StartupError, match="--allowed-media-domains takes hosts"):
        HostPolicy([entry])
