"""What `borrow` lends."""

from collections.abc import Iterator, Mapping

import numpy as np
from numba.extending import typeof_impl
from numpy.typing import ArrayLike, NDArray

from fastemb._checks import Float32s, Int64s, as_floats, as_keys, as_rows, check_int
from fastemb._engine.loans import Loan
from fastemb._errors import FastembError
from fastemb._tables import block_in_numba
from fastemb._tables.block_in_numba import BAD_INDEX, BAD_LENGTH, FAILED_RULE, NO_OPTIMIZER


class _Copies(Mapping[str, Float32s]):
    """Arrays that can be changed but not replaced: assigning to one fills it."""

    def __init__(self, arrays: dict[str, Float32s]) -> None:
        # The caller gets views, so that reshaping one does no harm.
        self._own, self._shown = arrays, {name: array[:] for name, array in arrays.items()}

    def __getitem__(self, name: str) -> Float32s:
        return self._shown[name]

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        own = self._own[name]
        if values is not self._shown[name]:  # ``copies[name] *= x`` hands back the same array
            convert = as_keys if own.dtype == np.int64 else as_floats
            own[...] = as_rows(name, values, own.shape, "a row for each key", convert)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shown)

    def __len__(self) -> int:
        return len(self._shown)

    def __repr__(self) -> str:
        return repr(self._shown)


class LentRows:
    """What the blocks of one table share."""

    def __init__(self, loan: Loan) -> None:
        keys = loan.keys.copy()  # the step trusts the loan's own
        keys.flags.writeable = False
        self.keys, self.rule, self.is_open = keys[:], loan.rule, True
        self.values, self.slots = _Copies({"values": loan.values}), _Copies(loan.named_slots)
        self.faults = np.zeros(2, np.int64)  # the kind, and the index or length that did not fit
        self.error: Exception | None = None  # of an `update` in Python
        settings = np.frombuffer(bytearray(loan.settings), np.uint8)
        visits = np.append(loan.occurrences, loan.step_number)  # the step comes last
        self.arrays = (
            keys,
            loan.values,
            loan.slots,
            loan.coefficients,
            settings,
            visits,
            self.faults,
        )
        self.shape, self.is_plain = loan.values.shape, loan.settings.is_plain

    def require_open(self) -> None:
        if not self.is_open:
            raise FastembError("this block has been given back; use it inside its `with`")

    def require_no_fault(self) -> None:
        (kind, number), (rows, dim) = self.faults, self.shape
        if self.error is not None:
            raise self.error
        if kind == BAD_INDEX:
            raise IndexError(
                f"block.update was given i = {number}, but the block has {rows} rows. "
                "Nothing was changed."
            )
        if kind == BAD_LENGTH:
            raise ValueError(
                f"block.update was given a grad of {number} values, but dim is {dim}. "
                "Nothing was changed."
            )
        if kind == FAILED_RULE:
            raise FastembError(
                "the optimizer's update_row raised an exception or indexed out of bounds in "
                f"block.update({number}, ...). Nothing was changed."
            )


class Block:
    """The rows that `Table.borrow` has lent.

    An ``@njit`` function that is passed a block sees `keys`, `index`, `values` and `update`.

    Attributes
    ----------
    keys : (n,) int64
        The distinct keys, in order of first occurrence.
    index : int32, in the shape of the ids
        Each id's place in `keys`. For `Bags` it has the shape of their keys.
    values : (n, dim) float32
        A private, writable copy of the rows.
    slots : mapping of name to (n, width) float32 or int64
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

    def __init__(self, lent: LentRows, index: NDArray[np.int32]) -> None:
        self._lent, self._index = lent, index[...]
        self._native = (index, *lent.arrays)
        self._type = block_in_numba.type_for(lent.rule, lent.is_plain, index.ndim)

    @property
    def keys(self) -> Int64s:
        return self._lent.keys

    @property
    def index(self) -> NDArray[np.int32]:
        return self._index

    @property
    def slots(self) -> _Copies:
        return self._lent.slots

    @property
    def values(self) -> Float32s:
        return self._lent.values["values"]

    @values.setter
    def values(self, values: ArrayLike) -> None:
        self._lent.values["values"] = values

    def update(self, i: int, grad: ArrayLike) -> None:
        """Apply the table's optimizer, with its clipping and decay, to one row.

        A call that does not fit raises in Python. Under ``@njit`` it is skipped, since an exception
        would be lost in a ``prange``. Either way, leaving the ``with`` then raises, and the table
        stays as it was.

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
        lent = self._lent
        lent.require_open()
        if lent.rule is None:
            raise FastembError(NO_OPTIMIZER)
        try:
            row = check_int("i", i, low=-(2**63))
            gradient = as_rows("grad", grad, lent.shape[1:], "one value for each column").copy()
        except (TypeError, ValueError) as error:
            lent.error = type(error)(f"block.update was refused: {error}. Nothing was changed.")
            raise
        if 0 <= row < lent.shape[0]:
            block_in_numba.update_kernel(lent.rule)(*lent.shape, *lent.arrays[1:], row, gradient)
        else:
            lent.faults[:] = BAD_INDEX, row
        lent.require_no_fault()

    def __repr__(self) -> str:
        return "<fastemb.Block of {:,} rows, dim {}>".format(*self._lent.shape)


@typeof_impl.register(Block)
def _type_of_block(block: Block, context: object) -> object:
    block._lent.require_open()
    return block._type
