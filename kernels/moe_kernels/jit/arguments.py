"""Kernel arguments by name. Each kernel takes one C++ struct, and a `Struct` of the same name declares it:

    class LookUpParams(Struct):
        ids: Ids
        table: Pointer
        out: Pointer

    params = LookUpParams(ids=Ids(...), table=table, out=out)  # the struct's bytes

Every field has to be given, by keyword. `static_asserts` makes the compiler hold a declaration against the C++ struct.
"""

import inspect
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, dataclass_transform

import torch
from torch import Tensor

# Mirrors Type in cuda/common/elements.cuh. None is the type of a tensor that is not given.
TYPES = {None: 0, torch.bfloat16: 0, torch.float16: 1, torch.float32: 2, torch.float8_e4m3fn: 3, torch.uint8: 3}
_NO_VIEW = (0, 0, 0, 0)


def _byte_view(tensor: Tensor) -> tuple[int, ...]:
    unit, (group, row, column) = tensor.itemsize, (0, *tensor.stride())[-3:]
    return tensor.data_ptr(), group * unit, row * unit, column * unit


def _column(tensor: Tensor, unit: int) -> tuple[int, ...]:
    group, row = (0, *tensor.stride())[-2:]
    return tensor.data_ptr(), group * unit, row * unit, unit


class Kind(NamedTuple):
    """A type of field."""

    format: str  # for `struct`
    alignment: int
    condition: str  # C++, on the field's type
    values: str = "{0}"  # Python: what is packed for an argument


INT = Kind("i", 4, "kIsInteger<{}>")
UINT = Kind("I", 4, "kSame<{}, u32>")
LONG = Kind("q", 8, "kIsInteger<{}>")
FLOAT = Kind("f", 4, "kSame<{}, float>")
DTYPE = Kind("i", 4, "kSame<{}, Type>", "TYPES[{0}]")
POINTER = Kind("Q", 8, "kIsPointer<{}>", "0 if {0} is None else {0}.data_ptr()")
VIEW = Kind(
    "Q3q", 8, "kIsElementView<{}>", "*(_NO_VIEW if {0} is None else ({0}.data_ptr(), *(0, *{0}.stride())[-3:]))"
)
BYTE_VIEW = Kind("Q3q", 8, "kIsByteView<{}>", "*(_NO_VIEW if {0} is None else _byte_view({0}))")
COLUMN = VIEW._replace(values="*(_NO_VIEW if {0} is None else _column({0}, 1))")
BYTE_COLUMN = BYTE_VIEW._replace(values="*(_NO_VIEW if {0} is None else _column({0}, {0}.itemsize))")
TENSOR_MAP = Kind("128s", 64, "kSame<{}, TensorMap>")

# The annotations of fields. An array has a tuple of kinds, one for each element.
Int = Annotated[int, INT]
UInt = Annotated[int, UINT]
Long = Annotated[int, LONG]
Float = Annotated[float, FLOAT]
DType = Annotated[torch.dtype | None, DTYPE]
Pointer = Annotated[Tensor | None, POINTER]
View = Annotated[Tensor | None, VIEW]  # of a 2-D or 3-D tensor, with strides in elements
ByteView = Annotated[Tensor | None, BYTE_VIEW]  # with strides in bytes
Column = Annotated[Tensor | None, COLUMN]  # a View of a tensor with one value for each row
TensorMap = Annotated[bytes, TENSOR_MAP]  # from `Device.tensor_map`; empty where the kernel does not read it


class Field(NamedTuple):
    name: str
    offset: int
    kinds: tuple[Kind, ...]  # several in an array
    nested: "type[Struct] | None"

    @property
    def nbytes(self) -> int:
        return sum(struct.calcsize(f"={kind.format}") for kind in self.kinds)


def _field(name: str, annotation: Any, end: int) -> Field:
    """The field that follows `end` bytes of others, where C++ puts it."""
    elements = getattr(annotation, "__metadata__", [annotation])[0]
    elements = elements if type(elements) is tuple else (elements,)
    nested: type[Struct] | None = elements[0] if isinstance(elements[0], type) else None
    kinds = (nested.KIND,) * len(elements) if nested else elements
    return Field(name, end + -end % kinds[0].alignment, kinds, nested)


