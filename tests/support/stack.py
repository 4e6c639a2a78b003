"""Runs real services on loopback: one by one as a `Fleet`, or through `epd serve` as `Served`."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import redis

from epd.models.registry import open_model
from epd.roles import Roles
from tests.support import launch
from tests.support.client import Client, eventually


def variables(flags):
    return {f"EPD_{name.upper()}": str(value) for name, value in flags.items() if value is not None}


def reserve_port():
    """Returns the port, and a socket that keeps others off it while its service is down."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port, holder


def all_gone(processes):
    def is_gone(process):
        try:
            if not process.is_running():
                return True
            # It is a zombie once its first thread has ended, but the last one closes its files.
            return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


class Process:
    pid = None

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            if self.is_alive():
                os.kill(self.pid, number)

    def pause(self):
        self.signal(signal.SIGSTOP)

    def resume(self):
        self.signal(signal.SIGCONT)

    def kill(self):
        self.signal(signal.SIGKILL)
        eventually(lambda: not self.is_alive())

    def rss(self):
        return psutil.Process(self.pid).memory_info().rss


class Redis(Process):
    def __init__(self, folder):
        self.port, self._holder = reserve_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self._folder = folder
        self._popen = None

    def start(self, *options):
        assert shutil.which("redis-server"), "redis-server is not on PATH: run `make test`"
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self._popen = subprocess.Popen(
            [*command, *options], cwd=self._folder, stdout=subprocess.PIPE
        )
        self.pid = self._popen.pid
        assert any(b"ready to accept" in line.lower() for line in self._popen.stdout)
        return self

    def is_alive(self):
        return self._popen is not None and self._popen.poll() is None


class Service(Process):
    """One `epd` process. `prepare` runs in it first, and `env` makes it a fresh interpreter."""

    def __init__(self, kind, model, log_path, flags, prepare=None, env=None):
        self.kind = kind
        self.port, self._holder = reserve_port()
        self.address = f"127.0.0.1:{self.port}"
        self.model = model
        self.flags = {"port": self.port, **flags}
        self._log_path = log_path
        self._prepare = prepare
        self._env = env
        self._log_start = 0

    def start(self):
        command = ["worker", "--roles", self.kind]
        if self.kind == "gateway":
            command = ["gateway"]
        elif len(self.kind) == 1:
            command = [Roles.from_initials(self.kind).label]
        command.append(str(self.model))
        environment = {**os.environ, **variables(self.flags), **(self._env or {})}
        self._log_path.touch()
        self._log_start = len(self.log())
        if self._env is None:
            arguments = (command, environment, self._log_path, self._prepare)
            self._process = launch.CONTEXT.Process(
                target=launch.run_epd, args=arguments, daemon=True
            )
            self._process.start()
        else:
            with self._log_path.open("ab") as log:
                command = [sys.executable, "-m", "epd_cli", *command]
                self._process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        self.pid = self._process.pid
        return self

    def wait(self):
        def is_up():
            assert self.is_alive(), self.log()
            return "Listening on" in self.log()[self._log_start :]

        eventually(is_up, f"{self.kind} comes up", 180)
        return self

    def restart(self):
        self.kill()
        return self.start().wait()

    @property
    def exit_code(self):
        return self._process.exitcode if self._env is None else self._process.poll()

    def is_alive(self):
        return self.exit_code is None

    def log(self):
        return self._log_path.read_text()


class Fleet(Client):
    """Flags are given as keywords. Each process reads those that it knows."""

    def __init__(self, model, redis=True):
        self.model = model
        self.folder = Path(tempfile.mkdtemp(prefix="epd-test-"))
        self.redis = Redis(self.folder)
        self.services = []
        self.flags = {"served_model_name": "tiny", "redis": self.redis.url, "threads": 1}
        self.flags |= {"device": "cpu", "grpc_port": 0}
        if redis:
            self.redis.start()
        open_model(str(model))  # resolves the config once, where each process would otherwise

    def with_workers(self, topology, hooks=None, **flags):
        """`topology` lists the workers, as in "e/p/auto", and `hooks` their `prepare` by kind."""
        self.flags |= flags
        try:
            kinds = [kind for kind in topology.split("/") if kind]
            workers = [self.start(kind, prepare=(hooks or {}).get(kind)) for kind in kinds]
            fixed = None if self.redis.is_alive() else ",".join(w.address for w in workers)
            self.gateway = self.start(
                "gateway", prepare=(hooks or {}).get("gateway"), workers=fixed
            )
            Client.__init__(self, f"http://{self.gateway.address}", self.flags.get("api_key"))
            self.gateway.wait()
            self.admit(*workers)
        except BaseException:
            self.close()
            raise
        return self

    def start(self, kind, model=None, prepare=None, env=None, **flags):
        log_path = self.folder / f"{len(self.services)}-{kind}.log"
        service = Service(kind, model or self.model, log_path, self.flags | flags, prepare, env)
        self.services.append(service)
        return service.start()

    def add(self, kind, **options):
        """Start a worker, and wait until the gateway knows it."""
        worker = self.start(kind, **options)
        self.admit(worker)
        return worker

    def add_gateway(self, **options):
        gateway = self.start("gateway", **options).wait()
        client = Client(f"http://{gateway.address}")
        eventually(lambda: len(client.workers()) == len(self.workers()), "the gateway sees all")
        return client

    def await_index(self):
        """Index writes are batched, so wait until they have stopped."""

        def writes():
            return self.redis.client.info("commandstats").get("cmdstat_set", {}).get("calls")

        def is_quiet():
            before = writes()
            time.sleep(0.4)
            return before and writes() == before

        eventually(is_quiet)

    def admit(self, *workers):
        pids = {worker.wait().pid for worker in workers}
        eventually(lambda: pids <= {worker["pid"] for worker in self.workers()}, "workers join")

    def all(self, kind):
        return [service for service in self.services if service.kind == kind]

    def one(self, kind):
        return self.all(kind)[0]

    def service_of(self, worker):
        return next(service for service in self.services if service.pid == worker["pid"])

    def close(self):
        for process in (*self.services, self.redis):
            process.signal(signal.SIGKILL)
        for service in self.services:
            service.kill()
            print(f"--- {service.kind} {service.address}\n{service.log()[-4000:]}")
        self.services = []
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


class Served(Client):
    """`epd serve`, as a user runs it. Its log is printed at the end, or kept at `log_path`."""

    def __init__(
        self,
        *arguments,
        env=None,
        command=(sys.executable, "-m", "epd_cli"),
        cwd=None,
        log_path=None,
    ):
        self._keeps_log = log_path is not None
        self._log = log_path.open("w") if log_path else tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "serve", "--port", "0", *map(str, arguments)],
            env={**os.environ, **(env or {})},
            cwd=cwd,
            stdout=self._log,
            stderr=self._log,
        )

    def log(self):
        return Path(self._log.name).read_text()

    def wait(self):
        def ready_line():
            assert self.process.poll() is None, self.log()
            return re.search(r"epd is ready at (\S+)\. ", self.log())

        Client.__init__(self, eventually(ready_line, "epd serve is ready", 1200)[1])
        return self

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def close(self):
        """Returns once its memory is free again."""
        children = self.descendants() if self.process.poll() is None else []
        self.process.kill()
        self.process.wait()
        eventually(lambda: all_gone(children))
        if not self._keeps_log:
            print(self.log()[-6000:])

    def __enter__(self):
        try:
            return self.wait()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *error):
        self.close()
