import asyncio

import pytest

from epd.single_flight import SingleFlight


class Work:
    def __init__(self):
        self.outcomes = []

    def __call__(self):
        self.outcomes.append(asyncio.get_running_loop().create_future())
        return self.outcomes[-1]


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


async def test_callers_share_one_outcome_and_a_later_one_starts_anew():
    flights, work = SingleFlight(), Work()
    callers = [await started(flights.run("key", work)) for _ in range(3)]
    work.outcomes[0].set_exception(KeyError())
    errors = await asyncio.gather(*callers, return_exceptions=True)
    assert [type(error) for error in errors] == [KeyError] * 3

    later = await started(flights.run("key", work))
    work.outcomes[1].set_result(5)
    assert (await later, "key" in flights) == (5, False)


async def test_only_the_last_caller_to_leave_cancels_the_work_and_a_waiter_is_none():
    flights, work = SingleFlight(), Work()
    callers = [await started(flights.run("key", work)) for _ in range(2)]
    waiter, states = await started(flights.wait("key")), []
    for caller in callers:
        caller.cancel()
        with pytest.raises(asyncio.CancelledError):
            await caller
        states.append((work.outcomes[0].cancelled(), waiter.done()))
    assert states == [(False, False), (True, True)]
