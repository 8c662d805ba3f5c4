"""The decorators that compile kernels, and the calling convention between kernels.

numba links a copy of a function into each of its callers and optimises it again there, so a deeply nested function
would be compiled once for each level. A `kernel` is compiled once and called by address. Only an `inline_kernel` is
copied into its callers.

Reference counting takes atomic instructions, so kernels borrow arrays where they can: a borrowed array has a null
`meminfo`, and neither it nor its slices update a reference count.
"""

import annotationlib
import contextlib
import functools
import gc
import inspect
import pkgutil
import threading
from collections.abc import Callable, Collection, Iterator
from types import MethodType
from typing import Any, cast

import llvmlite.binding as llvm
from numba.core import cgutils, imputils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import AbstractTemplate, Signature
from numba.extending import intrinsic, lower_builtin, register_jitable
from numpy.typing import NDArray

from .cache import ArgumentTypes, KernelCache
from .precompile import compile_missing_kernels

Array = NDArray[Any]
type Matrix = NDArray[Any]
"""A two-dimensional float32 array with any memory layout."""

SCALAR_TYPES: dict[Any, Any] = {int: types.int64, float: types.float64, bool: types.boolean, None: types.none}
"""The numba type of each scalar annotation."""
_ANNOTATION_TYPES = SCALAR_TYPES | {Matrix: types.Array(types.float32, 2, "A")}
"""Arguments with these annotations are converted, which avoids a compilation for each scalar type and layout."""
_JIT_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "arcp", "nsz", "afn"}, "error_model": "numpy"}
"""The flags that let loops vectorise, without those that assume that NaN and infinity never occur."""
_MAX_UNCOLLECTED_OBJECTS = 50_000
"""The garbage collector runs at the end of a compilation that leaves more new objects than this."""


class _BorrowState(threading.local):
    """Keeps alive the values that a running kernel may have borrowed.

    Attributes
    ----------
    callback_depth
        The number of nested calls from kernels into Python that are in progress on this thread.
    replaced_values
        The previous values of the fields that those callbacks assigned. They are released when this thread next calls
        a kernel method outside a callback.
    """

    callback_depth = 0
    replaced_values: tuple[Any, ...] = ()


BORROW_STATE = _BorrowState()
KERNELS: list[Kernel] = []
"""Every kernel of the modules that have been imported."""


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function or a method on first use, cache it on disk, and run it without the GIL."""
    return cast(Function, Kernel(function))


def unchecked_kernel[Function: Callable[..., Any]](method: Function) -> Function:
    """Compile a method like `kernel`, but skip the type dispatch after the first call, which saves a microsecond.

    Every call on instances of one class must have the argument types of the first.
    """
    return cast(Function, Kernel(method, checks_types=False))


def inline_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline a short function into the kernels that call it. A call from Python runs it uncompiled."""
    return cast(Function, register_jitable(forceinline=True, **_JIT_OPTIONS)(function))


def create_call_template(
    lower_call: Callable[..., Any], resolve_signature: Callable[[ArgumentTypes], Signature]
) -> type[AbstractTemplate]:
    """Create the typing template with which kernels call a function or a method, and register its lowering.

    Parameters
    ----------
    lower_call
        Emits the call, given numba's `(context, builder, signature, arguments)`.
    resolve_signature
        Returns the signature for a tuple of argument types, which starts with the receiver's type for a method.
    """

    class CallTemplate(AbstractTemplate):
        key = lower_call
        this = None  # numba sets it to the receiver's type when it binds a method

        def generic(self, args: ArgumentTypes, kws: dict[str, Any]) -> Signature | None:
            if kws:
                return None
            receiver_types = () if self.this is None else (self.this,)
            signature = resolve_signature((*receiver_types, *map(types.unliteral, args)))
            return Signature(signature.return_type, signature.args[len(receiver_types) :], self.this)

    lower_builtin(lower_call, types.VarArg(types.Any))(lower_call)
    return CallTemplate


