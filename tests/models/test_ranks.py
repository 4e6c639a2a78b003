"""Several ranks give one device's bits, and its blocks, for every family and weight format."""

import asyncio
import pickle
import threading
from unittest import mock

import numpy as np
import pytest
import torch

from epd.device.cpu import CpuDevice
from epd.device.executor import Executor
from epd.engine.ranks import lockstep
from epd.engine.step import NO_STATE, Chunk, Decodes, FirstToken, Scored, Step
from epd.errors import RequestError
from epd.models.registry import open_model
from epd.plan import Sampling, Span, text_positions
from epd.pool_size import Memory, PoolNeeds
from epd.roles import Roles
from tests.support import families, quantised
from tests.support.client import eventually
from tests.support.ranks import Ended, ThreadedRanks

TOKENS = tuple(range(20, 90))
SAMPLING = Sampling(max_tokens=9, temperature=1, seed=3, presence_penalty=1, logprobs=5)
FIRST = FirstToken(SAMPLING, 0, TOKENS)
TABLE = np.array([3, 1, 4, 0, 2], np.int32)
SLOTS = [0, 1, 2, 3, 4]


def chunk(model, start, end, first_token=None, slot=0, **fields):
    """Its recurrent state goes to `slot`, and comes from the slot before."""
    positions = text_positions(end, model.language.position_axes)[start:]
    tail = slot - 1 if start else NO_STATE, ((end, slot),), TABLE
    return Chunk(start, TOKENS[start:end], positions, TABLE, (), first_token, *tail)._replace(
        **fields
    )


