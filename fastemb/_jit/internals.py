"""Numba's private compiler, linker and calling convention, behind names. Check these first when
Numba changes. The rest of this folder uses its lower-level extension API, which changes less.
"""

import ctypes
import functools
import hashlib
import pickle
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, compiler, serialize, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin
from numba.np.ufunc import parallel

compiler_lock = global_compiler_lock
CompileError, TypingError = numba.core.errors.NumbaError, numba.core.errors.TypingError

WORD = ir.IntType(64)
ADDRESS = ir.IntType(8).as_pointer()


class Signature(NamedTuple):
    """Numba's types for a native function's parameters and its result."""

    parameters: tuple[Any, ...]
    result: Any

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.parameters))}) -> {self.result}"


class MachineCode(NamedTuple):
    """A compiled function, in a form that can be stored."""

    symbol: str
    callees: list[str]  # the symbols that it needs from outside
    library: tuple[Any, ...]


def owns_compiler() -> bool:
    return bool(compiler_lock.is_locked())  # by this thread, despite the name


def thread_count() -> int:
    """`numba.get_num_threads` once the threads have started, without the lock that it takes."""
    return int(parallel._get_num_threads())


def machine_name() -> str:
    """Name the CPU and the compiler: code made under another name may not run here."""
    cpu = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    details = (llvmlite.binding.get_process_triple(), cpu_features(), llvmlite.__version__)
    digest = hashlib.sha256(
        repr((*details, int(numba.config.OPT), bool(numba.config.ENABLE_AVX))).encode()
    ).hexdigest()
    return f"{cpu}-numba{numba.__version__}-{digest[:8]}"


def cpu_features() -> list[str]:
    chosen = numba.config.CPU_FEATURES
    with compiler_lock:  # which a fork waits for, so that no child inherits LLVM's own lock
        if chosen is None:
            chosen = llvmlite.binding.get_host_cpu_features().flatten()
    return str(chosen).split(",")


def renamed(function: Any, name: str) -> Any:
    """Copy a function under a new name, from which Numba derives its symbols."""
    copy = FunctionType(function.__code__, function.__globals__, name, None, function.__closure__)
    copy.__qualname__, copy.__module__ = name, function.__module__
    return copy


class _HelperLibrary(codegen.JITCodeLibrary):
    """Keeps a function for its callers to link: simplified, but neither vectorised nor compiled."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _RememberingTypes:
    """Numba's typing context, which would try every overload again for each operator."""

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_target.typing_context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        return _resolve(function, tuple(arguments), **keywords)


@functools.cache
def _resolve(function: Any, arguments: tuple[Any, ...], /, **keywords: Any) -> Any:
    return cpu_target.typing_context.resolve_function_type(function, arguments, keywords)


class _KernelCompiler(compiler.Compiler):
    """Numba's compiler, less the passes for closures and array expressions, which kernels lack."""

    unneeded = (
        untyped_passes.WithLifting,
        untyped_passes.InlineClosureLikes,
        untyped_passes.InlineInlinables,
        typed_passes.InlineOverloads,
        typed_passes.NopythonRewrites,
        typed_passes.IRLegalization,  # which only adds the releases of references
    )

    def define_pipelines(self) -> Any:
        (pipeline,), self.state.typingctx = super().define_pipelines(), _RememberingTypes()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in self.unneeded]
        return [pipeline]


