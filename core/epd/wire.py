"""Converts between protobuf messages and the plain values that they carry."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, fields
from functools import cached_property
from typing import Any

import numpy as np
from google.protobuf.message import Message

from epd.errors import InvalidRequest
from epd.plan import Plan, Sampling, Span, Ticket, Unit, text_positions
from epd.roles import Roles
from epd.thinking import Thinking
from epd.v1 import decode_pb2, plan_pb2, worker_pb2

CHUNK_BYTES = 1 << 20
"""Bulk data crosses in pieces of this size, so that it never holds up a token for long."""

_ROLES = {
    worker_pb2.ROLE_ENCODER: Roles.ENCODER,
    worker_pb2.ROLE_PREFILL: Roles.PREFILL,
    worker_pb2.ROLE_DECODE: Roles.DECODE,
}


def chunks(data: bytes | memoryview) -> Iterator[bytes]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield bytes(data[start : start + CHUNK_BYTES])


def set_fields(message: Message) -> dict[str, Any]:
    """The fields that `message` sets, with repeated ones as tuples and maps as dicts."""
    return {
        field.name: (dict if isinstance(value, Mapping) else tuple)(value)
        if field.is_repeated
        else value
        for field, value in message.ListFields()
    }


def roles_to_proto(roles: Roles) -> list[worker_pb2.Role.ValueType]:
    return [number for number, role in _ROLES.items() if role in roles]


def roles_from_proto(numbers: Collection[worker_pb2.Role.ValueType]) -> Roles:
    return Roles(sum(role.value for number, role in _ROLES.items() if number in numbers))


def plan_to_proto(plan: Plan) -> plan_pb2.Plan:
    plain = np.array_equal(plan.positions, text_positions(len(plan.tokens)))
    return plan_pb2.Plan(
        fingerprint=plan.fingerprint,
        cache_salt=plan.cache_salt,
        tokens=plan.tokens,
        positions=() if plain else plan.positions.ravel().tolist(),
        spans=[plan_pb2.Span(**asdict(span)) for span in plan.spans],
        history_len=plan.history_len,
    )


def plan_from_proto(message: plan_pb2.Plan, axes: int) -> Plan:
    positions = text_positions(len(message.tokens), axes)
    if message.positions:
        if len(message.positions) != positions.size:
            raise InvalidRequest(f"the plan needs {axes} position(s) for each token")
        positions = np.array(message.positions, dtype=np.int32).reshape(positions.shape)
    spans = tuple(
        Span(s.start, s.length, tuple(Unit(u.key, u.rows) for u in s.units), tuple(s.recipe))
        for s in message.spans
    )
    salt, tokens = message.cache_salt, tuple(message.tokens)
    return Plan(message.fingerprint, salt, tokens, positions, spans, message.history_len)


def ticket_to_proto(ticket: Ticket) -> plan_pb2.Ticket:
    return plan_pb2.Ticket(**_values(ticket))


def ticket_from_proto(message: plan_pb2.Ticket) -> Ticket:
    return Ticket(**set_fields(message))


class SharedBias(dict[int, float]):
    """A logit bias that many choices send, and that is converted once."""

    @cached_property
    def serialized(self) -> bytes:
        return decode_pb2.Sampling(logit_bias=self).SerializeToString()


def sampling_to_proto(sampling: Sampling) -> decode_pb2.Sampling:
    values = _values(sampling)
    if sampling.thinking:
        values["thinking"] = _values(sampling.thinking)
    shared = values.pop("logit_bias") if isinstance(sampling.logit_bias, SharedBias) else None
    message = decode_pb2.Sampling(**values)
    if shared:
        message.MergeFromString(shared.serialized)
    return message


def sampling_from_proto(message: decode_pb2.Sampling) -> Sampling:
    values = set_fields(message)
    if "thinking" in values:
        values["thinking"] = Thinking(**set_fields(message.thinking))
    return Sampling(**values)


def _values(instance: Any) -> dict[str, Any]:
    """As `asdict`, but without its deep copies."""
    return {field.name: getattr(instance, field.name) for field in fields(instance)}
