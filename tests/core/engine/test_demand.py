from epd.demand import Work
from epd.engine.demand import engine_demand
from epd.roles import Roles
from tests.core.engine.bench import Bench

IDLE = Work(0)


def demand(bench):
    by_role = engine_demand(bench.scheduler, seconds_per_token=0.1)
    return by_role[Roles.PREFILL], by_role[Roles.DECODE].share


def test_a_prompt_counts_for_prefill_only_as_far_as_its_inputs_are_at_hand():
    bench = Bench()
    prompt = bench.add(range(11))
    assert demand(bench) == (IDLE, 0)
    prompt.allowed = 4
    assert demand(bench) == (Work(0, backlog_s=0.4), 0)
    step = bench.scheduler.schedule()
    assert demand(bench) == (Work(0.75), 0)  # a quarter of a step, in a third of its time
    bench.compute(step)
    bench.finish()
    assert demand(bench) == (IDLE, 0)


def test_decode_is_as_full_as_its_places_or_its_pool_and_more_if_streams_keep_others_out():
    bench = Bench(blocks=100, max_num_seqs=4)
    for n in range(2):
        bench.add([n], max_tokens=20)
    bench.step()
    assert demand(bench) == (IDLE, 0.75)  # half of the places, in steps that are two thirds as long
    for n in range(2, 6):
        bench.add([n], max_tokens=20)
    bench.step()
    assert demand(bench) == (IDLE, 1.5)

    small = Bench(blocks=8, max_num_seqs=4)
    small.add(range(23), max_tokens=5)
    small.step()
    assert demand(small) == (IDLE, 0.9)  # three quarters of the pool


def test_decode_is_not_blamed_for_a_queue_behind_prompts_that_wait_for_other_stages():
    bench = Bench(blocks=8)
    for n in range(5):
        bench.add([n] * 12, max_tokens=5, media=True)
    assert bench.scheduler.waiting
    assert demand(bench) == (IDLE, 0)
