"""Thrift structs that preserve unknown fields when they are decoded and encoded again.

Thrift's C codec is fast but skips fields that its specification lacks. So each decoding is encoded
again; if the bytes differ, the slow pure-Python protocol walks them and adds what is new to the
specification, by field id.
"""

import threading
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, Self

import pyarrow as pa
from thrift.protocol import fastbinary
from thrift.protocol.TCompactProtocol import TCompactProtocol, TCompactProtocolAccelerated
from thrift.Thrift import TException, TType
from thrift.transport.TTransport import TMemoryBuffer

BOOL, I8 = (TType.BOOL, None), (TType.BYTE, None)
I16, I32, I64 = ((kind, None) for kind in (TType.I16, TType.I32, TType.I64))
BYTES, TEXT = (TType.STRING, "BINARY"), (TType.STRING, "UTF8")

_specification_lock = threading.RLock()


def field(id_: int, shape: Any) -> Any:
    """Declare a field. A shape is one of the constants above, a Struct, or a list of one shape."""
    return _Field(id_, shape)


class Struct:
    """A field that is not set is None."""

    specification: ClassVar[list[Any]]

    def __init_subclass__(cls) -> None:
        cls.specification = [cls, ()]
        for name, value in list(vars(cls).items()):
            if isinstance(value, _Field):
                cls._add(value.id, name, *_specify(value.shape))

    def replace(self, **fields: Any) -> Self:
        """A shallow copy with some fields changed."""
        copy = type(self)()
        copy.__dict__ = self.__dict__ | fields
        return copy

    def encode(self) -> bytes:
        with _specification_lock:
            return fastbinary.encode_compact(self, self.specification)

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        """The struct at the start of the bytes."""
        try:
            with _specification_lock:
                with suppress(TypeError):  # a list of another type than the specification's
                    if encoded.startswith((decoded := cls._decode(encoded)).encode()):
                        return decoded
                _discover(TCompactProtocol(TMemoryBuffer(encoded)), TType.STRUCT, cls.specification)
                return cls._decode(encoded)
        except (TException, EOFError, TypeError, ValueError, KeyError, OverflowError) as error:
            raise pa.ArrowInvalid(f"its {cls.__name__} cannot be decoded: {error}") from error

    @classmethod
    def decode_known(cls, encoded: bytes) -> Self:
        """A faster `decode` for trusted bytes, which drops unknown fields."""
        with _specification_lock:
            return cls._decode(encoded)

    @classmethod
    def leading_int_fields(cls, start: bytes) -> list[str]:
        """The names of the 32-bit fields with which a struct begins, from its first bytes."""
        protocol, ids = TCompactProtocol(TMemoryBuffer(start)), []
        protocol.readStructBegin()
        with suppress(TException, EOFError, KeyError):  # whoever decodes the rest reports damage
            while (header := protocol.readFieldBegin())[1] == TType.I32:
                ids.append(header[2])
                protocol.readI32()
                protocol.readFieldEnd()
        return [field[2] for field in cls.specification[1] if field and field[0] in ids]

    @classmethod
    def _decode(cls, encoded: bytes) -> Self:
        size = len(encoded)
        protocol = TCompactProtocolAccelerated(TMemoryBuffer(encoded), size, size)
        fastbinary.decode_compact(decoded := cls(), protocol, cls.specification)
        return decoded

    @classmethod
    def _add(cls, id_: int, name: str, kind: int, details: Any) -> None:
        fields = list(cls.specification[1])
        fields += [None] * (id_ + 1 - len(fields))
        fields[id_] = (id_, kind, name, details, None)
        setattr(cls, name, None)
        cls.specification[1] = tuple(fields)


class _Field(NamedTuple):
    id: int
    shape: Any


def _specify(shape: Any) -> tuple[int, Any]:
    if isinstance(shape, list):
        return TType.LIST, (*_specify(shape[0]), False)
    return shape if isinstance(shape, tuple) else (TType.STRUCT, shape.specification)


def _unknown_struct() -> list[Any]:
    class Unknown(Struct):
        """A new class each time, since discovered fields are added to it."""

    return Unknown.specification


def _discover(protocol: TCompactProtocol, kind: int, details: Any) -> Any:
    """Read one value, and return its part of the specification. `details` is what is known."""
    if kind == TType.STRUCT:
        details = details or _unknown_struct()
        protocol.readStructBegin()
        while (header := protocol.readFieldBegin())[1] != TType.STOP:
            _, inner, id_ = header
            name, known = f"field_{id_}", details[1][id_] if 0 <= id_ < len(details[1]) else None
            discovered = _discover(
                protocol, inner, known[3] if known and known[1] == inner else None
            )
            # What we declared stays as declared. Parquet has no maps.
            if id_ >= 0 and inner != TType.MAP and (known is None or known[2] == name):
                details[0]._add(id_, name, inner, discovered)
            protocol.readFieldEnd()
        protocol.readStructEnd()
        return details
    if kind in (TType.LIST, TType.SET):
        inner, size = protocol.readListBegin()
        element = details[1] if details and details[0] == inner else _placeholder(inner)
        for _ in range(size):
            element = _discover(protocol, inner, element)
        protocol.readListEnd()
        return inner, element, False
    if kind == TType.STRING:
        raw = protocol.readBinary()
        if details == TEXT[1]:
            raw.decode()  # the C codec would replace what is not UTF-8, and so rename a column
    else:
        protocol.skip(kind)
    return details or _placeholder(kind)


def _placeholder(kind: int) -> Any:
    """The specification of a value whose content is unknown, as in an empty list."""
    if kind == TType.STRUCT:
        return _unknown_struct()
    return {TType.STRING: "BINARY", TType.LIST: (*I32, False), TType.SET: (*I32, False)}.get(kind)
