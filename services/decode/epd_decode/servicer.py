"""DecodeService: gets a sequence's KV, and streams its tokens."""

from collections.abc import AsyncIterator
from typing import Any

from epd import wire
from epd.engine.loop import Engine
from epd.engine.reservation import Reservation
from epd.engine.sequence import Sequence
from epd.fleet.server import expect, serves_running_calls
from epd.plan import check_tokens
from epd.tasks import race
from epd.transfer.puller import Puller
from epd.v1 import decode_pb2
from epd.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest
from epd_decode.feed import Feeds, finish_reason, first_index, was_speculated
from epd_decode.grammar import Grammars

SERVICE = decode_pb2.DESCRIPTOR.services_by_name["DecodeService"]


class DecodeServicer:
    def __init__(self, engine: Engine, puller: Puller, max_local_prefill_tokens: int) -> None:
        self._engine = engine
        self._puller = puller
        self._max_local = max_local_prefill_tokens
        self._grammars = Grammars(engine.model, engine.tracker)
        self._feeds = Feeds()

    async def Decode(self, requests: AsyncIterator[DecodeRequest], context: Any) -> None:
        start = (await expect(requests, "start")).start
        language = self._engine.model.language
        ticket = wire.ticket_from_proto(start.ticket)
        plan = wire.plan_from_proto(start.plan, language.position_axes)
        sampling, generated = wire.sampling_from_proto(start.sampling), start.generated_tokens
        sampling.check_tokens(language.vocab_size)
        output = plan.tokens[len(plan.tokens) - generated :]
        check_tokens(output, language.vocab_size, "plan")
        constraint = await self._grammars.compile(ticket, sampling, output)
        async with self._engine.reserve(ticket, plan, sampling, generated) as reservation:
            sequence = reservation.sequence
            hits = await self._puller.prefix_if_cheaper(reservation, start.source)
            reserved = DecodeResponse.Reserved(
                cached_tokens=sequence.computed,
                needs_prefill=sequence.prefill_len - sequence.computed > self._max_local
                or bool(sequence.plan.units_from(sequence.computed)),
                tier_hits=hits,
            )
            await context.write(DecodeResponse(reserved=reserved))
            if reserved.needs_prefill:
                # The KV comes by pulls, or from this worker's own prefill into the same blocks.
                await race(
                    self._pull(reservation, requests),
                    reservation.until(lambda: sequence.computed >= sequence.prefill_len),
                )
            self._engine.generate(sequence, constraint)
            await send_tokens(start, reservation, self._feeds, context)

    @serves_running_calls
    async def Feed(self, request: FeedRequest, context: Any) -> None:
        await self._feeds.serve(request.id, context.write)

    async def _pull(self, reservation: Reservation, requests: AsyncIterator[DecodeRequest]) -> None:
        while reservation.sequence.computed < reservation.sequence.prefill_len:
            await self._puller.prefix(reservation, (await expect(requests, "pull")).pull)


async def send_tokens(
    start: DecodeRequest.Start, reservation: Reservation, feeds: Feeds, context: Any
) -> None:
    """Says `running`, and sends the tokens in the way that the caller has asked for."""
    if not start.HasField("feed"):
        await context.write(DecodeResponse(running=DecodeResponse.Running()))
        await _stream(reservation, context)
        return
    with feeds.join(start.feed, reservation) as choice:
        await context.write(DecodeResponse(running=DecodeResponse.Running(feed_id=choice.feed_id)))
        await choice.until_sent()


async def _stream(reservation: Reservation, context: Any) -> None:
    """Tokens wait in the sequence, so a slow reader holds up neither the engine nor its blocks."""
    sequence = reservation.sequence
    sent = 0

    def has_unsent() -> bool:
        return sent < len(sequence.samples)

    while True:
        await reservation.until(has_unsent)
        token = _token(sequence, sent)
        await context.write(DecodeResponse(token=token))
        if token.finish_reason:
            return
        sent += 1


def _token(sequence: Sequence, number: int) -> DecodeResponse.Token:
    sample = sequence.samples[number]
    return DecodeResponse.Token(
        index=first_index(sequence) + number,
        token=sample.token,
        logprob=sample.logprob,
        top_logprobs=[decode_pb2.Logprob(token=t, logprob=p) for t, p in sample.top_logprobs],
        finish_reason=finish_reason(sequence, number),
        speculated=was_speculated(sequence, number),
    )
