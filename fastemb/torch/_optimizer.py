"""The torch optimizer that steps a model's tables, and with them its dense optimizer."""

import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from fastemb import FastembError
from fastemb._checks import check_real
from fastemb.torch._base import Trained, check_modules, trained_tables
from fastemb.torch._compiler import outside_graphs, profiler_range
from fastemb.torch._gradient import Gradient
from fastemb.torch._stand_in import StandIn
from fastemb.torch._step import TableStep, step_tables
from fastemb.torch._watch import DenseWatch

Group = dict[str, Any]
_CYCLED = ("momentum", "betas")  # schedulers that cycle these expect them in every group


class Optimizer(torch.optim.Optimizer):
    """Steps every table in `model` by the table's own rule, and then `dense`.

    `param_groups` has the groups of `dense`, and then one for each table, with its ``"name"`` and
    an ``"lr"`` that starts at its optimizer's learning rate. The tables' slots and step counts are
    in the model's ``state_dict``.

    Parameters
    ----------
    model : torch.nn.Module, or a list of them
    dense : torch.optim.Optimizer or None
        The optimizer of the other parameters. It may hold the stand-ins, and never steps them.

    Examples
    --------
    >>> import torch
    >>> from fastemb import Table, init, optim
    >>> from fastemb.torch import Embedding
    >>> table = Table(1, optimizer=optim.SGD(0.5), initializer=init.Constant(0))
    >>> model = torch.nn.Sequential(Embedding(table, as_parameter=True), torch.nn.PReLU(init=1.0))
    >>> optimizer = Optimizer(model, dense=torch.optim.Adam(model.parameters()))
    >>> model(torch.tensor([7, 7])).sum().backward()
    >>> optimizer.step()
    >>> table.lookup([7]).tolist()
    [[-1.0]]
    """

    def __init__(
        self,
        model: torch.nn.Module | Iterable[torch.nn.Module],
        *,
        dense: torch.optim.Optimizer | None = None,
    ) -> None:
        module = check_modules(model)
        tables = trained_tables(module)
        if not tables:
            raise ValueError(
                "model has no fastemb.torch module whose table has an optimizer; "
                "fastemb.torch.convert(model, optimizer=...) makes them from torch.nn's"
            )
        _check_dense(dense)
        rates = [trained.table.optimizer.learning_rate for trained in tables]
        defaults = {} if dense is None else dense.defaults
        defaults = {"lr": rates[0]} | {name: defaults[name] for name in _CYCLED if name in defaults}
        self._dense: torch.optim.Optimizer | None = None
        groups = [
            {"params": [_parameter_for(trained, dense)], "name": trained.name, "lr": rate}
            for trained, rate in zip(tables, rates, strict=True)
        ]
        super().__init__(groups, defaults)
        self._tables, self._first_rates, self._dense = tables, rates, dense
        self._first_table_group = 0 if dense is None else len(dense.param_groups)
        self._start_afresh(module.parameters())
        self._claim_tables()

    def _start_afresh(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        """Set what a copy does not inherit."""
        self._watch = DenseWatch(parameters)
        self._members: list[tuple[Trained, list[Gradient], StandIn | None]] = []
        self._warned: set[str] = set()

    def _claim_tables(self) -> list[tuple[Trained, list[Gradient], StandIn | None]]:
        """Return each table with its gradients and stand-in, which learn that they are stepped."""
        if not self._members:
            self._members = [(t, t.gradients(), t.stand_in()) for t in self._tables]
            self._without_stand_in = [m for t in self._tables for m in t.modules_without_stand_in()]
            for module in self._without_stand_in:
                module._watch = self._watch
            for _, gradients, _ in self._members:
                for gradient in gradients:
                    gradient.has_stepper = True
        return self._members

    # The groups and the state of `dense` stay its own, so that either optimizer can be changed.
    @property
    def param_groups(self) -> list[Group]:
        """The groups of `dense`, then one for each table, then any that were added later."""
        if self._dense is None:
            return self._table_groups
        dense, first = self._dense.param_groups, self._first_table_group
        return [*dense[:first], *self._table_groups, *dense[first:]]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        if self._dense is None:
            self._table_groups = groups
        else:
            first, stop = self._first_table_group, self._first_table_group + len(self._tables)
            self._table_groups = groups[first:stop]
            self._dense.param_groups = [*groups[:first], *groups[stop:]]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If true, GradScaler leaves unscaling to `step`, which can refuse it or avoid a repeat."""
        self._claim_tables()
        return self._dense is None or bool(self._without_stand_in)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters to `dense`."""
        if self._dense is not None:
            self._dense.add_param_group(param_group)
        elif hasattr(self, "_tables"):
            raise FastembError(
                "this optimizer steps only the tables of its model; "
                "give dense parameters to one of torch.optim's, and pass that as dense="
            )
        else:
            super().add_param_group(param_group)

    @outside_graphs
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the tables' pending gradients, and reset those of `dense`."""
        for _, gradients, _ in self._claim_tables():
            for gradient in gradients:
                gradient.clear()
        self._watch.forget()
        if self._dense is not None:
            self._dense.zero_grad(set_to_none)

    @outside_graphs
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step the tables, which uses up their gradients, and then `dense`.

        If a table refuses its step, nothing changes.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with profiler_range("fastemb.step"):
            steps = self._plan()
            if hasattr(self, "grad_scale") and not self._unscale():
                return loss
            step_tables(steps)
        if self._dense is not None:
            self._check_schedule()
            self._dense.step()
        for step in steps:
            if step.stand_in is not None:
                step.stand_in.stamp()
                step.stand_in.gradient.awaits_zero_grad = True
        return loss

    def _plan(self) -> list[TableStep]:
        steps = []
        members = zip(self._claim_tables(), self._first_rates, self._table_groups, strict=True)
        for (trained, gradients, stand_in), first_rate, group in members:
            if stand_in is not None:
                self._settle(stand_in)
            if _is_due(trained, gradients, stand_in):
                rate = group["lr"]
                if not (type(rate) is float and rate == first_rate):
                    rate = check_real(f"the lr of the table {trained.name!r}", rate, low=0)
                rate = None if rate == first_rate else rate
                steps.append(TableStep(trained, gradients, stand_in, rate))
            else:
                for gradient in gradients:
                    gradient.mark_stepped()
        if any(module._requires_grad for module in self._without_stand_in):
            self._watch.before_step()
        return steps

    def _settle(self, stand_in: StandIn) -> None:
        stand_in.gradient.settle()
        if stand_in.took_part_in_loss():
            self._warn_once(
                "the loss has a term in a table's stand-in, such as a penalty on all parameters, "
                "which does not reach its rows. Penalize the module's output, or give the table's "
                "optimizer a weight_decay_factor"
            )

    def _unscale(self) -> bool:
        """Do a GradScaler's part, and say whether the step goes ahead."""
        if self._without_stand_in:
            raise FastembError(
                "GradScaler can unscale a table's gradients only if its module has "
                "as_parameter=True; bfloat16 needs no scaler"
            )
        scale = self.grad_scale  # type: ignore[attr-defined]
        if self.found_inf:  # type: ignore[attr-defined]
            return False
        for *_, stand_in in self._members:
            assert stand_in is not None
            # Another optimizer that holds the stand-in may have been unscaled too.
            factors = stand_in.gradient.factors
            if scale is None and len(factors) > 1 and math.isclose(*factors[:2], rel_tol=1e-6):
                raise FastembError(
                    "a table's gradient was unscaled twice, since two optimizers hold its "
                    "stand-in; use the one fastemb.torch.Optimizer(model, dense=your_optimizer)"
                )
            if scale is not None and not any(abs(f * float(scale) - 1) < 1e-6 for f in factors):
                stand_in.gradient.scale(1 / float(scale))
        return True

    def _check_schedule(self) -> None:
        assert self._dense is not None
        group = self._table_groups[0]
        if "initial_lr" in self._dense.param_groups[0] and "initial_lr" not in group:
            self._warn_once(
                "a scheduler drives dense but not the tables; make it on the fastemb optimizer"
            )
        if "max_momentum" in group:
            rules = [trained.table.optimizer for trained in self._tables]
            if any(hasattr(rule, "momentum") or hasattr(rule, "beta1") for rule in rules):
                self._warn_once(
                    "a scheduler cannot cycle a table's momentum; pass cycle_momentum=False"
                )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        names = "defaults", "_table_groups", "_tables", "_first_rates", "_first_table_group"
        return {name: getattr(self, name) for name in (*names, "_dense")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Torch also calls this at the end of `load_state_dict`, with the groups and the state."""
        rest = {name: state[name] for name in state if name not in ("param_groups", "state")}
        if "_tables" in state:
            rest = {"_dense": None, "_first_table_group": 0} | rest  # older pickles lack these
            self._start_afresh([])
        super().__setstate__(rest)
        if "param_groups" in state:
            self.param_groups = state["param_groups"]
            if self._dense is not None:
                own = {"state": state["state"], "param_groups": self._dense.param_groups}
                self._dense.__setstate__(own)

    @property
    def state(self) -> Any:
        """The state of `dense`. That of the tables is in the model."""
        return defaultdict(dict) if self._dense is None else self._dense.state

    @state.setter
    def state(self, state: Any) -> None:
        if self._dense is not None:
            self._dense.state = state


def _is_due(trained: Trained, gradients: list[Gradient], stand_in: StandIn | None) -> bool:
    first = gradients[0]
    if first.is_local and trained.table.optimizer is None:
        return False
    if stand_in is not None and not all(map(Gradient.is_empty, gradients)):
        return True
    # Like a weight, a table with a stand-in and no gradient sits the step out. A handle cannot,
    # since other trainers may be waiting for it.
    return not trained.is_frozen() and (stand_in is None or not first.is_local)


def _parameter_for(trained: Trained, dense: torch.optim.Optimizer | None) -> torch.Tensor:
    """Torch wants a tensor in each group, and its tools would scale one that is in two twice."""
    stand_in, groups = trained.stand_in(), [] if dense is None else dense.param_groups
    if stand_in is None or any(p is stand_in for group in groups for p in group["params"]):
        return torch.empty(0, device="cpu")
    return stand_in


def _check_dense(dense: Any) -> None:
    if dense is None:
        return
    if not isinstance(dense, torch.optim.Optimizer) or isinstance(dense, Optimizer):
        raise TypeError(
            "dense must be a built torch optimizer, such as torch.optim.Adam(model.parameters()); "
            f"got {dense!r}"
        )
    closure = inspect.signature(dense.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"dense cannot be {type(dense).__name__}, which evaluates the model many times a step"
        )
