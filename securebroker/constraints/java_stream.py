"""Walks a Java serialisation stream to learn the class of its one object. Nothing is instantiated.

The grammar is in chapter 6 of the Java Object Serialization Specification.
"""

import re
from dataclasses import dataclass, field

from ..java import HEADER
from ..logs import printable
from .java_types import BOXED, is_final, supertypes, unwrap_proxy
from .readers import MAX_VALUES, Unreadable, excerpt

MAX_DEPTH = 100  # objects within objects; a deeper stream is refused

_FIRST_HANDLE = 0x7E0000
_NULL, _REFERENCE, _CLASS_DESC, _OBJECT, _STRING, _ARRAY, _CLASS, _BLOCK, _END_BLOCK = range(0x70, 0x79)
_LONG_BLOCK, _LONG_STRING, _PROXY_CLASS_DESC, _ENUM = 0x7A, 0x7C, 0x7D, 0x7E
_WRITE_METHOD, _SERIALIZABLE, _EXTERNALIZABLE, _BLOCK_DATA, _IS_ENUM = 1, 2, 4, 8, 16
_PRIMITIVE_BYTES = {"B": 1, "Z": 1, "C": 2, "S": 2, "I": 4, "F": 4, "J": 8, "D": 8}
_MODIFIED_UTF8 = re.compile(rb"(?:[\x00-\x7f]++|[\xc0-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2})*+")
_STRING_CLASS = "java.lang.String"


@dataclass(slots=True)
class _Class:
    name: str
    flags: int
    interfaces: list[str] = field(default_factory=list)
    fields: str = ""
    """One type code for each field, primitives first."""
    lineage: list["_Class"] = field(default_factory=list)
    """The serialisable superclasses from the top down, then this class. Empty while it is being read."""


@dataclass(frozen=True, slots=True)
class Instance:
    class_name: str
    types: frozenset[str]
    """Every class and interface that the object is known to be an instance of."""


def read_java(payload: bytes) -> Instance:
    if not payload.startswith(HEADER):
        raise Unreadable(f"{excerpt(payload)}, which is not a serialised Java object")
    return _Walker(payload).root()


