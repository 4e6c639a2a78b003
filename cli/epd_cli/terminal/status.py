"""`epd status`."""

import time
from collections.abc import Iterator

import httpx
from rich.console import Console
from rich.table import Table

from epd_cli.terminal.gateway import CommandError, Json, client_options, error_message, printable
from epd_cli.terminal.settings import Connection

_TIMEOUT_S = 30
_PIPE_COLUMNS = 200
_MOVES = 10


def show_status(connection: Connection) -> bool:
    """Returns whether the gateway can serve."""
    with httpx.Client(**client_options(connection)) as http:
        http.timeout = httpx.Timeout(_TIMEOUT_S)
        if (response := http.get("/cluster")).is_error:
            raise CommandError(error_message(response))
        cluster, health = response.json(), http.get("/health").json()

    table = Table("Worker", "Address", "State", "Accepts", "Device", box=None, pad_edge=False)
    for heading in ("Running", "Waiting", "KV used"):
        table.add_column(heading, justify="right")
    for column in table.columns:
        column.overflow = "fold"
    for worker in cluster["workers"]:
        table.add_row(*map(printable, _row(worker)))

    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else _PIPE_COLUMNS
    summary = (
        f"{cluster['model']} at {connection.base_url}: {health.get('reason', 'ready')}\n"
        f"Requests in progress: {cluster['requests']}. Redis: {cluster['redis']}. "
        f"gRPC: {cluster['grpc_address']}\n"
    )
    console.print(printable(summary))
    console.print(table)
    console.print(printable("\n".join(["", *_offer_lines(cluster), *_move_lines(cluster)])))
    return bool(health["status"] == "ok")


def _offer_lines(cluster: Json) -> Iterator[str]:
    """What is on offer, and why any worker has no part in the preferred one."""
    for offer in cluster.get("offers", []):
        adapter = f" for {offer['adapter']}" if offer["adapter"] else ""
        count = len(offer["workers"])
        workers = f"{count} worker{'' if count == 1 else 's'}"
        yield f"{offer['system_fingerprint']}{adapter}: {offer['state']}, {workers}"
    for worker in cluster["workers"]:
        if reason := worker.get("unused"):
            yield f"{worker['id']} is unused: {reason}"
    for worker in cluster.get("refused", []):
        yield f"{worker['address']} is unused: {worker['reason']}"


def _move_lines(cluster: Json) -> Iterator[str]:
    moves = [(w["id"], move) for w in cluster["workers"] for move in w.get("moves") or ()]
    if moves:
        yield "\nLatest changes of role:"
    for worker, move in sorted(moves, key=lambda each: each[1]["time"])[-_MOVES:]:
        when = time.strftime("%b %d %H:%M:%S", time.localtime(move["time"]))
        before, after = "+".join(move["from"]), "+".join(move["to"])
        yield f"{when}  {worker}  {before} to {after}: {move['reason']}"


def _row(worker: Json) -> list[str]:
    load, device, kernels = worker["load"], worker["device"], worker["kernels"]
    return [
        worker["id"],
        worker["address"],
        worker["state"],
        "+".join(worker["accepting"] if "accepting" in worker else worker["roles"]) or "-",
        device if kernels == device else f"{device} ({kernels})",
        str(load["running"]),
        str(load["waiting"] + load["queued_units"]),
        f"{load['pinned_blocks'] / load['total_blocks']:.0%}" if load["total_blocks"] else "-",
    ]
