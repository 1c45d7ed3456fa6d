"""What `borrow` lends, in Python and inside a user's ``@njit`` function."""

import functools
import os
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numba import TypingError, types
from numba.extending import (
    NativeValue,
    make_attribute_wrapper,
    models,
    overload_method,
    register_model,
    typeof_impl,
    unbox,
)
from numpy.typing import ArrayLike, NDArray

from fastemb._checks import Float32s, Int64s, as_rows, check_int
from fastemb._engine.loans import Loan
from fastemb._engine.state import Settings
from fastemb._engine.update import CompiledRule, after_rule, before_rule
from fastemb._errors import FastembError
from fastemb._jit import (
    BytePtr,
    FloatPtr,
    Int64Ptr,
    Kernel,
    Pointer,
    advance,
    data_of,
    inline,
    item,
)
from fastemb._jit.cache import source_digest
from fastemb._jit.pointers import OPTIONS
from fastemb._jit.rules import spare_row

# A block's faults: which kind there was, if any, and the index or the length that did not fit.
_BAD_INDEX, _BAD_LENGTH, _FAILED_RULE = 1, 2, 3


class Block:
    """The rows that `Table.borrow` has lent. An ``@njit`` function that is passed a block sees
    `keys`, `index`, `values` and `update`.

    Attributes
    ----------
    keys : (n,) int64
        The distinct keys, in order of first occurrence.
    index : int32, in the shape of the ids
        Each id's place in `keys`. For `Bags` it has the shape of their keys.
    values : (n, dim) float32
        A private, writable copy of the rows.
    slots : mapping of name to (n, width) float32
        Likewise for the optimizer's state.

    Examples
    --------
    >>> from fastemb import Table, init
    >>> table = Table(1, initializer=init.Constant(0))
    >>> with table.borrow([7, 3, 7]) as block:
    ...     block.values[0] = 5
    >>> block.keys.tolist(), block.index.tolist(), table.lookup(7).item()
    ([7, 3], [0, 1, 0], 5.0)
    """

    def __init__(self, loan: Loan, index: NDArray[np.int32]) -> None:
        keys = loan.keys.copy()
        keys.flags.writeable = False
        settings, self._faults = np.frombuffer(loan.settings, np.uint8), np.zeros(2, np.int64)
        # Native code has views of its own, so reshaping what the caller sees does no harm.
        self._native = (
            keys[:],
            index[...],
            loan.values[:],
            loan.slots,
            loan.coefficients,
            settings,
            self._faults,
        )
        self._keys, self._index, self._values = keys, index, loan.values[:]
        self._slots = MappingProxyType({name: slot[:] for name, slot in loan.named_slots.items()})
        is_plain = not (loan.settings.clips_or_decays or loan.settings.clips_weights)
        self._rule, self._is_open = loan.rule, True
        self._type = _BlockType(_label_of(loan.rule, is_plain), index.ndim)

    @property
    def keys(self) -> Int64s:
        return self._keys

    @property
    def index(self) -> NDArray[np.int32]:
        return self._index

    @property
    def slots(self) -> Mapping[str, Float32s]:
        return self._slots

    @property
    def values(self) -> Float32s:
        return self._values

    @values.setter
    def values(self, values: ArrayLike) -> None:
        own = self._native[2]
        if values is not self._values:  # ``block.values *= x`` hands back the same array
            own[...] = as_rows("values", values, own.shape, "a row for each key")

    def update(self, i: int, grad: ArrayLike) -> None:
        """Apply the table's optimizer, with its clipping and decay, to one row.

        Under ``@njit`` a call that does not fit is skipped, since an exception would be lost in a
        ``prange``. Either way, leaving the ``with`` then raises and the table stays as it was.

        Parameters
        ----------
        i : int
            The row's place in `keys`.
        grad : (dim,) array

        Examples
        --------
        >>> from fastemb import Table, init, optim
        >>> table = Table(1, optimizer=optim.SGD(0.5), initializer=init.Constant(0))
        >>> with table.borrow([7]) as block:
        ...     block.update(0, [3])
        >>> table.lookup(7).item()
        -1.5
        """
        self._require_open()
        if self._rule is None:
            raise FastembError(_NO_OPTIMIZER)
        _, _, values, slots, coefficients, settings, faults = self._native
        row = check_int("i", i, high=len(values) - 1)
        gradient = as_rows("grad", grad, values.shape[1:], "one value for each column").copy()
        _update_kernel(self._rule)(
            values, *values.shape, slots, coefficients, settings, faults, row, gradient
        )

    def _require_open(self) -> None:
        if not self._is_open:
            raise FastembError("this block has been given back; use it inside its `with`")

    def _require_no_fault(self) -> None:
        (kind, number), (rows, dim) = self._faults, self._native[2].shape
        if kind == _BAD_INDEX:
            raise IndexError(
                f"block.update was given i = {number}, but the block has {rows} rows. Nothing was changed."
            )
        if kind == _BAD_LENGTH:
            raise ValueError(
                f"block.update was given a grad of {number} values, but dim is {dim}. Nothing was changed."
            )
        if kind == _FAILED_RULE:
            raise FastembError(
                "the optimizer's update_row raised an exception or indexed out of bounds in "
                f"block.update({number}, ...). Nothing was changed."
            )

    def __repr__(self) -> str:
        return "<fastemb.Block of {:,} rows, dim {}>".format(*self._native[2].shape)


