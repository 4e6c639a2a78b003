"""Opens the calls of an attempt."""

import asyncio

import grpc

from epd.errors import Unavailable
from epd.fleet.channels import Channels, StreamCall, attributed_to
from epd.v1.decode_pb2 import DecodeRequest, DecodeResponse
from epd.v1.decode_pb2_grpc import DecodeServiceStub
from epd.v1.encoder_pb2 import EncodeRequest, EncodeResponse
from epd.v1.encoder_pb2_grpc import EncoderServiceStub
from epd.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from epd.v1.prefill_pb2_grpc import PrefillServiceStub
from epd.v1.worker_pb2 import TrackRequest, TrackResponse
from epd.v1.worker_pb2_grpc import WorkerServiceStub
from epd_gateway.dispatch.feeds import Feeds
from epd_gateway.output import Token

PrefillCall = StreamCall[PrefillRequest, PrefillResponse]
EncodeCall = StreamCall[EncodeRequest, EncodeResponse]
TrackCall = StreamCall[TrackRequest, TrackResponse]


class DecodeCall(StreamCall[DecodeRequest, DecodeResponse]):
    """Asks for its tokens in the worker's feed. A worker that has no feeds sends them itself."""

    def __init__(
        self, address: str, channels: Channels, feeds: Feeds, start: DecodeRequest.Start
    ) -> None:
        self._feeds = feeds
        self._inbox = feeds.open(start.sampling, self._stop_tokens)
        request = DecodeRequest(start=start)
        request.start.feed.CopyFrom(self._inbox.wish)
        super().__init__(address, DecodeServiceStub(channels.to(address)).Decode, channels, request)

    async def receive(self) -> DecodeResponse:
        response = await super().receive()
        if feed_id := response.running.feed_id:
            self._feeds.follow(self._inbox, self.address, feed_id)
        return response

    async def next_token(self) -> Token:
        """After `running`. Every token that the worker sent comes before the call's error."""
        inbox = self._inbox
        if inbox.feed_id is None:
            return _token_from_proto((await self.receive()).token)
        # A choice that catches up on a backlog lets the others have their turns.
        await (asyncio.sleep(0) if inbox.items else inbox.arrival())
        if isinstance(item := inbox.items.popleft(), Token):
            return item
        with attributed_to(self.address):
            if item is None:
                await self.receive()  # raises the reason
            raise item or Unavailable("the worker broke off the choice, and went on with its call")

    def close(self) -> None:
        self._feeds.close(self._inbox)
        super().close()

    def _stop_tokens(self) -> None:
        """A call whose `running` has not been read yet must stay open for that."""
        self._feeds.close(self._inbox)
        if self._inbox.feed_id:
            super().close()


def _token_from_proto(token: DecodeResponse.Token) -> Token:
    logprob = token.logprob if token.HasField("logprob") else None
    top = tuple((top.token, top.logprob) for top in token.top_logprobs)
    return Token(token.index, token.token, token.finish_reason, logprob, top, token.speculated)


class WorkerCalls:
    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._feeds = Feeds(channels)

    def is_connected(self, address: str) -> bool:
        return self._channels.to(address).get_state() is grpc.ChannelConnectivity.READY

    def decode(self, address: str, start: DecodeRequest.Start) -> DecodeCall:
        return DecodeCall(address, self._channels, self._feeds, start)

    def prefill(self, address: str, start: PrefillRequest.Start) -> PrefillCall:
        method = PrefillServiceStub(self._channels.to(address)).Prefill
        return StreamCall(address, method, self._channels, PrefillRequest(start=start))

    def encode(self, address: str, start: EncodeRequest.Start) -> EncodeCall:
        method = EncoderServiceStub(self._channels.to(address)).Encode
        return StreamCall(address, method, self._channels, EncodeRequest(start=start))

    def track(self, address: str, ticket_id: str) -> TrackCall:
        method = WorkerServiceStub(self._channels.to(address)).Track
        return StreamCall(address, method, self._channels, TrackRequest(ticket_id=ticket_id))
