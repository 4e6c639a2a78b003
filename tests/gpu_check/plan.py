"""Lists the parts, at sizes that suit the machine. The longest chains come first."""

from dataclasses import dataclass
from functools import partial

from tests.gpu_check import bits, checkpoint, kernels, shapes, small_models, speed
from tests.gpu_check.machine import GIB
from tests.gpu_check.part import Part

_POOL_TOKENS = 32768
_PROCESS_BYTES = 3 * GIB  # beside the weights and the pool: a context, graphs and a step
_SMALL_PROCESS_BYTES = 1 * GIB
_KERNEL_BYTES = 6 * GIB
_BITS_SHARE = 0.6  # of the card, so that other parts can run beside the split topology

_FLAGS = {
    "chunks": "--max-num-batched-tokens 333",
    "eager": "--enforce-eager --no-async-scheduling",
}


@dataclass(frozen=True)
class Room:
    cores: int
    card_bytes: int
    disk_bytes: int


@dataclass(frozen=True)
class Models:
    bits: shapes.Shape
    speed: shapes.Shape

    @staticmethod
    def fitting(room):
        """The largest that fit the card and the disk, or else the smallest."""

        def largest(fits):
            return next(filter(fits, shapes.SHAPES), shapes.SHAPES[-1])

        disk_bytes = room.disk_bytes - 2 * shapes.SHALLOW.weight_bytes
        timed = largest(
            lambda shape: (
                _one_process_bytes(shape) <= room.card_bytes and shape.weight_bytes <= disk_bytes
            )
        )
        compared = largest(
            lambda shape: (
                _split_bytes(shape) <= _BITS_SHARE * room.card_bytes
                and (shape is timed or shape.weight_bytes + timed.weight_bytes <= disk_bytes)
            )
        )
        return Models(compared, timed)


def _pool_bytes(shape):
    return shape.kv_bytes_per_token * _POOL_TOKENS


def _one_process_bytes(shape):
    return shape.weight_bytes + _pool_bytes(shape) + _PROCESS_BYTES


def _split_bytes(shape):
    return 2 * (shape.language_bytes + _pool_bytes(shape)) + shape.vision_bytes + 3 * _PROCESS_BYTES


def parts(room, models, shared):
    written = {model.folder_name: model for model in (models.bits, models.speed)}.values()
    workers = max(1, min(room.cores * 7 // 16, room.card_bytes // (6 * GIB)))
    timed_model = shared / models.speed.folder_name
    return [
        Part("checkpoint", partial(checkpoint.write_for_parts, shapes=[*written]), 1, 4 * GIB),
        # While that is written, this compiles most of its kernels.
        Part(
            "families/7b-widths",
            partial(small_models.check, case=small_models.WIDE),
            card_bytes=_one_process_bytes(shapes.SHALLOW),
        ),
        *_bits(models.bits, shared),
        Part(
            "kernels/tests",
            partial(kernels.run_tests, workers=workers),
            workers,
            _KERNEL_BYTES + workers * _SMALL_PROCESS_BYTES,
        ),
        Part("kernels/7b-shapes", kernels.compile_timed, card_bytes=_KERNEL_BYTES),
        *_small_models(),
        Part(
            "speed/serving",
            partial(speed.measure, model=timed_model, has_targets=models.speed is shapes.FULL),
            after=("checkpoint",),
            alone_s=130,
        ),
        Part("speed/kernels", kernels.time_them, alone_s=50),
    ]


def _bits(shape, shared):
    model = bits.Model(shared / shape.folder_name, _pool_bytes(shape))

    def part(name, run, card_bytes=_one_process_bytes, after="bits/batch", cores=1, **options):
        run = partial(run, model=model, **options)
        return Part(f"bits/{name}", run, cores, card_bytes(shape), (after,))

    yield part("batch", bits.in_batches, after="checkpoint")
    yield part("split", bits.split, _split_bytes, cores=2)
    yield part("kill", bits.killed)
    for name, flags in _FLAGS.items():
        yield part(name, bits.with_flags, flags=flags)


def _small_models():
    """Those with tails serve twice, so they start early."""
    for name, case in sorted(small_models.cases().items(), key=lambda item: not item[1].has_tails):
        card_bytes = _SMALL_PROCESS_BYTES * (1 + case.has_tails)
        yield Part(name, partial(small_models.check, case=case), card_bytes=card_bytes)
