"""Clients of the gateway's gRPC service."""

from epd.client.clients import AsyncClient, Client
from epd.client.reply import Reply
from epd.client.requests import message

__all__ = ["AsyncClient", "Client", "Reply", "message"]
