import asyncio

from epd.budget import Budget


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def claim(budget, amount, rank):
    return asyncio.create_task(budget.acquire(amount, rank))


async def test_a_small_claim_does_not_pass_a_large_one_that_is_next():
    budget = Budget(10)
    await budget.acquire(6, 0)
    large, small = claim(budget, 8, 1), claim(budget, 1, 2)
    await settle()
    assert not large.done()
    assert not small.done()
    budget.release(6)
    await asyncio.gather(large, small)
    assert budget.used == 9


async def test_a_cancelled_claim_holds_nothing_whether_or_not_it_was_granted():
    budget = Budget(10)
    await budget.acquire(6, 0)
    blocking, granted_late, behind = claim(budget, 8, 1), claim(budget, 5, 2), claim(budget, 9, 3)
    await settle()
    blocking.cancel()
    await settle()
    budget.release(6)
    granted_late.cancel()
    await behind
    assert budget.used == 9
