"""Ports that a supervisor keeps for its children."""

import contextlib
import socket
import sys

from epd.errors import StartupError
from epd.fleet.channels import join_address


def reserve_port(
    stack: contextlib.ExitStack, host: str, port: int, flag: str = "--port", *, shared: bool = False
) -> int:
    """Fails if another program listens there. On Linux the port stays bound, for each restart.

    Children would split a `shared` port with those of another gateway, which may be starting and
    not listen yet. So its holder also takes a name, which like the port belongs to the network
    namespace and ends with the process.
    """
    holder = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        holder.bind((host, port))
        bound = holder.getsockname()[:2]
        if shared:
            name = stack.enter_context(socket.socket(socket.AF_UNIX))
            name.bind(f"\0epd-gateway {join_address(*bound)}")
    except OSError as error:
        holder.close()
        address = join_address(host, port)
        raise StartupError(f"cannot listen on {address}: {error.strerror} ({flag})") from error
    if sys.platform != "linux":
        holder.close()
    return int(bound[1])
