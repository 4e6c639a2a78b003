"""A card that computes nothing, and objects to what a real one would refuse or get wrong.

It is as slow as CUDA allows: work on a stream is done only once the host waits for it. Until then
a download holds rubbish, and the source of an upload must not change. Afterwards all values are 0.
"""

import contextlib
import ctypes
import itertools
import threading
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass

from tests.dry_run.allocator import MIB, Allocator

CONTEXT_BYTES = 512 * MIB
"""What the driver takes for each process. This is an assumption, and not a measurement."""

_RUBBISH = 0x7F
_LONGEST_STALL_S = 120
_WATCHED_BYTES = 256 << 10  # of a copy, since touching all of a picture is slow


@dataclass(frozen=True)
class Kind:
    name: str
    total_memory: int
    major: int
    minor: int
    multi_processor_count: int


RTX_4090 = Kind("NVIDIA GeForce RTX 4090", 24_080 * MIB, 8, 9, 128)
H100 = Kind("NVIDIA H100 80GB HBM3", 81_000 * MIB, 9, 0, 132)


class CardFault(RuntimeError):
    pass


@dataclass(frozen=True)
class Wait:
    """The host stood still until the card had caught up."""

    cause: str
    thread: str
    asked_for: bool  # by a `synchronize`, and not as the side effect of a copy or a read
    work_behind: bool  # the card had more to do meanwhile


class Card:
    def __init__(self, kind):
        self.kind = kind
        self.faults = []  # kept here too, since a worker survives a failed step
        self.waits = []
        self.launches = self.replays = self.captures = 0
        self.taken_by_others = 0
        self.capturing = None
        self.graph_pools = defaultdict(weakref.WeakSet)
        self.pool_handles = itertools.count(1)
        self.streams = []
        self.default_stream, self.capture_stream = Stream(self), Stream(self)
        self.allocators = []
        self.lock = threading.RLock()
        self._thread = threading.local()
        self._running = threading.Event()
        self._running.set()

    @contextlib.contextmanager
    def stalled(self):
        """Whoever waits for the card meanwhile, waits until the exit."""
        self._running.clear()
        try:
            yield
        finally:
            self._running.set()

    def new_process(self):
        """What is allocated from now on counts as another process's."""
        self.allocators.append(Allocator(self.free_bytes, lambda pool: self.graph_pools.get(pool)))

    @property
    def allocator(self):
        return self.allocators[-1]

    def free_bytes(self):
        taken = sum(each.reserved + CONTEXT_BYTES for each in self.allocators)
        return self.kind.total_memory - taken - self.taken_by_others

    def fail(self, message):
        self.faults.append(message)
        raise CardFault(message)

    @property
    def stream(self):
        return getattr(self._thread, "stream", self.default_stream)

    def set_stream(self, stream):
        self._thread.stream = stream

    @contextlib.contextmanager
    def on_stream(self, stream):
        before = self.stream
        self.set_stream(stream or before)
        try:
            yield
        finally:
            self.set_stream(before)

    def allocate(self, size):
        graph = self.stream.graph
        allocation = self.allocator.allocate(size, self.stream, graph and graph.pool)
        if graph:
            graph.own.add(allocation)
        return allocation

    def run(self, name, operands, written=(), effect=None):
        """Queue an operation on these allocations. `effect` starts its copy to or from the host."""
        stream = self.stream
        if stream.graph:
            stream.graph.record(name, operands, effect)
            return
        for allocation in written:
            allocation.written_at = self.replays
        stream.queue(effect and effect())

    def upload(self, target, source):
        """From pinned memory."""

        size = min(source.nbytes, _WATCHED_BYTES)

        def start():
            before = ctypes.string_at(source.data_ptr(), size)

            def finish():
                if ctypes.string_at(source.data_ptr(), size) != before:
                    self.fail("the host changed pinned memory before its upload was done")

            return finish

        target.is_upload = True
        self.run("an upload", [target], [target], start)

    def download(self, target, source):
        """To pinned memory."""

        size = min(target.nbytes, _WATCHED_BYTES)

        def start():
            ctypes.memset(target.data_ptr(), _RUBBISH, size)
            return lambda: ctypes.memset(target.data_ptr(), 0, size)

        self.run("a download", [source], effect=start)

    def wait(self, cause, stream, position=None, *, asked_for=False):
        if self.capturing:
            self.fail(f"{cause} makes the host wait during a graph's capture")
        position = stream.queued if position is None else position
        if position > stream.done:
            thread = threading.current_thread().name
            self.waits.append(Wait(cause, thread, asked_for, position < stream.queued))
            if not self._running.wait(_LONGEST_STALL_S):
                self.fail(f"{cause} waited for a card that was stalled")
            stream.catch_up(position)

    def synchronize(self):
        for stream in self.streams:
            self.wait("torch.cuda.synchronize", stream, asked_for=True)