class _Walker:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = len(HEADER)
        self._steps = 0
        self._handles: list[_Class | str | None] = []
        """What back-references point at: a descriptor, the name of String, or None for any other object."""
        self._root_data = b""

    def root(self) -> Instance:
        kind = self._value(0)
        if self._at < len(self._data):
            raise Unreadable(f"a Java object followed by {len(self._data) - self._at} more bytes")
        if kind is None:
            raise Unreadable("a Java null")
        if isinstance(kind, str):
            return Instance(kind, supertypes([kind]))
        if standing_for := unwrap_proxy(kind.name, self._root_data):
            return Instance(standing_for, supertypes([standing_for]))
        names = [name for level in kind.lineage for name in (level.name, *level.interfaces)]
        return Instance(kind.name, supertypes(names))

    def _broken(self, problem: str) -> Unreadable:
        return Unreadable(f"a broken Java stream ({problem} at byte {self._at})")

    def _skip(self, count: int) -> None:
        if not 0 <= count <= len(self._data) - self._at:
            raise self._broken("it is cut short")
        self._at += count

    def _number(self, width: int, *, signed: bool = False) -> int:
        self._skip(width)
        return int.from_bytes(self._data[self._at - width : self._at], signed=signed)

    def _utf(self, width: int = 2) -> bytes:
        length = self._number(width)
        self._skip(length)
        if not _MODIFIED_UTF8.fullmatch(text := self._data[self._at - length : self._at]):
            raise self._broken("a string is not modified UTF-8")
        return text

    def _step(self, depth: int, count: int = 1) -> None:
        self._steps += count
        if depth > MAX_DEPTH:
            raise Unreadable(f"a Java object nested more than {MAX_DEPTH} deep")
        if self._steps > MAX_VALUES:
            raise Unreadable(f"a Java object of more than {MAX_VALUES} parts")

    def _referent(self) -> _Class | str | None:
        index = self._number(4) - _FIRST_HANDLE
        if not 0 <= index < len(self._handles):
            raise self._broken("a reference leads nowhere")
        return self._handles[index]

    def _value(self, depth: int) -> _Class | str | None:
        """Passes over one value. Returns its descriptor or class name, where the stream tells."""
        self._step(depth)
        tag = self._number(1)
        if tag == _NULL:
            return None
        if tag == _REFERENCE:
            return _STRING_CLASS if self._referent() == _STRING_CLASS else None
        if tag in (_STRING, _LONG_STRING):
            self._utf(2 if tag == _STRING else 8)
            self._handles.append(_STRING_CLASS)
            return _STRING_CLASS
        if tag in (_CLASS_DESC, _PROXY_CLASS_DESC):
            self._new_class(tag, depth)
            return "java.io.ObjectStreamClass"
        if tag not in (_OBJECT, _ARRAY, _ENUM, _CLASS):
            raise self._broken(f"no value starts with {tag:#04x}")
        if (kind := self._class(depth)) is None:
            raise self._broken("an object has no class")
        self._handles.append(None)
        if tag == _CLASS:
            return "java.lang.Class"
        expected = _ARRAY if kind.name.startswith("[") else _ENUM if kind.flags & _IS_ENUM else _OBJECT
        if tag != expected or kind.name == _STRING_CLASS:
            raise self._broken(f"{printable(kind.name)} is not written this way")
        if tag == _OBJECT:
            self._object_data(kind, depth)
        elif tag == _ARRAY:
            self._elements(kind, depth)
        else:
            self._string(depth)
        return kind

    def _string(self, depth: int) -> None:
        if self._value(depth + 1) != _STRING_CLASS:
            raise self._broken("a name is not a string")

    def _class(self, depth: int) -> _Class | None:
        tag = self._number(1)
        if tag == _NULL:
            return None
        if tag in (_CLASS_DESC, _PROXY_CLASS_DESC):
            return self._new_class(tag, depth)
        if tag == _REFERENCE and isinstance(known := self._referent(), _Class) and known.lineage:
            return known
        raise self._broken("a class descriptor is missing")

    def _new_class(self, tag: int, depth: int) -> _Class:
        kind = _Class("java.lang.reflect.Proxy", _SERIALIZABLE)
        self._handles.append(kind)
        if tag == _PROXY_CLASS_DESC:
            self._step(depth, count := self._number(4))
            kind.interfaces = [self._utf().decode(errors="replace") for _ in range(count)]
        else:
            self._describe(kind, depth)
        self._annotation(depth)
        self._step(depth + 1)
        parent = self._class(depth + 1)
        if any(map(is_final, [*kind.interfaces, parent.name if parent else ""])):
            raise self._broken("a class claims to extend one that is final")
        kind.lineage = [*(parent.lineage if parent else []), kind]
        self._step(depth, len(kind.lineage))
        return kind

    def _describe(self, kind: _Class, depth: int) -> None:
        kind.name = self._utf().decode(errors="replace")
        version = self._number(8, signed=True)
        kind.flags = self._number(1)
        self._step(depth, count := self._number(2))
        for _ in range(count):
            code = chr(self._number(1))
            self._utf()
            if code in "L[":
                self._string(depth)
            elif code not in _PRIMITIVE_BYTES or kind.fields.endswith(("L", "[")):
                raise self._broken("a field is of no known type, or out of order")
            kind.fields += code
        if kind.name.startswith("[") and kind.name[1:2] in _PRIMITIVE_BYTES and len(kind.name) > 2:
            raise self._broken("an array is of no known type")
        if kind.name in BOXED and BOXED[kind.name] != (kind.fields, version):
            raise self._broken(f"this is not Java's own {kind.name}")

    def _object_data(self, kind: _Class, depth: int) -> None:
        start = self._at
        if kind.flags & (_SERIALIZABLE | _EXTERNALIZABLE) == _SERIALIZABLE:
            for level in kind.lineage:
                self._step(depth, 1 + len(level.fields))
                for code in level.fields:
                    if code in _PRIMITIVE_BYTES:
                        self._skip(_PRIMITIVE_BYTES[code])
                    else:
                        self._value(depth + 1)
                if level.flags & _WRITE_METHOD:
                    self._annotation(depth)
        elif kind.flags & (_SERIALIZABLE | _EXTERNALIZABLE | _BLOCK_DATA) == _EXTERNALIZABLE | _BLOCK_DATA:
            self._annotation(depth)
        else:
            raise self._broken(f"only {printable(kind.name)} itself could read its data")
        if depth == 0:
            self._root_data = self._data[start : start + 4]

    def _elements(self, kind: _Class, depth: int) -> None:
        count = self._number(4)
        if width := _PRIMITIVE_BYTES.get(kind.name[1:2]):
            self._skip(count * width)
        else:
            for _ in range(count):
                self._value(depth + 1)

    def _annotation(self, depth: int) -> None:
        """Passes over what a class's own code wrote: values and raw blocks, up to an end mark."""
        while (tag := self._number(1)) != _END_BLOCK:
            if tag in (_BLOCK, _LONG_BLOCK):
                self._step(depth)
                self._skip(self._number(1 if tag == _BLOCK else 4))
            else:
                self._at -= 1
                self._value(depth + 1)
