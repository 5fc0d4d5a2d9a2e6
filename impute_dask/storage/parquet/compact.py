"""Thrift structs that keep the fields which we have never heard of.

Thrift's C codec is fast but skips fields that its specification lacks. So each decoding is encoded
again; if the bytes differ, the slow pure-Python protocol walks them and adds what is new to the
specification, by field id.
"""

import threading
from typing import Any, ClassVar, NamedTuple, Self

import pyarrow as pa
from thrift.protocol import fastbinary
from thrift.protocol.TCompactProtocol import TCompactProtocol, TCompactProtocolAccelerated
from thrift.Thrift import TException, TType
from thrift.transport.TTransport import TMemoryBuffer

BOOL, I16, I32, I64 = ((kind, None) for kind in (TType.BOOL, TType.I16, TType.I32, TType.I64))
BYTES, TEXT = (TType.STRING, "BINARY"), (TType.STRING, "UTF8")

_specifications = threading.RLock()


class _Field(NamedTuple):
    id: int
    shape: Any


def field(id_: int, shape: Any) -> Any:
    """Declare a field. A shape is one of the constants above, a Struct, or a list of one shape."""
    return _Field(id_, shape)


def _specify(shape: Any) -> tuple[int, Any]:
    if isinstance(shape, list):
        return TType.LIST, (*_specify(shape[0]), False)
    return shape if isinstance(shape, tuple) else (TType.STRUCT, shape.specification)


class Struct:
    """A field that is not set is None."""

    specification: ClassVar[list[Any]]

    def __init_subclass__(cls) -> None:
        cls.specification = [cls, ()]
        for name, value in list(vars(cls).items()):
            if isinstance(value, _Field):
                cls._add(value.id, name, *_specify(value.shape))

    def but(self, **fields: Any) -> Self:
        """A shallow copy with some fields changed."""
        copy = type(self)()
        copy.__dict__ = self.__dict__ | fields
        return copy

    def encode(self) -> bytes:
        with _specifications:
            return fastbinary.encode_compact(self, self.specification)

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        """The struct at the start of the bytes."""
        try:
            with _specifications:
                if not encoded.startswith((decoded := cls._decode(encoded)).encode()):
                    _learn(
                        TCompactProtocol(TMemoryBuffer(encoded)), TType.STRUCT, cls.specification
                    )
                    decoded = cls._decode(encoded)
        except (TException, EOFError, TypeError, ValueError, KeyError, OverflowError) as error:
            raise pa.ArrowInvalid(f"its {cls.__name__} cannot be decoded: {error}") from error
        return decoded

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


def _unknown_struct() -> list[Any]:
    class Unknown(Struct):
        pass

    return Unknown.specification


def _learn(protocol: TCompactProtocol, kind: int, details: Any) -> Any:
    """Read one value, and return its part of the specification. `details` is what is known."""
    if kind == TType.STRUCT:
        details = details or _unknown_struct()
        protocol.readStructBegin()
        while (header := protocol.readFieldBegin())[1] != TType.STOP:
            _, inner, id_ = header
            known = details[1][id_] if 0 <= id_ < len(details[1]) else None
            if id_ < 0 or (known and known[1] != inner):
                _learn(protocol, inner, None)
            elif (found := _learn(protocol, inner, known and known[3])) is not _UNSPECIFIED:
                details[0]._add(id_, known[2] if known else f"field_{id_}", inner, found)
            protocol.readFieldEnd()
        protocol.readStructEnd()
        return details
    if kind in (TType.LIST, TType.SET):
        inner, size = protocol.readListBegin()
        element = details[1] if details and details[0] == inner else None
        for _ in range(size):
            element = _learn(protocol, inner, None if element is _UNSPECIFIED else element)
        protocol.readListEnd()
        if not size and element is None and inner in (TType.STRUCT, TType.LIST, TType.SET):
            element = _unknown_struct() if inner == TType.STRUCT else _UNSPECIFIED
        return _UNSPECIFIED if element is _UNSPECIFIED else details or (inner, element, False)
    if kind == TType.STRING:
        protocol.readBinary()
        return details or "BINARY"
    protocol.skip(kind)
    return _UNSPECIFIED if kind == TType.MAP else None


_UNSPECIFIED = object()
"""A map, which Parquet does not use, or an empty list of lists."""