class Kernel(CPUDispatcher):
    """A compiled function that other kernels call by address.

    Arguments are positional only. numba cannot type a `:=` expression in an argument.

    Attributes
    ----------
    path
        The function's "module:qualified_name".
    checks_types
        Whether each method call from Python dispatches on the types of its arguments.
    entry_points
        Without `checks_types`, the compiled function for each class on whose instances the method has been called.
    cache
        The kernel's files on disk.
    template
        The typing template for calls from other kernels.
    """

    def __init__(self, function: Callable[..., Any], checks_types: bool = True) -> None:
        self.checks_types = checks_types
        self.entry_points: dict[type, Any] = {}
        self.path = f"{function.__module__}:{function.__qualname__}"
        # numba inspects the signature now, when a method's annotations may name a class that is not yet defined.
        function.__annotations__ = annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)
        options = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True} | _JIT_OPTIONS
        super().__init__(function, targetoptions=options)
        self.cache = self._cache = KernelCache(self.path)
        self.template = create_call_template(functools.partial(_lower_kernel_call, self), self._resolve_signature)
        KERNELS.append(self)

    @functools.cached_property
    def _numba_type_(self) -> types.Type:
        return types.Function(self.template)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if BORROW_STATE.replaced_values and not BORROW_STATE.callback_depth:
            BORROW_STATE.replaced_values = ()
        return self if instance is None else MethodType(self.entry_points.get(owner, self), instance)

    def typeof_pyval(self, value: Any) -> Any:
        return getattr(value, "_numba_type_", None) or super().typeof_pyval(value)

    def compile(self, actual_types: Any) -> Any:
        """Load or compile the overload that accepts arguments of `actual_types`, and return its entry point."""
        argument_types = self._resolve_argument_types(actual_types)
        with global_compiler_lock, _defer_garbage_collection(), contextlib.ExitStack() as stack:
            if argument_types not in self.overloads and not self.cache.has_overload(argument_types):
                compile_missing_kernels()
                with contextlib.suppress(OSError):  # without the lock, two processes may repeat the work
                    stack.enter_context(self.cache.get_lock(argument_types))
            entry_point = super().compile(argument_types)
        if not self.checks_types:
            self.entry_points[argument_types[0].instance_class] = entry_point
        return entry_point

    def _resolve_argument_types(self, actual_types: ArgumentTypes) -> ArgumentTypes:
        """Replace each type by the one that its parameter's annotation specifies, if there is one."""
        parameters = inspect.signature(self.py_func).parameters.values()
        expected_types = tuple(
            _ANNOTATION_TYPES.get(parameter.annotation, actual_type)
            for parameter, actual_type in zip(parameters, actual_types, strict=True)
        )
        if not all(map(self.typingctx.can_convert, actual_types, expected_types, strict=True)):
            raise TypeError(f"{self.path} expects arguments of types {expected_types}, not {actual_types}")
        return expected_types

    def _resolve_signature(self, actual_types: ArgumentTypes) -> Signature:
        self.compile(actual_types)
        return cast(Signature, self.overloads[self._resolve_argument_types(actual_types)].signature)


@contextlib.contextmanager
def _defer_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, which would take a sixth of the compilation time.

    A large collection runs on exit, so that it does not add to the latency of a later row.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if gc.get_count()[0] > _MAX_UNCOLLECTED_OBJECTS:
                gc.collect()
            gc.enable()


def _lower_kernel_call(callee: Kernel, context: Any, builder: Any, signature: Signature, arguments: Any) -> Any:
    """Emit a call to `callee` by its symbol, with borrowed arguments, and propagate its exceptions."""
    link_callee = functools.partial(_link_kernel, callee.path, signature.args)
    # Another process that loads the caller from the cache has to link the callee too.
    context.active_code_library._reload_init.add(link_callee)
    function_type = context.call_conv.get_function_type(signature.return_type, signature.args)
    function = cgutils.get_or_insert_function(builder.module, function_type, link_callee())
    # An argument with the dtype of a returned array may be part of the result, which outlives the call.
    returned_dtypes = {array_type.dtype for array_type in _find_array_types(signature.return_type)}
    borrowed_arguments = [
        _emit_borrow(context, builder, argument_type, argument, returned_dtypes)
        for argument_type, argument in zip(signature.args, arguments, strict=True)
    ]
    status, result = context.call_conv.call_function(
        builder, function, signature.return_type, signature.args, borrowed_arguments
    )
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_status_propagate(builder, status)
    return imputils.fix_returning_optional(context, builder, signature, status, result)


def _find_array_types(numba_type: types.Type) -> list[types.Array]:
    """Return the array types in `numba_type`, including those nested in tuples and optionals."""
    if isinstance(numba_type, types.Array):
        return [numba_type]
    if isinstance(numba_type, types.Optional):
        return _find_array_types(numba_type.type)
    if isinstance(numba_type, types.BaseTuple):
        return [array_type for member_type in numba_type for array_type in _find_array_types(member_type)]
    return []


def _emit_borrow(
    context: Any, builder: Any, value_type: types.Type, value: Any, counted_dtypes: Collection[types.Type] = ()
) -> Any:
    """Return `value` without reference counting for its arrays, except those with a dtype in `counted_dtypes`."""
    if isinstance(value_type, types.Array) and value_type.dtype not in counted_dtypes:
        array = context.make_array(value_type)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return array._getvalue()
    if isinstance(value_type, types.BaseTuple):
        for index, member_type in enumerate(value_type):
            member = _emit_borrow(context, builder, member_type, builder.extract_value(value, index), counted_dtypes)
            value = builder.insert_value(value, member, index)
    return value


@intrinsic
def borrow_argument(_: Any, argument_type: Any) -> Any:
    """Return a kernel's argument without reference counting. The kernel must not return any part of it."""

    def generate_code(context: Any, builder: Any, signature: Signature, arguments: Any) -> Any:
        return _emit_borrow(context, builder, argument_type, arguments[0])

    return argument_type(argument_type), generate_code


@functools.cache
def _link_kernel(kernel_path: str, argument_types: ArgumentTypes) -> str:
    """Load one overload of a kernel, register its address with LLVM, and return its symbol."""
    callee = pkgutil.resolve_name(kernel_path)
    callee.compile(argument_types)
    overload = callee.overloads[argument_types]
    symbol = f"{kernel_path}{argument_types}"
    llvm.add_symbol(symbol, overload.library.get_pointer_to_function(overload.fndesc.llvm_func_name))
    return symbol
