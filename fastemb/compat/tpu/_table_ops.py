"""The per-table load and retrieve methods, generated for every optimizer from its slots."""

from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature
from itertools import product
from typing import Any

from fastemb import optim

# The word in TensorFlow's op names -> an optimizer with those slots.
_OPTIMIZERS = {
    "adagrad": optim.Adagrad,
    "adam": optim.Adam,
    "ftrl": optim.FTRL,
    "momentum": optim.Momentum,
    "proximal_adagrad": optim.ProximalAdagrad,
    "proximal_yogi": optim.ProximalYogi,
    "rms_prop": optim.RMSProp,
    "stochastic_gradient_descent": optim.SGD,
}
_ADDRESS = {
    "num_shards": Parameter.empty,
    "shard_id": Parameter.empty,
    "table_id": -1,
    "table_name": "",
    "config": "",
}


@dataclass(frozen=True)
class TableOp:
    """What one load method and its retrieve method carry."""

    suffix: str
    optimizer: type[optim.Optimizer]
    debug: bool
    result: Any  # a named tuple class: TensorFlow's users unpack these results


_DOCSTRING = """{verb} one shard of one {optimizer} table: {fields}.

Parameters
----------
{arrays}num_shards, shard_id : int
table_id : int
table_name : str
    Set exactly one of these two.
config : str
    If given, it must be this host's.

Examples
--------
With a ``host`` whose table "video" has that optimizer::

    shard = host.retrieve_{suffix}(2, 0, table_name="video")
    host.load_{suffix}(*shard, 2, 0, table_name="video")
"""


def _docstring(verb: str, op: TableOp, arrays: tuple[str, ...]) -> str:
    return _DOCSTRING.format(
        verb=verb.title(),
        optimizer=op.optimizer.__name__,
        fields=", ".join(op.result._fields),
        arrays="".join(f"{name} : (ids in the shard, dimension) float32\n" for name in arrays),
        suffix=op.suffix,
    )


def _method(verb: str, op: TableOp, arrays: tuple[str, ...]) -> Callable[..., Any]:
    name = f"{verb}_{op.suffix}"
    defaults = dict.fromkeys(("self", *arrays), Parameter.empty) | _ADDRESS
    signature = Signature(
        [Parameter(key, Parameter.POSITIONAL_OR_KEYWORD, default=defaults[key]) for key in defaults]
    )

    def method(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}(): {error}") from None
        bound.apply_defaults()
        return getattr(bound.arguments.pop("self"), f"_{verb}_table")(op, **bound.arguments)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = _docstring(verb, op, arrays)
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


def add_table_ops(host: type) -> None:
    """Give ``host`` the methods; they call its ``_load_table`` and ``_retrieve_table``."""
    for (word, optimizer), debug in product(_OPTIMIZERS.items(), (False, True)):
        arrays = ("parameters", *(slot.name for slot in optimizer(1.0).slots()))
        suffix = f"tpu_embedding_{word}_parameters"
        if debug:
            arrays, suffix = (*arrays, "gradient_accumulators"), f"{suffix}_grad_accum_debug"
        title = f"{optimizer.__name__}{'Debug' if debug else ''}Shard"
        result = namedtuple(title, arrays)  # type: ignore[misc]
        globals()[title] = result  # where pickle looks for the class
        op = TableOp(suffix, optimizer, debug, result)
        for method in _method("load", op, arrays), _method("retrieve", op, ()):
            setattr(host, method.__name__, method)
