"""Opens the calls of an attempt."""

import grpc

from epd.fleet.channels import Channels, StreamCall
from epd.v1.decode_pb2 import DecodeRequest, DecodeResponse
from epd.v1.decode_pb2_grpc import DecodeServiceStub
from epd.v1.encoder_pb2 import EncodeRequest, EncodeResponse
from epd.v1.encoder_pb2_grpc import EncoderServiceStub
from epd.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from epd.v1.prefill_pb2_grpc import PrefillServiceStub

DecodeCall = StreamCall[DecodeRequest, DecodeResponse]
PrefillCall = StreamCall[PrefillRequest, PrefillResponse]
EncodeCall = StreamCall[EncodeRequest, EncodeResponse]


class WorkerCalls:
    def __init__(self, channels: Channels) -> None:
        self._channels = channels

    def is_connected(self, address: str) -> bool:
        return self._channels.to(address).get_state() is grpc.ChannelConnectivity.READY

    def decode(self, address: str, start: DecodeRequest.Start) -> DecodeCall:
        method = DecodeServiceStub(self._channels.to(address)).Decode
        return StreamCall(address, method, self._channels, DecodeRequest(start=start))

    def prefill(self, address: str, start: PrefillRequest.Start) -> PrefillCall:
        method = PrefillServiceStub(self._channels.to(address)).Prefill
        return StreamCall(address, method, self._channels, PrefillRequest(start=start))

    def encode(self, address: str, start: EncodeRequest.Start) -> EncodeCall:
        method = EncoderServiceStub(self._channels.to(address)).Encode
        return StreamCall(address, method, self._channels, EncodeRequest(start=start))
