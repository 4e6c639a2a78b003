"""The workers that an attempt came to, and whether one that died was computing for it."""

import asyncio

from epd.errors import RequestError
from epd.v1.worker_pb2 import TrackRequest
from epd_gateway.dispatch.calls import TrackCall, WorkerCalls
from epd_gateway.dispatch.members import Member


class _Track:
    """Keeps a worker's last word, which outlasts the worker."""

    def __init__(self, call: TrackCall) -> None:
        self.at_work = False
        self._call = call
        self._error: RequestError | None = None
        self._answered = asyncio.Event()
        self._reader = asyncio.create_task(self._read())

    async def until_open(self) -> None:
        await self._answered.wait()
        if self._error:
            raise self._error

    def close(self) -> None:
        self._reader.cancel()
        self._call.close()

    async def _read(self) -> None:
        try:
            while True:
                self.at_work = (await self._call.receive()).at_work
                self._answered.set()
                if self.at_work:
                    self._call.send(TrackRequest())
        except RequestError as error:
            self._error = error
            self._answered.set()


class Contacts:
    """With a `tracked_id`, workers say when they compute for that ticket. Else any may be."""

    def __init__(self, calls: WorkerCalls, tracked_id: str | None) -> None:
        self.reached: dict[str, Member] = {}
        """By address, the workers that were alive when the attempt came to them."""
        self._calls = calls
        self._tracked_id = tracked_id
        self._tracks: dict[str, _Track] = {}

    async def approach(self, member: Member) -> str:
        """Returns the address to call."""
        address = member.address
        if self._tracked_id and member.worker.tracks:
            if address not in self._tracks:
                self._tracks[address] = _Track(self._calls.track(address, self._tracked_id))
            await self._tracks[address].until_open()
        # A worker that is connected now is alive, and may die before its first answer is out.
        if self._calls.is_connected(address):
            self.reached[address] = member
        return address

    def answered(self, member: Member) -> None:
        self.reached[member.address] = member

    def only_waited_in(self, address: str) -> bool:
        """As that worker last said, while it was tracked."""
        return address in self._tracks and not self._tracks[address].at_work

    def stop_tracking(self) -> None:
        for track in self._tracks.values():
            track.close()
