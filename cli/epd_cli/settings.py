"""The flags that only the commands themselves read."""

from dataclasses import dataclass, fields
from typing import Literal

from epd.errors import StartupError
from epd.options import option
from epd.roles import Roles

Topology = Literal["e/p/d", "e/pd", "ep/d", "epd"]


@dataclass(frozen=True)
class ListenSettings:
    """Address"""

    host: str = option("127.0.0.1", "Address to listen on.")
    port: int = option(0, "gRPC port; 0 takes a free one.", min=0, max=65535)
    advertise_host: str | None = option(
        None,
        "The host name or address at which the other processes reach this worker. Default: derived "
        "from --host.",
    )


@dataclass(frozen=True)
class SwitchSettings:
    """Automatic roles"""

    peers: tuple[str, ...] = option(
        (), "HOST:PORT of the other workers, for --roles auto without Redis. May be repeated."
    )


@dataclass(frozen=True)
class ServeSettings:
    """Workers"""

    workers_auto: int | None = option(
        None,
        "Start this many workers that load the whole model and each take the role that is most "
        "needed. It replaces --topology and the counts of workers.",
        min=1,
    )
    topology: Topology | None = option(
        None,
        "Which of encode, prefill and decode share a process; a slash separates processes. "
        "Default: epd on one GPU, and otherwise the first of e/p/d, e/pd and epd that fits in "
        "memory.",
    )
    encoders: int = option(1, "Number of workers that encode.", min=1)
    prefills: int = option(1, "Number of workers that prefill.", min=1)
    decodes: int = option(1, "Number of workers that decode.", min=1)
    prefill_tensor_parallel_size: int | None = option(
        None, "Number of devices for each prefill worker. Default: --tensor-parallel-size.", min=1
    )
    decode_tensor_parallel_size: int | None = option(
        None,
        "Number of devices for each worker that decodes. Default: --tensor-parallel-size.",
        min=1,
    )

    def ranks(self, roles: Roles, default: int) -> int:
        """Of a worker with these roles. `default` is --tensor-parallel-size."""
        if Roles.DECODE in roles:
            return self.decode_tensor_parallel_size or default
        return self.prefill_tensor_parallel_size or default if Roles.PREFILL in roles else 1

    def check(self) -> None:
        """Every other flag here divides the workers by role."""
        given = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        if self.workers_auto and (others := [name for name in given if name != "workers_auto"]):
            flags = " and ".join(f"--{name.replace('_', '-')}" for name in others)
            raise StartupError(
                f"--workers-auto starts equal workers that choose their own roles, so it cannot "
                f"go with {flags}"
            )
