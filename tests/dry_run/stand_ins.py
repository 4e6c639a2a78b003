"""Puts a `Card` behind `torch.cuda`, Triton's launches and a checkpoint's tensors.

A tensor on the card is a meta tensor whose storage has an `allocation`. One without is a weight in
the host's memory, which is too large to have values here.
"""

import contextlib
import functools
import sys
import threading
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _python_dispatch as dispatch

from epd.models.checkpoint import Checkpoint
from epd.models.networks.weights import Weights
from epd_kernels.triton.launch import Launcher
from tests.dry_run.card import Card, Event, Graph, Stream

aten = torch.ops.aten
_META, _CPU = torch.device("meta"), torch.device("cpu")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NEW_EMPTY = aten.new_empty.default
_UNFILLED = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided}
_STORED = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_STORED |= {"F8_E4M3": torch.float8_e4m3fn, "I32": torch.int32, "I64": torch.int64}


@contextlib.contextmanager
def simulated(kind):
    """Yields the card, for this thread and those that start meanwhile. A fault fails the exit."""
    card = Card(kind)
    card.new_process()
    with contextlib.ExitStack() as stack:
        for owner, members in _stand_ins(card):
            for name, member in members.items():
                stack.enter_context(mock.patch.object(owner, name, member))
        stack.enter_context(_watching(card))
        yield card
    assert not card.faults


def _stand_ins(card):
    yield torch.cuda, _cuda(card)
    yield torch, {"tensor": functools.partial(_tensor, torch.tensor)}
    yield Tensor, {"pin_memory": _pinned_copy, "is_pinned": _is_pinned}
    yield Weights, {"raw": _weight}
    yield Checkpoint, {"weights_digest": "0" * 64}  # or it would read gigabytes of zeros

    def launch(launcher, kernel, grid, *arguments, **options):
        tensors = _tensors((*arguments, *options.values()))
        if None in (operands := list(map(_allocation, tensors))):
            card.fail(f"{kernel.fn.__name__} was given a tensor that is not on the card")
        card.launches += 1
        card.run(kernel.fn.__name__, operands)

    sizes = 10 * card.kind.major + card.kind.minor, card.kind.multi_processor_count
    yield Launcher, {"open": lambda device: Launcher(device, *sizes), "run": launch}
    for name, module in list(sys.modules.items()):
        if name.startswith("epd_kernels.triton.") and hasattr(module, "INTERPRETED"):
            yield module, {"INTERPRETED": False}

    def run_thread(thread, run=threading.Thread.run):
        with _watching(card):
            run(thread)

    yield threading.Thread, {"run": run_thread}


def _cuda(card):
    @contextlib.contextmanager
    def capture(graph, pool=None, stream=None, **options):
        card.synchronize()
        card.allocator.empty_cache()
        with card.on_stream(stream or card.capture_stream):
            graph.capture_begin(pool)
            try:
                yield
            finally:
                graph.capture_end()

    def reset_peak(device=None):
        card.allocator.peak_reserved = card.allocator.reserved

    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": lambda device: contextlib.nullcontext(),
        "get_device_properties": lambda device=None: card.kind,
        "get_device_capability": lambda device=None: (card.kind.major, card.kind.minor),
        "Stream": lambda device=None, priority=0: Stream(card),
        "Event": lambda **options: Event(card),
        "default_stream": lambda device=None: card.default_stream,
        "current_stream": lambda device=None: card.stream,
        "set_stream": card.set_stream,
        "stream": card.on_stream,
        "synchronize": lambda device=None: card.synchronize(),
        "CUDAGraph": lambda: Graph(card),
        "graph": capture,
        "graph_pool_handle": lambda: next(card.pool_handles),
        "empty_cache": lambda: card.allocator.empty_cache(),
        "mem_get_info": lambda device=None: (card.free_bytes(), card.kind.total_memory),
        "memory_allocated": lambda device=None: card.allocator.allocated,
        "memory_reserved": lambda device=None: card.allocator.reserved,
        "max_memory_reserved": lambda device=None: card.allocator.peak_reserved,
        "reset_peak_memory_stats": reset_peak,
    }


@contextlib.contextmanager
def _watching(card):
    dispatch._push_mode(_Operations(card))  # `with` would also set a flag that all threads share
    try:
        yield
    finally:
        dispatch._pop_mode()


def _tensor(original, data, *, device=None, pin_memory=False, **options):
    """`torch.tensor` hides its copy to the device from dispatch modes."""
    tensor = original(data, **options)
    return _pin(tensor) if pin_memory else tensor.to(device)


def _weight(weights, name):
    stored = weights._find(name)
    with dispatch._pop_mode_temporarily():
        return torch.empty(stored.shape, dtype=_STORED[stored.dtype], device=_META)


def _pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _pinned_copy(tensor):
    """No value is ever read from it, and copying a large picture is slow."""
    return _pin(tensor.clone() if tensor.nbytes < 1 << 16 else torch.empty_like(tensor))


def _is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pinned")


def _allocation(tensor):
    return getattr(tensor.untyped_storage(), "allocation", None)


