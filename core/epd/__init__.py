"""The gRPC client, and what epd's services share."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from epd.client import AsyncClient, Client, Reply, message

__all__ = ["AsyncClient", "Client", "Reply", "message"]


def __getattr__(name: str) -> object:
    """On first use, so that a command which only shows its help does not load gRPC."""
    if name not in __all__:
        raise AttributeError(f"module 'epd' has no attribute {name!r}")
    from epd import client

    return getattr(client, name)