def compile_helper(function: Any, parameters: tuple[Any, ...], **options: Any) -> Any:
    """Type and lower a function for `inline`, and return Numba's result."""
    flags, bare = compiler.Flags(), {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    options |= bare | {"nopython": True, "_nrt": False, "forceinline": True}
    cpu_target.options.parse_as_flags(flags, options)
    flags.no_compile = True
    contexts = cpu_target.typing_context, cpu_target.target_context
    with compiler_lock:
        library = _HelperLibrary(cpu_target.target_context.codegen(), function.__qualname__)
        return compiler.compile_extra(
            *contexts, function, parameters, None, flags, {}, library, _KernelCompiler
        )


def compile_function(
    function: Any, signature: Signature, *, c_convention: bool = False, **options: Any
) -> tuple[int, MachineCode]:
    """Compile a function that is only ever called by its address, and return that address."""
    bare = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": not c_convention}
    pipeline = compiler.Compiler if options.get("parallel") else _KernelCompiler
    dispatcher = numba.njit(pipeline_class=pipeline, **bare | options)(function)
    dispatcher.compile(signature.parameters)
    (result,) = dispatcher.overloads.values()
    if types.unliteral(returned := result.signature.return_type) != signature.result:
        raise TypingError(f"{function.__name__} is declared as {signature}, but returns {returned}")
    names = result.fndesc
    symbol = names.llvm_cfunc_wrapper_name if c_convention else names.llvm_func_name
    callees = re.findall(r'^declare [^@]*@"?(\w+)', result.library.get_llvm_str(), re.MULTILINE)
    code = MachineCode(symbol, callees, result.library.serialize_using_object_code())
    return int(result.library.get_pointer_to_function(symbol)), code


def load_function(code: MachineCode, *, allocates: bool) -> int:
    """Return the address of stored code, without the half second that Numba's compiler takes to
    start. Code that `allocates` needs Numba's runtime."""
    context = cpu_target.target_context
    if allocates:
        rtsys.initialize(context)
    library = context.codegen().unserialize_library(code.library)
    return int(library.get_pointer_to_function(code.symbol))


def define_symbol(name: str, address: int) -> None:
    llvmlite.binding.add_symbol(name, address)


def use_cache(
    dispatcher: Any, read: Callable[[str], bytes | None], write: Callable[[str, bytes], None]
) -> None:
    """Give an ordinary ``@njit`` function another store, keyed by its argument types."""

    class Cache:
        cache_path = None

        def load_overload(self, signature: Any, context: Any) -> Any:
            if (stored := read(repr(signature))) is None:
                return None
            rtsys.initialize(context)
            return compiler.CompileResult._rebuild(context, *pickle.loads(stored))

        def save_overload(self, signature: Any, result: Any) -> None:
            if not result.library.has_dynamic_globals:
                write(repr(signature), serialize.dumps(result._reduce()))

    dispatcher._cache = Cache()


def define_call(target: Any, define: Callable[..., Any]) -> None:
    """Let compiled code call `target` with any number of arguments.

    `define` takes their types, and returns the result's type and a function of (context, builder,
    signature, values) that emits the call; or None if the types do not fit.
    """

    class Template(AbstractTemplate):
        key = target

        def generic(self, arguments: Any, keywords: Any) -> Any:
            found = None if keywords else define(*arguments)
            return found and found[0](*arguments)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = define(*signature.args)[1](context, builder, signature, values)
        return context.get_dummy_value() if result is None else result

    infer_global(target, types.Function(Template))
    lower_builtin(target, types.VarArg(types.Any))(generate)


def _function_type(words: int) -> Any:
    """By Numba's convention, a place for the result and one for an exception come first."""
    return ir.FunctionType(ir.IntType(32), [WORD.as_pointer()] * 2 + [WORD] * words)


def emit_declaration(builder: Any, symbol: str, words: int) -> Any:
    return cgutils.get_or_insert_function(builder.module, _function_type(words), symbol)


def emit_bare_call(builder: Any, callee: Any, words: list[Any]) -> tuple[Any, Any]:
    """Call a function from `compile_function`, given its symbol or address.

    Return its word, and a word for `pickled_exception` that is 0 unless it raised. Words past
    those that the callee takes do no harm.
    """
    if isinstance(callee, str):
        function = emit_declaration(builder, callee, len(words))
    else:
        function = builder.inttoptr(callee, _function_type(len(words)).as_pointer())
    result, exception = cgutils.alloca_once(builder, WORD), cgutils.alloca_once(builder, WORD)
    status = builder.call(function, [result, exception, *words])
    has_raised = builder.icmp_signed(">", status, status.type(0))
    return builder.load(result), builder.select(has_raised, builder.load(exception), WORD(0))


def pickled_exception(address: int) -> bytes:
    """Return the class, arguments and place of an exception whose arguments are constants."""
    size = ctypes.c_int32.from_address(address + 8).value
    return ctypes.string_at(ctypes.c_void_p.from_address(address).value or 0, size)


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)