def _tensors(values):
    found = []
    for value in values:
        if (kind := type(value)) is Tensor:
            found.append(value)
        elif kind is list or kind is tuple:
            found += _tensors(value)
    return found


@functools.cache
def _is_composite(op):
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


class _Operations(dispatch.TorchDispatchMode):
    """Sees each of PyTorch's own operations, and tells the card of those that concern it."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or each call pays for a compiler that is not used

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is _NEW_EMPTY and "device" not in kwargs and _allocation(args[0]):  # the commonest
            result = op(*args, **kwargs)
            self._place(result)
            return result
        if _is_composite(op):  # they come whole in inference mode
            with _watching(self._card):
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if op.is_view:
            return op(*args, **kwargs)
        if op is aten.copy_.default:
            return self._copy(*args, **kwargs)
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            if _allocation(args[0]):
                self._card.wait("reading a value", self._card.stream)
            return torch.zeros((), dtype=args[0].dtype).item()

        tensors = _tensors((*args, *kwargs.values()))
        operands = [allocation for each in tensors if (allocation := _allocation(each))]
        device = kwargs.get("device")
        to_card = device.type != "cpu" if device else bool(operands)
        if op is aten._to_copy.default and to_card != bool(operands):
            return self._move(args[0], to_card, kwargs)
        if to_card:
            return self._on_card(op, args, kwargs, tensors, operands)
        if kwargs.get("pin_memory"):
            return _pin(op(*args, **kwargs | {"pin_memory": False}))
        if not any(each.is_meta for each in tensors) or device:
            return op(*args, **kwargs)
        # Loading asks whether all of a weight's scales are finite.
        return torch.tensor(True) if op is aten.all.default else _shaped(op, args, kwargs)

    def _on_card(self, op, args, kwargs, tensors, operands):
        card = self._card
        if len(operands) < len(tensors) and not kwargs.get("device"):
            if op.overloadpacket in (aten.index, aten.index_put_):
                card.wait("indexing with a tensor of the host's", card.stream)
            elif any(each.dim() and not _allocation(each) for each in tensors):
                card.fail(f"{op} mixes tensors of the card and of the host")
        result = _shaped(op, args, kwargs | {"device": _META} if "device" in kwargs else kwargs)
        written = list(map(self._place, _tensors([result])))
        if op.overloadpacket not in _UNFILLED:
            card.run(str(op), operands, written)
        return result

    def _place(self, tensor):
        """A storage that is new, or has grown, gets an address."""
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        if not hasattr(storage, "allocation") or storage.allocation.size < size:
            storage.allocation = self._card.allocate(size or 1)
        return storage.allocation

    def _move(self, source, to_card, options):
        non_blocking, dtype = options.get("non_blocking", False), options.get("dtype")
        layout = options.get("memory_format") or torch.preserve_format
        strides = _shaped(aten.empty_like.default, (source,), {"memory_format": layout}).stride()
        where = _META if to_card else _CPU
        target = torch.empty_strided(
            source.shape, strides, dtype=dtype or source.dtype, device=where
        )
        if to_card:
            self._place(target)
        elif non_blocking:
            _pin(target)
        return self._copy(target, source, non_blocking, in_place=False)

    def _copy(self, target, source, non_blocking=False, *, in_place=True):
        card, to, of = self._card, _allocation(target), _allocation(source)
        if not (target.is_meta or source.is_meta):
            is_embedding = _is_pinned(source) and source.is_floating_point()
            return target if is_embedding and source.nbytes > 1 << 20 else target.copy_(source)
        source.expand(target.shape)  # raises if the shapes do not agree
        host = source if to else target
        if to and of:
            card.run("a copy", [to, of], [to])
        elif (to or of) and non_blocking and _is_pinned(host) and host.is_contiguous():
            card.upload(to, host) if to else card.download(host, of)
        elif to or of:
            card.run("a copy", [to or of], [to] if to else [])
            card.wait(f"a blocking copy {'to' if to else 'from'} the card", card.stream)
            if of:
                target.zero_()
        if to and in_place and (not of or of.is_upload):
            to.fed_by_host = True
        return target


_results = {}


def _shaped(op, args, kwargs):
    """`op` on meta tensors, where it is slow Python. So it runs once for each set of shapes."""
    if torch.Tag.inplace_view in op.tags or "out" in kwargs:
        return op(*args, **kwargs)
    key = op, _described(args), *kwargs, _described(kwargs.values())
    if known := _results.get(key):
        shape, strides, dtype = known
        if op._schema.is_mutable:
            return args[0]
        return torch.empty_strided(shape, strides, dtype=dtype, device=_META)
    result = op(*args, **kwargs)
    # `_unsafe_view` does not declare that it is one.
    if isinstance(result, Tensor) and op is not aten._unsafe_view.default:
        _results[key] = result.shape, result.stride(), result.dtype
    return result


def _described(values):
    return tuple(
        (value.shape, value.stride(), value.dtype)
        if isinstance(value, Tensor)
        else _described(value)
        if isinstance(value, list | tuple)
        else (type(value), value)
        for value in values
    )