def _constructor(cls: "type[Struct]", nbytes: int) -> Callable[..., Any]:
    """Generated, as a dataclass's is: a loop over the fields would take several times as long."""
    formats, lines, values, end = "=", [], [], 0
    for field in cls.FIELDS:
        names = [field.name]
        if len(field.kinds) > 1:
            names = [f"{field.name}_{index}" for index in range(len(field.kinds))]
            lines.append(f"{', '.join(names)} = {field.name}")
        if field.nested:
            wanted = field.nested.__name__
            lines += [f"if type({n}) is not {wanted}: raise TypeError('{field.name} must be {wanted}')" for n in names]
        formats += f"{field.offset - end}x" + "".join(kind.format for kind in field.kinds)
        values += [kind.values.format(name) for kind, name in zip(field.kinds, names, strict=True)]
        end = field.offset + field.nbytes
    lines.append(f"return _new(cls, _pack({', '.join(values)}))")
    scope = {**globals(), **{field.nested.__name__: field.nested for field in cls.FIELDS if field.nested}}
    scope.update(_new=bytes.__new__, _pack=struct.Struct(f"{formats}{nbytes - end}x").pack)
    parameters = ", ".join(field.name for field in cls.FIELDS)
    exec(f"def {cls.__name__}(cls, *, {parameters}):\n  " + "\n  ".join(lines), scope)
    return scope[cls.__name__]


@dataclass_transform(kw_only_default=True)
class Struct(bytes):
    """The bytes of a C++ struct. `scratch` names a last pointer, which `Device.launch` appends."""

    FIELDS: ClassVar[tuple[Field, ...]]
    SCRATCH: ClassVar[Field | None]
    NBYTES: ClassVar[int]  # in C++
    KIND: ClassVar[Kind]  # as a field of another

    def __init_subclass__(cls, scratch: str | None = None) -> None:
        fields, end = [], 0
        for name, annotation in inspect.get_annotations(cls).items():
            fields.append(field := _field(name, annotation, end))
            end = field.offset + field.nbytes
        alignment = max(field.kinds[0].alignment for field in fields)
        packed = end + -end % alignment
        cls.FIELDS, cls.SCRATCH = tuple(fields), Field(scratch, packed, (POINTER,), None) if scratch else None
        cls.NBYTES = packed + (alignment if scratch else 0)
        cls.KIND = Kind(f"{cls.NBYTES}s", alignment, f"kSame<{{}}, {cls.__name__}>")
        type.__setattr__(cls, "__new__", staticmethod(_constructor(cls, packed)))


def _struct_asserts(declared: type[Struct]) -> Iterator[tuple[str, str]]:
    name = declared.__name__
    yield f"sizeof({name}) == {declared.NBYTES}", f"{name} is declared with {declared.NBYTES} bytes"
    for field in (*declared.FIELDS, *filter(None, [declared.SCRATCH])):
        member = f"{name}::{field.name}"
        yield f"OFFSET_OF({name}, {field.name}) == {field.offset}", f"{member} is declared at byte {field.offset}"
        yield f"sizeof({member}) == {field.nbytes}", f"{member} is declared with {field.nbytes} bytes"
        yield field.kinds[0].condition.format(f"Element<decltype({member})>"), f"{member} is declared as another type"
        if field.nested:
            yield from _struct_asserts(field.nested)


def static_asserts(kernels: Mapping[str, type[Struct]]) -> str:
    """C++ that compiles only if these kernels take these structs, with each field's offset, size and type."""
    asserts = {}
    for kernel, declared in kernels.items():
        name = declared.__name__
        asserts[f"kSame<decltype(parameter_of({kernel})), {name}>"] = f"{kernel} is declared to take {name}"
        asserts.update(_struct_asserts(declared))
    lines = [f'static_assert({condition}, "{message} in jit/");\n' for condition, message in asserts.items()]
    return '#include "common/arguments.cuh"\n' + "".join(lines)
