"""--api-server-count: several gateway processes look like one."""

import contextlib
import signal
import socket
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import epd
from tests.support.client import Client, eventually
from tests.support.hooks import Gate
from tests.support.requests import chat, picture
from tests.support.stack import Fleet, all_gone, reserve_port

BODY = chat(picture(1), "What is in this picture?", temperature=1, seed=3)


class Gateway(Client):
    def __init__(self, fleet, **flags):
        self.service = fleet.start("gateway", api_server_count=2, **flags).wait()
        super().__init__(f"http://{self.service.address}")

    def children(self):
        """Those that listen on the HTTP port."""
        listening = []
        for child in psutil.Process(self.service.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                ports = {c.laddr.port for c in child.net_connections() if c.status == "LISTEN"}
                listening += [child] * (self.service.port in ports)
        return listening

    def client_of(self, child):
        """Its one connection has been accepted by `child`."""

        def connect():
            client = Client(self.url)
            stream = client.http.get("/version").extensions["network_stream"]
            peers = {connection.raddr for connection in child.net_connections()}
            return client if stream.get_extra_info("client_addr") in peers else client.http.close()

        return eventually(connect, "a connection lands in that process")

    def clients(self):
        return [self.client_of(child) for child in self.children()]


def samples(text):
    return {
        (name, *(v for k, v in sorted(labels.items()) if k not in ("model_name", "role"))): value
        for family in text_string_to_metric_families(text)
        for name, labels, value, *_ in family.samples
        if not name.endswith("_created")
    }


def metrics(client):
    return samples(client.http.get("/metrics").text)


def requests(client):
    return client.http.get("/cluster").json()["requests"]


@pytest.fixture(scope="module")
def gated(tiny_vlm, tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("gate"))
    with Fleet(tiny_vlm).with_workers("epd", hooks={"epd": gate}) as fleet:
        yield fleet, gate


@pytest.fixture
def gate(gated):
    yield gated[1]
    gated[1].open()


@pytest.fixture(scope="module")
def gateway(gated):
    port, _holder = reserve_port()
    gateway = Gateway(gated[0], max_concurrent_requests=2, metrics_port=port)
    gateway.metrics_url = f"http://127.0.0.1:{port}/metrics"
    yield gateway
    gateway.service.kill()


def test_each_process_gives_the_same_bits_and_the_metrics_of_all(gated, gateway, cold):
    clients, before = gateway.clients(), metrics(gateway)
    replies = [each.ask({**BODY, "stream": stream}) for each in clients for stream in (False, True)]
    assert [reply.bits for reply in replies] == [cold(BODY).bits] * 4
    eventually(lambda: requests(gateway) == 0)
    first, second = map(metrics, clients)
    growth = {name[0]: value - before.get(name, 0) for name, value in first.items()}
    assert growth["epd:generation_tokens_total"] == 32
    assert growth["epd:inter_token_latency_seconds_count"] == 28
    assert growth["epd:e2e_request_latency_seconds_count"] == 4

    on_own_port = samples(gateway.http.get(gateway.metrics_url).text)
    assert first == second == {k: v for k, v in on_own_port.items() if k[0].startswith("epd:")}
    assert all(on_own_port["process_cpu_seconds_total", number] > 0 for number in "01")
    gated[0].ask(BODY)
    assert first.keys() == metrics(gated[0]).keys()


def test_they_have_one_grpc_port_and_one_model_card(gated, gateway):
    clients = gateway.clients()
    (address,) = {client.http.get("/cluster").json()["grpc_address"] for client in clients}
    port = int(address.rpartition(":")[2])
    assert all(port in {c.laddr.port for c in p.net_connections()} for p in gateway.children())
    with epd.Client(address) as client:
        reply = client.chat("Hello", max_tokens=8, temperature=0, ignore_eos=True)
    assert reply.text == gateway.ask(chat("Hello")).text
    first, second = (client.http.get("/v1/models/tiny").json() for client in clients)
    assert (first, first["root"]) == (second, str(gated[0].model))


def test_the_limit_on_requests_is_that_of_all_together(gateway, gate, background, cold):
    busy, idle = gateway.clients(), gateway.clients()
    gate.shut()
    replies = [background(client.ask, BODY) for client in busy]
    eventually(lambda: requests(gateway) == 2)
    for client in idle:
        assert "--max-concurrent-requests" in client.refusal(BODY, 429)["message"]
        assert metrics(client)["epd:num_requests_running",] == 2
    gate.open()
    assert [reply.result().bits for reply in replies] == [cold(BODY).bits] * 2


def test_a_port_that_is_in_use_is_never_shared(gated, gateway):
    grpc_port = gateway.http.get("/cluster").json()["grpc_address"].rpartition(":")[2]
    for flag, port in (("port", gateway.service.port), ("grpc_port", grpc_port)):
        second = gated[0].start("gateway", api_server_count=2, **{flag: port})
        eventually(lambda second=second: second.exit_code == 1)
        assert f"{port}: Address already in use (--{flag.replace('_', '-')})" in second.log()


def test_a_process_that_dies_frees_its_places_keeps_its_counts_and_is_replaced(
    gated, gateway, gate, background, cold
):
    doomed, spared = gateway.children()
    lost, kept = gateway.client_of(doomed), gateway.client_of(spared)
    watcher = gateway.client_of(spared)
    lost.ask(BODY)
    tokens = metrics(lost)["epd:generation_tokens_total",]
    gate.shut()
    broken, whole = (background(client.ask, BODY) for client in (lost, kept))
    eventually(lambda: requests(watcher) == 2)
    doomed.kill()
    with pytest.raises(httpx.TransportError):
        broken.result()
    eventually(lambda: requests(watcher) == 1)
    gate.open()
    assert whole.result().bits == cold(BODY).bits
    assert all(Client(gateway.url).is_healthy() for _ in range(8))

    (new,) = eventually(lambda: set(gateway.children()) - {spared}, "it is replaced", 180)
    client = gateway.client_of(new)
    assert client.ask(BODY).bits == cold(BODY).bits
    assert metrics(client)["epd:generation_tokens_total",] == tokens + 16
    client.assert_drains()


def test_sigterm_lets_a_stream_end_after_the_idle_process_has(gated, gate, background, cold):
    gateway = Gateway(gated[0])
    busy, idle = gateway.children()
    gate.shut()
    reply = background(gateway.client_of(busy).follow, BODY)
    eventually(gate.is_holding)
    gateway.service.signal(signal.SIGTERM)
    eventually(lambda: all_gone([idle]))
    gate.open()
    assert reply.result().bits == cold(BODY).bits
    eventually(lambda: gateway.service.exit_code == 0)
    assert all_gone([busy])


def test_a_parent_that_is_killed_leaves_nothing_behind(gateway):
    """This is the last test, since it ends the gateway that the others share."""
    descendants = psutil.Process(gateway.service.pid).children(recursive=True)
    folder = Path(gateway.children()[0].environ()["PROMETHEUS_MULTIPROC_DIR"])
    assert folder.is_dir()
    gateway.service.kill()
    eventually(lambda: all_gone(descendants))
    assert not folder.exists()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", gateway.service.port))
