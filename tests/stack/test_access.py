"""Who may call a worker, over what, and what the logs give away."""

import socket
import time

import grpc
import psutil
import pytest

from epd.v1 import transfer_pb2, transfer_pb2_grpc, worker_pb2, worker_pb2_grpc
from tests.support import stubs
from tests.support.certificates import certificate
from tests.support.client import eventually
from tests.support.requests import chat, image_part, picture
from tests.support.stack import Fleet


def describe_over(channel):
    try:
        stub = worker_pb2_grpc.WorkerServiceStub(channel)
        stub.Describe(worker_pb2.DescribeRequest(), metadata=stubs.authorization(), timeout=20)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_workers_listen_on_loopback_and_demand_the_token(new_fleet, tmp_path):
    fleet = new_fleet()
    for service in fleet.services:
        sockets = psutil.Process(service.pid).net_connections()
        hosts = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
        assert hosts == {"127.0.0.1"}

    for worker in fleet.workers():
        for metadata in ([], [("authorization", "Bearer wrong")], [("authorization", "Bearer ")]):
            with grpc.insecure_channel(worker["address"]) as channel:
                pull = transfer_pb2_grpc.TransferServiceStub(channel).PullBlocks
                with pytest.raises(grpc.RpcError) as error:
                    list(pull(transfer_pb2.PullBlocksRequest(), metadata=metadata))
            assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED

    stranger = fleet.start("gateway", cluster_token_file=tmp_path / "other").wait()
    health = f"http://{stranger.address}/health"
    eventually(lambda: "token is missing or wrong" in fleet.http.get(health).text)
    assert (tmp_path / "other").stat().st_mode & 0o077 == 0

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        announced = worker_pb2.Worker(id="stranger", address=address, model="tiny")
        entry = b"9" * 10 + announced.SerializeToString()
        fleet.redis.client.hset("epd:1:members:tiny", "stranger", entry)
        eventually(lambda: "announcements in Redis are ignored" in fleet.gateway.log())
        time.sleep(0.3)  # it would call right after reading the entry
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert len(fleet.workers()) == 3


@pytest.mark.parametrize("mutual", [False, True])
def test_services_and_redis_talk_over_tls(tiny_vlm, cold, tmp_path, mutual):
    key, cert = certificate(tmp_path, "workers.test")
    with Fleet(tiny_vlm, redis=False) as fleet:
        port = fleet.redis.port
        files = ["--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert]
        fleet.redis.start("--port", "0", "--tls-port", str(port), *files)
        url = f"rediss://127.0.0.1:{port}?ssl_ca_certs={cert}&ssl_certfile={cert}&ssl_keyfile={key}"
        name = "workers.test" if mutual else None
        tls = {"tls_cert": cert, "tls_key": key, "tls_mutual": mutual, "tls_server_name": name}
        fleet.with_workers("e/p/d", redis=url, **tls)
        body = chat(picture(1), "What is this?")
        assert fleet.ask(body).bits == cold(body).bits

        address = fleet.one("d").address
        other_key, other_cert = certificate(tmp_path, "stranger.test")
        anonymous = grpc.ssl_channel_credentials(cert.read_bytes())
        stranger = grpc.ssl_channel_credentials(
            *(f.read_bytes() for f in (cert, other_key, other_cert))
        )
        assert describe_over(grpc.insecure_channel(address)) == "UNAVAILABLE"
        for credentials in (anonymous, stranger):
            outcome = describe_over(grpc.secure_channel(address, credentials))
            assert outcome == ("UNAVAILABLE" if mutual else "OK")


def test_no_prompt_picture_or_secret_is_logged(tiny_vlm):
    with Fleet(tiny_vlm, redis=False) as fleet:
        fleet.redis.start("--requirepass", "redis-secret/secret@secret")
        url = fleet.redis.url.replace("//", "//:redis-secret/secret@secret@")
        fleet.with_workers("e/p/d", redis=url, api_key="api-secret", log_level="debug")
        image = image_part(picture(1))
        fleet.ask(chat(image, "prompt-secret", cache_salt="salt-secret"))
        fleet.refusal(chat(image, "prompt-secret" * 500))
        fleet.refusal(chat(image_part("http://user:url-secret@127.0.0.1:1/?url-secret"), "?"))
        fleet.refusal(chat("prompt-secret", temperature="prompt-secret"))
        fleet.redis.kill()
        eventually(lambda: all("without Redis" in service.log() for service in fleet.services))

        logs = "".join(service.log() for service in fleet.services)
        token = stubs.authorization()[0][1].split()[1]
        for secret in ("secret", token, image["image_url"]["url"][30:70]):
            assert secret not in logs
