"""Objects whose fields and methods are shared by Python and kernels, so that a learning step is one compiled call."""

import annotationlib
import copy
import copyreg
import ctypes
import functools
import hashlib
import inspect
import operator
import typing
from typing import Any, ClassVar, Self

import numba
import numpy as np
from numba.core import cgutils, types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import (
    NativeValue,
    box,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    unbox,
)
from numba.np.arrayobj import populate_array

from ..state import Stateful
from .dispatcher import BORROW_STATE, SCALAR_TYPES, Kernel, create_call_template

_SCALAR_C_TYPES = {types.int64: ctypes.c_int64, types.float64: ctypes.c_double, types.boolean: ctypes.c_bool}
_PROCESS_LOCAL_ATTRIBUTES = ("_record", "_address", "_pinned_buffers")
_CACHE_LINE_BYTES = 64
_MIN_ALIGNED_SIZE = 1024
"""A float32 field with at least this many elements is aligned to a cache line."""


class JitStruct(Stateful):
    """An object whose fields are mirrored in a C struct, through which its `kernel` methods access them.

    A class attribute declares a field, and its default, if it is a scalar, an array or a tuple of `JitStruct` objects.
    An annotation declares a field if it is a `JitStruct` subclass, or a variable-length tuple of one subclass. Public
    fields are saved in snapshots, unless the class sets `_saved_attributes`.

    A kernel can read any field and any scalar property, assign scalar fields, and call any method. A method that is not
    a kernel runs as a Python callback and returns a scalar or None; this is how a kernel resizes an array. Kernels
    borrow fields, and callbacks borrow their arguments, so Python must not keep an array that it receives from either.

    Attributes
    ----------
    _fields
        The numba type of each field, in the order of the struct.
    _defaults
        The default of each field that has one.
    _record
        The instance of `_struct_class`. Its first word points to this object.
    _address
        The address of `_record`, which represents this object in a kernel.
    _pinned_buffers
        For each variable-length tuple field, the array of its members' addresses, to which `_record` points.
    """

    _fields: ClassVar[dict[str, types.Type]] = {}
    _defaults: ClassVar[dict[str, Any]] = {}
    _struct_class: ClassVar[type[ctypes.Structure]]
    _numba_type_: ClassVar[JitStructType]
    _record: Any
    _address: int
    _pinned_buffers: dict[str, Any]

    def __init_subclass__(cls) -> None:
        hints = annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
        class_variables = {name for name, hint in hints.items() if ClassVar in (hint, typing.get_origin(hint))}
        defaults = {
            name: value for name, value in vars(cls).items() if name not in class_variables and _infer_field_type(value)
        }
        inferred_types = {name: _infer_field_type(declaration) for name, declaration in (hints | defaults).items()}
        new_fields = {name: field_type for name, field_type in inferred_types.items() if field_type}
        if not new_fields and cls._fields:
            return  # the subclass shares the numba type, and thus the compiled kernels, of its base class
        cls._fields = cls._fields | new_fields
        cls._defaults = cls._defaults | defaults
        if "_saved_attributes" not in vars(cls):
            public_names = [name for name in new_fields if not name.startswith("_")]
            cls._saved_attributes = tuple(dict.fromkeys([*cls._saved_attributes, *public_names]))
        c_fields = [(name, _get_c_type(field_type)) for name, field_type in cls._fields.items()]
        layout = [("__owner__", ctypes.c_int64), *c_fields]
        cls._struct_class = type("Record", (ctypes.Structure,), {"_fields_": layout})
        cls._numba_type_ = JitStructType(cls)
        for name, field_type in new_fields.items():
            descriptor = _create_scalar_property(name) if field_type in _SCALAR_C_TYPES else _ReferenceField(name)
            setattr(cls, name, descriptor)

    def __new__(cls, *_: Any, **__: Any) -> Self:
        self = super().__new__(cls)
        self._record = cls._struct_class(id(self))
        self._pinned_buffers = {}
        self._address = ctypes.addressof(self._record)
        for name, default in cls._defaults.items():
            setattr(self, name, copy.deepcopy(default))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        names = dict.fromkeys([*self._fields, *vars(self)])
        return {name: getattr(self, name) for name in names if name not in _PROCESS_LOCAL_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    @staticmethod
    def _run_callback(method: Any, *arguments: Any) -> Any:
        """Call a Python method on behalf of a kernel. The code from `_create_callback_template` calls this by name."""
        BORROW_STATE.callback_depth += 1
        try:
            return method(*arguments)
        finally:
            BORROW_STATE.callback_depth -= 1


class JitStructType(types.Type):
    """The numba type of a `JitStruct` subclass. A value of this type is the address of the C struct.

    The type's name contains a hash of the fields, so the cache never supplies a kernel for a different layout.
    """

    def __init__(self, instance_class: type[JitStruct]) -> None:
        self.instance_class = instance_class
        layout_digest = hashlib.sha256(str(instance_class._fields).encode()).hexdigest()[:8]
        super().__init__(f"{instance_class.__name__}_{layout_digest}")


register_model(JitStructType)(models.OpaqueModel)


def _infer_field_type(declaration: Any) -> Any:
    """Return the numba type of a default or an annotation, or None if it does not declare a field."""
    if isinstance(declaration, np.ndarray):
        return types.Array(numba.from_dtype(declaration.dtype), declaration.ndim, "C")
    if type(declaration) in (int, float, bool):
        return SCALAR_TYPES[type(declaration)]
    if type(declaration) is tuple and declaration and all(isinstance(member, JitStruct) for member in declaration):
        return types.Tuple([member._numba_type_ for member in declaration])
    if typing.get_origin(declaration) is tuple:
        member_type = _infer_field_type(typing.get_args(declaration)[0])
        return types.CPointer(member_type) if isinstance(member_type, JitStructType) else None
    if isinstance(declaration, type) and issubclass(declaration, JitStruct):
        return declaration._numba_type_
    return None


def _get_c_type(field_type: types.Type) -> Any:
    """Return the ctypes type of a field: a scalar, or 64-bit words that hold addresses and an array's shape."""
    if field_type in _SCALAR_C_TYPES:
        return _SCALAR_C_TYPES[field_type]
    if isinstance(field_type, types.Array):
        return ctypes.c_int64 * (1 + field_type.ndim)
    if isinstance(field_type, types.BaseTuple):
        return ctypes.c_int64 * len(field_type)
    return ctypes.c_int64 * 1


def _create_scalar_property(name: str) -> property:
    """Create the descriptor of a scalar field, whose value is stored only in the C struct."""
    return property(operator.attrgetter(f"_record.{name}"), lambda self, value: setattr(self._record, name, value))


def _align_array(array: Any) -> Any:
    """Return a large float32 array aligned to a cache line. A vector load across two cache lines is half as fast."""
    if array.dtype != np.float32 or array.size < _MIN_ALIGNED_SIZE or array.ctypes.data % _CACHE_LINE_BYTES == 0:
        return array
    buffer = np.empty(array.size + _CACHE_LINE_BYTES // array.itemsize, np.float32)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // array.itemsize
    aligned = buffer[start : start + array.size].reshape(array.shape)
    aligned[...] = array
    return aligned


class _ReferenceField:
    """The descriptor of an array, struct or tuple field. An assignment writes the value's address to the C struct.

    It has no `__get__`, so Python reads the value directly from the instance's `__dict__`.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, instance: JitStruct, value: Any) -> None:
        field_type = instance._fields[self.name]
        pinned_buffer = None
        if isinstance(field_type, types.Array):
            value = _align_array(np.require(value, instance._defaults[self.name].dtype, ["C", "A", "W"]))
            if value.ndim != field_type.ndim:
                raise ValueError(f"{self.name} must have {field_type.ndim} dimensions, not the shape {value.shape}")
            words = [value.ctypes.data, *value.shape]
        elif isinstance(field_type, JitStructType):
            words = [value._address]
        else:
            words = [member._address for member in value]
            if isinstance(field_type, types.CPointer):
                pinned_buffer = (ctypes.c_int64 * len(words))(*words)
                words = [ctypes.addressof(pinned_buffer)]
        if BORROW_STATE.callback_depth:  # the calling kernel may still use the previous value
            BORROW_STATE.replaced_values += (vars(instance).get(self.name), instance._pinned_buffers.get(self.name))
        getattr(instance._record, self.name)[:] = words
        vars(instance)[self.name] = value
        instance._pinned_buffers[self.name] = pinned_buffer


# Typing and lowering


@infer_getattr
class _StructAttributeTemplate(AttributeTemplate):
    """Types the fields, properties and methods of a `JitStruct`."""

    key = JitStructType

    def generic_resolve(self, struct_type: Any, name: str) -> Any:
        if isinstance(struct_type, JitStructType) and name in struct_type.instance_class._fields:
            return struct_type.instance_class._fields[name]
        member = getattr(struct_type.instance_class, name, None)
        if isinstance(member, Kernel):
            return types.BoundFunction(member.template, struct_type)
        if isinstance(member, property):
            return _get_return_type(member.fget)
        if inspect.isfunction(member):
            return types.BoundFunction(_create_callback_template(member), struct_type)
        return None


@infer_getattr
class _NamedTupleMethodTemplate(AttributeTemplate):
    """Types the `kernel` methods of a named tuple."""

    key = types.BaseNamedTuple

    def generic_resolve(self, tuple_type: Any, name: str) -> Any:
        member = getattr(tuple_type.instance_class, name, None)
        return types.BoundFunction(member.template, tuple_type) if isinstance(member, Kernel) else None


def _get_return_type(function: Any) -> types.Type:
    return SCALAR_TYPES[function.__annotations__["return"]]


def _emit_field_pointer(
    context: Any, builder: Any, struct_type: JitStructType, address: Any, name: str, pointee_type: types.Type
) -> Any:
    offset = getattr(struct_type.instance_class._struct_class, name).offset
    return cgutils.pointer_add(builder, address, offset, context.get_data_type(pointee_type).as_pointer())


@lower_getattr_generic(JitStructType)
def _lower_getattr(context: Any, builder: Any, struct_type: JitStructType, address: Any, name: str) -> Any:
    """Emit a read of a field or a property. An array is borrowed."""
    field_type = struct_type.instance_class._fields.get(name)
    if field_type is None:
        getter = getattr(struct_type.instance_class, name).fget
        return context.compile_internal(builder, getter, _get_return_type(getter)(struct_type), [address])
    if not isinstance(field_type, types.Array):
        pointer = _emit_field_pointer(context, builder, struct_type, address, name, field_type)
        return context.unpack_value(builder, field_type, pointer)
    words_type = types.UniTuple(types.intp, 1 + field_type.ndim)
    words = builder.load(_emit_field_pointer(context, builder, struct_type, address, name, words_type))
    data_address, *shape = cgutils.unpack_tuple(builder, words)
    array = context.make_array(field_type)(context, builder)
    item_size = context.get_constant(types.intp, context.get_abi_sizeof(context.get_data_type(field_type.dtype)))
    strides = [item_size]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    populate_array(array, builder.inttoptr(data_address, array.data.type), shape, strides, item_size, meminfo=None)
    return array._getvalue()


@lower_setattr_generic(JitStructType)
def _lower_setattr(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    struct_type, value_type = signature.args
    address, value = arguments
    field_type = struct_type.instance_class._fields[name]
    if field_type not in _SCALAR_C_TYPES:
        raise TypeError(f"a kernel can assign only scalar fields, and {name} has the type {field_type}")
    pointer = _emit_field_pointer(context, builder, struct_type, address, name, field_type)
    context.pack_value(builder, field_type, context.cast(builder, value, value_type, field_type), pointer)


@functools.cache
def _create_callback_template(method: Any) -> Any:
    """Create the template with which a kernel acquires the GIL and calls a Python method of a `JitStruct`."""

    def lower_callback(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python_api = context.get_python_api(builder)
        environment = context.get_env_manager(builder)
        gil_state = python_api.gil_ensure()
        boxed_arguments = []
        for argument_type, argument in zip(signature.args, arguments, strict=True):
            context.nrt.incref(builder, argument_type, argument)  # boxing steals a reference
            boxed_arguments.append(python_api.from_native_value(argument_type, argument, environment))
        instance, *method_arguments = boxed_arguments
        bound_method = python_api.object_getattr_string(instance, method.__name__)
        boxed_result = python_api.call_method(instance, "_run_callback", [bound_method, *method_arguments])
        for reference in bound_method, *boxed_arguments:
            python_api.decref(reference)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, boxed_result)):
            python_api.gil_release(gil_state)
            context.call_conv.return_exc(builder)
        result = python_api.to_native_value(signature.return_type, boxed_result).value
        python_api.decref(boxed_result)
        python_api.gil_release(gil_state)
        return result

    return create_call_template(lower_callback, lambda argument_types: _get_return_type(method)(*argument_types))


@unbox(JitStructType)
def _unbox_struct(_: JitStructType, instance: Any, unbox_context: Any) -> NativeValue:
    boxed_address = unbox_context.pyapi.object_getattr_string(instance, "_address")
    address = unbox_context.pyapi.long_as_voidptr(boxed_address)
    unbox_context.pyapi.decref(boxed_address)
    return NativeValue(address)


@box(JitStructType)
def _box_struct(_: JitStructType, address: Any, box_context: Any) -> Any:
    """Return the Python object to which the first word of the C struct points."""
    builder = box_context.builder
    instance = builder.load(builder.bitcast(address, box_context.pyapi.pyobj.as_pointer()))
    box_context.pyapi.incref(instance)
    return instance