_NO_OPTIMIZER = "block.update needs an optimizer; pass the table one, or write to block.values"


@functools.cache
def _row_updater(rule: CompiledRule, is_plain: bool) -> Any:
    """Return `Block.update` on pointers. Unless it `is_plain`, that changes the gradient."""
    apply_rule = rule.apply

    def update_row(
        values: Pointer,
        rows: int,
        dim: int,
        slots: Pointer,
        coefficients: Pointer,
        settings: Pointer,
        faults: Pointer,
        i: int,
        gradient: Pointer,
    ) -> None:
        row = advance(values, i * dim)
        if not is_plain:
            before_rule(item(settings, Settings, 0), row, gradient, dim)
        if not apply_rule(row, gradient, dim, slots, i, rows, coefficients):
            faults[0], faults[1] = _FAILED_RULE, i
        if not is_plain:
            after_rule(item(settings, Settings, 0), row, dim)

    update_row.__name__ = update_row.__qualname__ = f"update_row_{rule.label}_{is_plain}"
    return inline(update_row)


@functools.cache
def _update_kernel(rule: CompiledRule) -> Kernel:
    update_row = _row_updater(rule, False)

    def update(
        values: FloatPtr,
        rows: int,
        dim: int,
        slots: FloatPtr,
        coefficients: FloatPtr,
        settings: BytePtr,
        faults: Int64Ptr,
        i: int,
        gradient: FloatPtr,
    ) -> None:
        update_row(values, rows, dim, slots, coefficients, settings, faults, i, gradient)

    return Kernel(update, variant=rule.label, sources=[rule.module])


_rules: dict[str, tuple[CompiledRule | None, bool]] = {}


@functools.cache
def _label_of(rule: CompiledRule | None, is_plain: bool) -> str:
    """Name the code that `update` stands for. Numba keys the cache of a user's function on it."""
    digest = source_digest([__name__, *([rule.module] if rule else [])]) or os.urandom(6).hex()
    label = f"{rule.label if rule else 'none'}_{is_plain}_{digest}"
    _rules[label] = rule, is_plain
    return label


_MEMBERS = ("keys", "index", "values", "_slots", "_coefficients", "_settings", "_faults")


class _BlockType(types.Type):
    def __init__(self, label: str, index_axes: int) -> None:
        self.label, floats = label, types.float32[::1]
        self.arrays = (
            types.int64[::1].copy(readonly=True),
            types.Array(types.int32, index_axes, "C"),
            *(types.float32[:, ::1], floats, floats, types.uint8[::1], types.int64[::1]),
        )
        super().__init__(f"Block_{label}_{index_axes}")


@register_model(_BlockType)
class _BlockModel(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, list(zip(_MEMBERS, kind.arrays, strict=True)))


for _member in _MEMBERS:
    make_attribute_wrapper(_BlockType, _member, _member)


@typeof_impl.register(Block)
def _type_of_block(block: Block, context: Any) -> Any:
    return block._type


@unbox(_BlockType)
def _unbox_block(kind: Any, block: Any, boxer: Any) -> Any:
    arrays = boxer.pyapi.object_getattr_string(block, "_native")
    unboxed = boxer.unbox(types.Tuple(kind.arrays), arrays)
    boxer.pyapi.decref(arrays)
    return NativeValue(unboxed.value, is_error=unboxed.is_error)


@overload_method(_BlockType, "update", jit_options=OPTIONS | {"_nrt": False, "forceinline": True})
def _update_in_numba(block, i, grad):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    rule, is_plain = _rules[block.label]
    if rule is None:
        raise TypingError(_NO_OPTIMIZER)
    is_vector = (
        isinstance(grad, types.Array)
        and grad.ndim == 1
        and isinstance(grad.dtype, types.Float | types.Integer)
    )
    if not (isinstance(i, types.Integer) and is_vector):
        raise TypingError(
            f"block.update takes an integer and a 1-D array of numbers, got {i} and {grad}"
        )
    update_row = _row_updater(rule, is_plain)
    # Clipping writes to the gradient, and so may a user's rule.
    in_place = is_plain and bool(rule.module) and grad.dtype == types.float32 and grad.layout == "C"
    gradient_of = _as_it_is if in_place else _copied

    def update(block, i, grad):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        (rows, dim), faults, row = block.values.shape, data_of(block._faults), np.int64(i)
        if not 0 <= row < rows:
            faults[0], faults[1] = _BAD_INDEX, row
        elif len(grad) != dim:
            faults[0], faults[1] = _BAD_LENGTH, len(grad)
        else:
            gradient = gradient_of(grad, spare_row(0 if in_place else dim))
            numbers, settings = data_of(block._coefficients), data_of(block._settings)
            update_row(
                data_of(block.values),
                rows,
                dim,
                data_of(block._slots),
                numbers,
                settings,
                faults,
                row,
                gradient,
            )

    return update


@inline
def _as_it_is(grad: Any, spare: Pointer) -> Pointer:
    return data_of(grad)


@inline
def _copied(grad: Any, spare: Pointer) -> Pointer:
    for column in range(len(grad)):
        spare[column] = grad[column]
    return spare