class Stream:
    def __init__(self, card):
        self.queued = self.done = 0
        self.graph = None  # that is being captured
        self._card = card
        self._effects = deque()
        card.streams.append(self)

    def queue(self, effect=None):
        with self._card.lock:
            self.queued += 1
            if effect:
                self._effects.append((self.queued, effect))

    def catch_up(self, position):
        with self._card.lock:
            self.done = max(self.done, position)
            while self._effects and self._effects[0][0] <= position:
                self._effects.popleft()[1]()

    def synchronize(self):
        self._card.wait("Stream.synchronize", self, asked_for=True)

    def record_event(self, event=None):
        event = event or Event(self._card)
        event.record(self)
        return event

    def wait_event(self, event):
        stream, position = event.stream, event.position
        self.queue(lambda: stream.catch_up(position))

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Event:
    def __init__(self, card):
        self._card = card
        self.stream, self.position = card.default_stream, 0

    def record(self, stream=None):
        self.stream = stream or self._card.stream
        self.position = self.stream.queued

    def wait(self, stream=None):
        (stream or self._card.stream).wait_event(self)

    def synchronize(self):
        self._card.wait("Event.synchronize", self.stream, self.position, asked_for=True)

    def query(self):
        """The card catches up after it has been asked, so that polling ends."""
        if self._card.capturing:
            self._card.fail("Event.query asks for the card's progress during a graph's capture")
        done = self.stream.done >= self.position
        self.stream.catch_up(self.position)
        return done

    def elapsed_time(self, end):
        if any(event.stream.done < event.position for event in (self, end)):
            self._card.fail("Event.elapsed_time needs both events to have happened")
        return 1.0


class Graph:
    """It keeps addresses and no tensor, as a real one does."""

    def __init__(self, card):
        self.pool = None
        self.own = weakref.WeakSet()  # allocated during the capture
        self._card = card
        self._inputs = {}  # a weak reference to each, and its description
        self._fed = []  # the inputs that the host had filled in place
        self._effects = []

    def capture_begin(self, pool=None, **options):
        card = self._card
        if card.stream is card.default_stream:
            card.fail("a graph cannot be captured on the default stream")
        self.pool = pool or next(card.pool_handles)
        card.graph_pools[self.pool].add(self)
        card.capturing = card.stream.graph = self

    def record(self, name, operands, effect):
        self._effects += [effect] if effect else []
        for each in operands:
            if each not in self.own and (reference := weakref.ref(each)) not in self._inputs:
                self._inputs[reference] = f"{each.size} bytes at {each.address:#x} that {name} uses"
                self._fed += [reference] * each.fed_by_host

    def capture_end(self):
        card = self._card
        card.capturing = card.stream.graph = None
        card.captures += 1

    def replay(self):
        card = self._card
        for reference, description in self._inputs.items():
            if reference() is None:
                card.fail(f"an input of a graph was freed or moved: the {description}")
        for reference in () if self._effects else self._fed:
            if reference().written_at < card.replays:
                card.fail(
                    f"an input of a graph has changed its address: nothing wrote the "
                    f"{self._inputs[reference]} since the last replay"
                )
        card.replays += 1
        card.stream.queue()
        for effect in self._effects:
            card.stream.queue(effect())
