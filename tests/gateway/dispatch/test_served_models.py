"""A request's `model`, while workers that hold adapters come and go."""

import asyncio

import pytest

from epd.errors import Unavailable
from epd.status import UnknownModel
from epd_gateway.dispatch.served_models import ServedModels
from tests.gateway.dispatch.fakes import fleet_of


async def test_an_adapter_is_waited_for_until_there_are_workers_to_say_that_it_is_unknown():
    fleet = await fleet_of("p")
    await fleet.report("p", adapters={"sql": "aa"})
    models = ServedModels(["base", "alias"], fleet.cluster)
    await models.check("alias")
    known, unknown = (asyncio.create_task(models.check(name)) for name in ("sql", "sq1"))
    await asyncio.sleep(0)
    assert not known.done() and not unknown.done()

    await fleet.join("d")
    with pytest.raises(UnknownModel, match="the models here are 'base', 'alias', 'sql'"):
        await unknown
    assert not known.done()
    await fleet.report("d", adapters={"sql": "aa"})
    await known
    assert [models.in_replies(name) for name in ("sql", "alias", None)] == ["sql", "base", "base"]


@pytest.mark.parametrize("in_decode", [{}, {"sql": "bb"}])
async def test_an_adapter_that_prefill_and_decode_do_not_share_says_so(in_decode):
    fleet = await fleet_of("p", "d", wait_s=0.01)
    await fleet.report("p", adapters={"sql": "aa"})
    await fleet.report("d", adapters=in_decode)
    with pytest.raises(Unavailable, match="hold the same weights for the adapter 'sql'"):
        await ServedModels(["base"], fleet.cluster).check("sql")