def decode(number):
    """Of the sequence that `FIRST` seated, with its state in slot 1."""
    index = len(TOKENS) + number
    seat, block = np.array([0]), np.array([TABLE[index // 16]], np.int64)
    counts = np.array([index]), np.array([index]), np.array([number + 1])
    states = np.array([1 + number]), np.array([2 + number])
    return Step(Decodes(seat, *counts, block, [SAMPLING], (), block, *states))


def run(worker, *chunks):
    return list(worker.start(Step(chunks=chunks))())


def blocks_of(worker):
    stores = list(filter(None, (worker.stores.kv, worker.stores.tail)))
    runs = [store.run_buffer(len(SLOTS)) for store in stores]
    for store, blocks in zip(stores, runs, strict=True):
        store.read(SLOTS, blocks)
    return runs


def answer(worker, model):
    """The rest of the prompt, and three tokens."""
    samples = run(worker, chunk(model, 40, len(TOKENS), FIRST, slot=1))
    return samples + [sample for n in range(2) for sample in worker.start(decode(n))()]


def assert_as_one_device(model, sizes, **settings):
    with ThreadedRanks(model, 1, **settings) as one:
        run(one, chunk(model, 0, 40))
        blocks, expected = blocks_of(one), answer(one, model)
    assert len({sample.logprob for sample in expected}) == 3

    for size in sizes:
        with ThreadedRanks(model, size, **settings) as worker:
            run(worker, chunk(model, 0, 40))
            assert all(map(torch.equal, blocks_of(worker), blocks))
            for runner in worker.runners:
                for store in filter(None, (runner.stores.kv, runner.stores.tail)):
                    store.memory.zero_()
            for store, run_ in zip((worker.stores.kv, worker.stores.tail), blocks, strict=False):
                store.write(SLOTS, run_)
            assert answer(worker, model) == expected


@pytest.mark.parametrize("name", [*families.MAKERS, *quantised.MAKERS])
def test_ranks_write_and_read_one_devices_blocks_and_give_its_bits(name, folder_of):
    model = open_model(str(folder_of(name)))
    heads = min(layer.mixer.heads for layer in model.language.layers)
    sizes = (2, 3) if name in ("idefics3", "qwen3_5_moe", "opt", "fp8_block") else [min(heads, 3)]
    assert_as_one_device(model, sizes)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5_moe", "gemma4_moe"])
def test_so_does_a_rank_for_each_head(name, folder_of):
    model = open_model(str(folder_of(name)))
    heads = min(layer.mixer.heads for layer in model.language.layers)
    assert_as_one_device(model, [heads], enforce_eager=True)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_so_do_weights_that_are_rounded_as_they_load(name, quantization, folder_of):
    model = open_model(str(folder_of(name)))
    assert_as_one_device(model, [3], device={"quantization": quantization})


@pytest.mark.parametrize("form", ["fp8_block", "w4a16_reordered", "awq_32"])
def test_so_does_a_quantised_hybrid_with_experts(form, tmp_path):
    folder = quantised.quantise(families.qwen3_5_moe(tmp_path), form, twin=False)
    assert_as_one_device(open_model(str(folder)), [3])


@pytest.fixture(scope="module")
def model(folder_of):
    return open_model(str(folder_of("idefics3")))


@pytest.fixture
def pair(model):
    with ThreadedRanks(model, 2) as worker:
        yield worker


def test_the_host_cache_takes_room_from_the_ranks_pools_once(model):
    def counted_bytes(**engine):
        with (
            mock.patch.object(CpuDevice, "memory", return_value=Memory(64 << 30, 0, 64 << 30)),
            mock.patch.object(PoolNeeds, "fit", autospec=True, side_effect=PoolNeeds.fit) as fit,
            ThreadedRanks(model, 2, **engine),
        ):
            return sum(call.args[1].used for call in fit.call_args_list)

    added = counted_bytes(kv_host_cache_bytes=1 << 30) - counted_bytes()
    assert added == pytest.approx(1 << 30, abs=2)


def test_a_prefill_worker_scores_a_prompt_as_one_device_does(model):
    scored = Scored(np.arange(1, 41, dtype=np.int32), np.array(TOKENS[1:41], np.int32), 3)
    results = []
    for size in (1, 3):
        with ThreadedRanks(model, size, Roles.PREFILL) as worker:
            results += run(worker, chunk(model, 0, 40, scored=scored))
    assert pickle.dumps(results[0]) == pickle.dumps(results[1])


def test_prompts_in_padded_graphs_give_the_same_bits(model):
    with mock.patch.object(CpuDevice, "mixed_graph_sizes", lambda *_: [32, 48]):
        assert_as_one_device(model, [2], enforce_eager=False)


def picture(model, rows):
    """A span of 30 tokens, whose embedding has so many rows."""
    embedding = torch.randn(rows, model.vision.width, generator=torch.Generator().manual_seed(0))
    return ((Span(25, 30, (mock.sentinel.unit,)), (embedding,)),)


def test_a_picture_may_straddle_chunks(model, pair):
    media = picture(model, 30)

    def reply(worker, media):
        run(worker, chunk(model, 0, 40, media=media))
        return run(worker, chunk(model, 40, 70, FIRST, media=media))

    with ThreadedRanks(model, 1) as one:
        assert reply(pair, media) == reply(one, media) != reply(one, ())


def test_a_noted_copy_lands_on_every_rank_before_the_next_step(model, pair):
    run(pair, chunk(model, 0, 40))
    expected = run(pair, chunk(model, 40, 70, FIRST))
    pair.stores.kv.copy_later(3, 7)
    moved = np.array([7, *TABLE[1:]], np.int32)
    assert run(pair, chunk(model, 40, 70, FIRST, block_table=moved)) == expected


def test_blocks_move_in_many_runs_while_a_rank_is_in_a_step(model, pair, background):
    entered, may_go_on = threading.Event(), threading.Event()
    start = pair.runners[1].start

    def held(step):
        entered.set()
        may_go_on.wait()
        return start(step)

    store = pair.stores.kv
    numbers = list(range(5, 5 + 2 * store.run_blocks + 1))
    written, read = (store.run_buffer(len(numbers)).random_() for _ in range(2))
    with mock.patch.object(pair.runners[1], "start", held):
        step = background(run, pair, chunk(model, 0, 40, FIRST))
        assert entered.wait(60)
        store.write(numbers, written)
        store.read(numbers, read)
        assert torch.equal(read, written) and not step.done()
        may_go_on.set()
        assert step.result(60)


def test_a_step_is_not_done_until_every_rank_has_written_its_kv(model, pair, background):
    """The last layer of a step that samples nothing ends with no gather."""
    may_write, kernels = threading.Event(), pair.runners[1]._device.kernels
    write, layers = kernels.rope_write_kv, iter([False, True])

    def late(*arguments):
        if next(layers):
            may_write.wait()
        return write(*arguments)

    with mock.patch.object(kernels, "rope_write_kv", late):
        step = background(run, pair, chunk(model, 0, 40))
        with pytest.raises(TimeoutError):
            step.result(0.5)
        may_write.set()
        step.result(60)


@pytest.mark.parametrize("fault", ["before any rank has it", "in a layer", "in the sampler"])
def test_a_bad_request_fails_alone_and_leaves_the_ranks_in_step(fault, model, pair):
    good = chunk(model, 0, 40, FIRST)
    expected = run(pair, good)
    bad = chunk(model, 0, 60, FIRST._replace(seat=1), block_table=TABLE + 5)
    bad = {
        "before any rank has it": bad._replace(media=picture(model, 29)),
        "in a layer": bad._replace(block_table=TABLE + 10**6),
        "in the sampler": bad._replace(
            first_token=FirstToken(Sampling(max_tokens=1, logit_bias={10**6: 1}), 1)
        ),
    }[fault]

    async def outputs():
        executor = Executor("engine", pair.device, pair.start, pair.probe)
        executor.launch(Step(chunks=(bad, good)))
        return (await executor.collect()).outputs

    failure, sample = asyncio.run(outputs())
    assert isinstance(failure, RequestError) and [sample] == expected
    assert run(pair, good) == expected and not pair.endings


@pytest.mark.parametrize("rank", [0, 1])
def test_a_step_that_fails_on_one_rank_alone_ends_the_worker(rank, model, pair, background):
    with (
        mock.patch.object(lockstep, "AGREEMENT_S", 0.2),
        mock.patch.object(pair.runners[rank], "start", side_effect=MemoryError),
    ):
        step = background(run, pair, chunk(model, 0, 40, FIRST))
        (reason, *_) = eventually(lambda: pair.endings)
    assert f"not alike on rank {1 - rank}: MemoryError" in reason
    pair.runners[rank].start(Step(chunks=(chunk(model, 0, 40, FIRST),)))()  # frees the other
    pair.groups[rank].barrier()
    if rank == 0:
        with pytest.raises(Ended):
            step.result(60)
