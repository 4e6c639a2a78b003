"""What the check runs on: the card, the cores and the software."""

import importlib.metadata
import json
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from epd import host

ROOT = Path(__file__).resolve().parents[2]
GIB = 1 << 30

_BYTES_PER_CORE = 3 * GIB  # a server's processes and transformers, which one core keeps busy
_IDLE_PERCENT = 10
_PACKAGES = ("torch", "triton", "transformers", "numpy", "grpcio")

# In a process of its own, since a CUDA context would stay on the card for good.
_DESCRIBE_CARD = """
import json, sys, torch
if torch.version.cuda is None:
    sys.exit(f"torch {torch.__version__} is not a CUDA build")
card = torch.cuda.get_device_properties(0)
free, total = torch.cuda.mem_get_info(0)
capability = f"{card.major}.{card.minor}"
print(json.dumps([card.name, f"GPU-{card.uuid}", capability, torch.version.cuda, free, total]))
"""


class NoCard(Exception):
    pass


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    capability: str
    cuda: str
    free_bytes: int
    total_bytes: int

    @staticmethod
    def find():
        """The first that CUDA_VISIBLE_DEVICES leaves."""
        command = [sys.executable, "-c", _DESCRIBE_CARD]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        except subprocess.TimeoutExpired:
            raise NoCard("the driver did not answer in two minutes") from None
        if result.returncode:
            lines = result.stderr.strip().splitlines()
            errors = [line for line in lines if "Error: " in line] or lines or ["torch crashed"]
            raise NoCard(errors[-1])
        return Card(*json.loads(result.stdout.splitlines()[-1]))

    def query(self, field):
        """None where nvidia-smi is missing or does not know."""
        return _output("nvidia-smi", f"--id={self.uuid}", f"--query-gpu={field}", _BARE_VALUES)

    def is_busy(self):
        """The figure is an average over up to a second, so what has just ended still shows."""
        for _ in range(10):
            percent = self.query("utilization.gpu") or ""
            if not percent.isdigit() or int(percent) <= _IDLE_PERCENT:
                return False
            time.sleep(0.5)
        return True


_BARE_VALUES = "--format=csv,noheader,nounits"


def usable_cores():
    return max(1, min(host.cores(), psutil.virtual_memory().available // _BYTES_PER_CORE))


def describe(card):
    """The report's first table."""
    facts = {"Card": "none"}
    if card:
        memory = f"{card.free_bytes / GIB:.1f} of {card.total_bytes / GIB:.1f} GiB free"
        facts["Card"] = f"{card.name}, compute capability {card.capability}, {memory}"
        facts["Driver"] = f"{card.query('driver_version') or 'unknown'}, CUDA {card.cuda} in torch"
    memory = f"{host.memory_bytes() / GIB:.0f} GiB"
    facts["Host"] = f"{platform.system()} {platform.machine()}, {host.cores()} cores, {memory}"
    versions = (f"{name} {_version(name)}" for name in _PACKAGES)
    facts["Software"] = ", ".join([f"Python {platform.python_version()}", *versions])
    commit = _output("git", "describe", "--always", "--dirty", "--exclude=*")
    return facts | {"Commit": commit or "unknown"}


def _version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def _output(*command):
    try:
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if result.returncode else result.stdout.strip()
