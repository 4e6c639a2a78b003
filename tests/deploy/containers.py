"""Stands in for a container engine: each process gets its own address, names and volumes."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.deploy.tools import output_of
from tests.support.client import eventually
from tests.support.stack import reserve_port

_FETCH = """
import sys, urllib.request
body = sys.stdin.buffer.read() or None
request = urllib.request.Request(sys.argv[1], body, {"Content-Type": "application/json"})
sys.stdout.buffer.write(urllib.request.urlopen(request, timeout=200).read())
"""
_UNSHARE = ("unshare", "--user", "--map-root-user", "--net", "--mount")
_BRIDGE = "ip link add name hub type bridge"


def can_make_namespaces():
    script = f"{_BRIDGE} && ip link add name one type veth peer name two && mount -t tmpfs t /run"
    try:
        return subprocess.run([*_UNSHARE, "sh", "-c", script], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


@dataclass
class Container:
    address: str
    environment: dict
    enter: list  # the words before a command that runs inside
    rewrites: dict  # of the words in its commands
    log: Path
    process: subprocess.Popen | None = None

    def popen(self, command):
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [*self.enter, *(self.rewrites.get(word, word) for word in command)],
                env=self.environment,
                cwd="/",
                stdout=log,
                stderr=log,
            )

    def has_started(self):
        assert self.process.poll() is None, self.log.read_text()
        return "Listening on" in self.log.read_text()

    def passes(self, check):
        assert self.process.poll() is None, self.log.read_text()
        return self.popen(check).wait() == 0

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)


class _Engine(contextlib.ExitStack):
    subnet = None

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.addresses = {}
        self.enter = []

    def run(self, name, command, environment, volumes):
        """`volumes` maps a path inside to a volume's name. Names resolve once they have run."""
        self.addresses[name] = address = f"{self.subnet}.{len(self.addresses) + 2}"
        for volume in volumes.values():
            (self.folder / volume).mkdir(exist_ok=True)
        container = Container(address, dict(environment), [], {}, self.folder / f"{name}.log")
        command = self._isolate(container, command, volumes)
        container.process = self._own(container.popen(command))
        self.callback(lambda: print(f"--- {name}\n{container.log.read_text()[-3000:]}"))
        return container

    def fetch(self, container, port, path, body=None):
        url = f"http://{container.address}:{container.rewrites.get(port, port)}{path}"
        command = [*self.enter, sys.executable, "-c", _FETCH, url]
        return output_of(*command, input=json.dumps(body) if body else "", env={"no_proxy": "*"})

    def _own(self, process):
        self.callback(process.wait)
        self.callback(process.kill)
        return process


class Namespaces(_Engine):
    """A bridge that leads nowhere. Commands and environments are exactly as given."""

    subnet = "10.89.0"

    def __init__(self, folder):
        super().__init__(folder)
        setup = f"{_BRIDGE} && ip addr add {self.subnet}.1/24 dev hub && ip link set hub up"
        _, self.enter = self._hold(_UNSHARE, setup)

    def _hold(self, unshare, setup):
        """Namespaces that last until the engine closes, or this process dies."""
        holder = subprocess.Popen(
            [*unshare, "sh", "-c", f"ip link set lo up && {setup} && echo made && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._own(holder).stdout.readline() == b"made\n"
        enter = ["nsenter", f"--target={holder.pid}", "--preserve-credentials"]
        return holder.pid, [*enter, "--user", "--net", "--mount"]

    def _isolate(self, container, command, volumes):
        hosts = self.folder / "hosts"
        names = {"localhost": "127.0.0.1", **self.addresses}
        hosts.write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        mounts = [["mount", "-n", "--bind", str(hosts), "/etc/hosts"]]
        for path, volume in volumes.items():
            mounts.append(["mount", "-n", "-t", "tmpfs", "tmpfs", str(Path(path).parent)])
            mounts += [["mkdir", path], ["mount", "-n", "--bind", str(self.folder / volume), path]]
        unshare = [*self.enter, "unshare", "--net", "--mount"]
        pid, container.enter = self._hold(unshare, " && ".join(map(shlex.join, mounts)))
        link = f"link{len(self.addresses)}"
        outer = f"ip link add name {link} up master hub type veth peer name eth0 netns {pid}"
        inner = f"ip addr add {container.address}/24 dev eth0 && ip link set eth0 up"
        output_of(*self.enter, "sh", "-c", outer)
        output_of(*container.enter, "sh", "-c", inner)
        return command


class Loopback(_Engine):
    """Where namespaces cannot be made: addresses, ports and paths are rewritten instead."""

    subnet = f"127.{os.getpid() % 250 + 1}.{os.getpid() // 250 % 250}"

    def _isolate(self, container, command, volumes):
        environment = container.environment
        if command[0] == "redis-server":
            self._redis = f"{container.address}:{(port := self._free_port())}"
            container.enter = ["sh", "-c", self._redis_shim(container.address, port), "shim"]
            return command
        environment |= {"EPD_HOST": container.address, "EPD_REDIS": f"redis://{self._redis}"}
        for name, value in list(environment.items()):
            if re.fullmatch("EPD_.*PORT", name):
                environment[name] = container.rewrites[int(value)] = port = self._free_port()
                container.rewrites[f"127.0.0.1:{value}"] = f"{container.address}:{port}"
            for path, volume in volumes.items():
                if value.startswith(path):
                    environment[name] = value.replace(path, str(self.folder / volume))
        return command

    @staticmethod
    def _redis_shim(address, port):
        client = f'[ "$1" = redis-cli ] && exec redis-cli -h {address} -p {port} "$2"'
        return f'{client}; exec "$@" --bind {address} --port {port}'

    def _free_port(self):
        port, holder = reserve_port()
        self.callback(holder.close)
        return str(port)


def wait_until_healthy(container, check):
    eventually(lambda: container.passes(check), f"{container.log.stem} is healthy", 120)
