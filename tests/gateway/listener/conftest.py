import uvloop


def pytest_asyncio_loop_factories():
    """The gateway's loop, whose transports are not asyncio's."""
    return {"uvloop": uvloop.new_event_loop}
