"""epd works once installed, away from its checkout: alone, and as compose.yaml runs it."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.deploy import compose, containers, installs
from tests.deploy.tools import ROOT, need, output_of
from tests.support.client import Reply, eventually
from tests.support.requests import chat, picture
from tests.support.stack import Served

pytestmark = pytest.mark.timeout(900)  # the first test compiles the kernels too


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    source = installs.copy_build_context(tmp_path_factory.mktemp("source"))
    wheel = installs.build_wheel(source, tmp_path_factory.mktemp("dist"))
    return installs.install(wheel, tmp_path_factory.mktemp("from-wheel"))


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    need("git")
    folder = installs.copy_build_context(tmp_path_factory.mktemp("repository"))
    (folder / ".gitignore").write_text((ROOT / ".gitignore").read_text())
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--message", "All"]):
        output_of(*git, *step, cwd=folder)
    return installs.install(f"git+file://{folder}", tmp_path_factory.mktemp("from-git"))


def packages_of(programs):
    [packages] = programs.parent.glob("lib/python*/site-packages")
    return packages


@pytest.mark.parametrize("install", ["from_wheel", "from_git"])
def test_an_install_has_every_file_and_sees_no_checkout(install, request):
    programs = request.getfixturevalue(install)
    packages = packages_of(programs)
    protos = {path.relative_to(ROOT / "protos") for path in ROOT.glob("protos/**/*.proto")}
    wanted = {"epd_protos" / path for path in protos}
    for package in (*ROOT.glob("*/epd*/__init__.py"), *ROOT.glob("services/*/*/__init__.py")):
        files = (path for path in package.parent.rglob("*.*") if path.suffix != ".pyc")
        wanted |= {path.relative_to(package.parents[1]) for path in files}
    assert {Path("epd_protos/epd/v1/gateway.proto"), Path("epd_cli/samples/cat.jpg")} <= wanted
    assert [path for path in wanted if not (packages / path).exists()] == []

    search = output_of(programs / "python", "-c", "import sys; print(*sys.path)", cwd=programs)
    holders = [folder for folder in search.split() if Path(folder, "epd").exists()]
    assert holders == [str(packages)]


@pytest.mark.parametrize("install", ["from_wheel", "from_git"])
def test_an_install_serves_on_the_compiled_kernels(install, request, tiny_vlm, cold, tmp_path):
    programs = request.getfixturevalue(install)
    body = chat(packages_of(programs).joinpath("epd_cli/samples/cat.jpg").read_bytes(), "What?")
    flags = ["--topology", "epd", "--device", "cpu", "--threads", 1, "--grpc-port", 0]
    outside = {"env": {"PYTHONPATH": ""}, "cwd": tmp_path}
    with Served(tiny_vlm, *flags, command=[programs / "epd"], **outside) as server:
        assert [worker["kernels"] for worker in server.workers()] == ["cpu"]
        assert server.ask(body).bits == cold(body).bits


def up(engine, services, programs):
    """Start what `docker compose up` would, in its order, and wait as `--wait` does."""
    image = compose.image_environment() | {"PATH": f"{programs}:{os.environ['PATH']}"}
    assert json.loads(compose.image_instructions()["ENTRYPOINT"]) == ["tini", "--", "epd"]

    def start(name, replica, entrypoint):
        service = services[name]
        return engine.run(
            f"{name}-{replica}" if replica else name,
            [*entrypoint, *service["command"]],
            image | compose.variables_of(service),
            {volume["target"]: volume["source"] for volume in service.get("volumes", ())},
        )

    def check(name):
        kind, *command = services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return command

    containers.wait_until_healthy(start("redis", 0, []), check("redis"))
    gateway = start("gateway", 0, ["epd"])
    workers = [
        (name, start(name, replica, ["epd"]))
        for name in compose.WORKERS
        for replica in range(services[name]["deploy"]["replicas"])
    ]
    for name, container in (*workers, ("gateway", gateway)):
        eventually(container.has_started, f"{name} starts", 240)
        containers.wait_until_healthy(container, check(name))
    return gateway, workers, check("gateway")


@pytest.mark.skipif(sys.platform != "linux", reason="needs namespaces, or all of 127.0.0.0/8")
def test_composes_own_commands_answer_a_picture(from_wheel, tiny_vlm, cold, tmp_path):
    settings = {"EPD_ENCODERS": "3", "EPD_REDIS_PASSWORD": "a/b@c"}
    services = compose.resolve(EPD_MODEL=str(tiny_vlm), **settings)
    kind = containers.Namespaces if containers.can_make_namespaces() else containers.Loopback
    with kind(tmp_path) as engine:
        gateway, workers, gateway_check = up(engine, services, from_wheel)
        port = services["gateway"]["ports"][0]["target"]

        def members():
            listed = json.loads(engine.fetch(gateway, port, "/cluster"))["workers"]
            return {(*w["roles"], w["address"].split(":")[0], w["kernels"]) for w in listed}

        expected = {(name, container.address, "cpu") for name, container in workers}
        assert len(expected) == 5
        eventually(lambda: members() == expected, "each worker announces its own address")

        body = chat(picture(1), "What is this?")
        reply = Reply().add(json.loads(engine.fetch(gateway, port, "/v1/chat/completions", body)))
        assert reply.bits == cold(body).bits
        for _, container in (("gateway", gateway), *workers):
            assert "epd:" in engine.fetch(container, 9400, "/metrics")

        assert dict(workers)["decode"].stop() == 0
        eventually(lambda: not gateway.passes(gateway_check), "the gateway's check fails")
        assert gateway.stop() == 0
