"""The TPU's optimizer settings: mutable, always valid, and translated to ``fastemb.optim``."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from fastemb import optim
from fastemb._checks import check_real

_CORE_NAMES = {
    "initial_accumulator_value": "initial_accumulator",
    "l1_regularization_strength": "l1",
    "l2_regularization_strength": "l2",
    "use_nesterov": "nesterov",
}


@dataclass(kw_only=True)
class OptimizationParameters:
    """Settings that every TPU optimizer has.

    Each assignment is checked together with the other settings; a refused one changes nothing.
    """

    _core: ClassVar[type[optim.Optimizer]]
    _positive: ClassVar[tuple[str, ...]] = ()  # where TensorFlow is stricter than the core

    weight_decay_factor: float | None = None
    multiply_weight_decay_factor_by_learning_rate: bool | None = None
    clip_gradient_min: float | None = None
    clip_gradient_max: float | None = None

    def __post_init__(self) -> None:
        self.__dict__["_optimizer"] = self._translate({})

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}")
        if getattr(value, "shape", None) == () and hasattr(value, "item"):
            value = value.item()  # an array could change later, unseen by the optimizer
        if "_optimizer" in self.__dict__:  # absent while __init__ is still filling the fields
            self.__dict__["_optimizer"] = self._translate({name: value})
        self.__dict__[name] = value

    def to_optimizer(self) -> optim.Optimizer:
        """The ``fastemb.optim`` optimizer that the current settings stand for."""
        return self.__dict__["_optimizer"]

    def _translate(self, changes: dict[str, Any]) -> optim.Optimizer:
        settings = {each.name: getattr(self, each.name) for each in fields(self)} | changes
        # The core's errors would call these by its own, shorter names.
        for name in settings.keys() & _CORE_NAMES.keys() - {"use_nesterov"}:
            check_real(name, settings[name], low=0)
        for name in self._positive:
            check_real(name, settings[name], above=0)
        if settings["multiply_weight_decay_factor_by_learning_rate"] is None:
            settings["multiply_weight_decay_factor_by_learning_rate"] = False
        self._adjust(settings)
        return self._core(**{_CORE_NAMES.get(name, name): settings[name] for name in settings})

    def _adjust(self, settings: dict[str, Any]) -> None:
        """Edit ``settings`` where the TPU's rule differs from the core's default."""


@dataclass
class StochasticGradientDescentParameters(OptimizationParameters):
    """SGD. Repeated ids are summed first only if gradients are clipped, or if asked for.

    Parameters
    ----------
    learning_rate : float
        As in `fastemb.optim.SGD`.
    use_gradient_accumulation : bool
    clip_weight_min, clip_weight_max, clip_gradient_min, clip_gradient_max : float or None
    weight_decay_factor : float or None
    multiply_weight_decay_factor_by_learning_rate : bool or None
        All as in `fastemb.optim.Optimizer`.

    Examples
    --------
    >>> StochasticGradientDescentParameters(0.1).to_optimizer().use_gradient_accumulation
    False
    """

    _core = optim.SGD

    learning_rate: float
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None
    use_gradient_accumulation: bool | None = field(default=None, kw_only=True)

    def _adjust(self, settings: dict[str, Any]) -> None:
        if settings["use_gradient_accumulation"] is None:
            limits = settings["clip_gradient_min"], settings["clip_gradient_max"]
            settings["use_gradient_accumulation"] = any(limit is not None for limit in limits)


@dataclass
class AdagradParameters(OptimizationParameters):
    """Adagrad, which on the TPU has no epsilon.

    Parameters
    ----------
    learning_rate, initial_accumulator : float
        As in `fastemb.optim.Adagrad`.
    use_gradient_accumulation : bool
    clip_weight_min, clip_weight_max, clip_gradient_min, clip_gradient_max : float or None
    weight_decay_factor : float or None
    multiply_weight_decay_factor_by_learning_rate : bool or None
        All as in `fastemb.optim.Optimizer`.

    Examples
    --------
    >>> parameters = AdagradParameters(0.1)
    >>> parameters.learning_rate = 0.05
    >>> optimizer = parameters.to_optimizer()
    >>> optimizer.learning_rate, optimizer.epsilon
    (0.05, 0.0)
    """

    _core = optim.Adagrad
    _positive = ("initial_accumulator",)

    learning_rate: float
    initial_accumulator: float = 0.1
    use_gradient_accumulation: bool = True
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None

    def _adjust(self, settings: dict[str, Any]) -> None:
        settings["epsilon"] = 0.0


@dataclass
class AdamParameters(OptimizationParameters):
    """Adam, which on the TPU has no bias correction.

    Parameters
    ----------
    learning_rate, beta1, beta2, epsilon : float
    lazy_adam, sum_inside_sqrt : bool
        As in `fastemb.optim.Adam`.
    use_gradient_accumulation : bool
    clip_weight_min, clip_weight_max, clip_gradient_min, clip_gradient_max : float or None
    weight_decay_factor : float or None
    multiply_weight_decay_factor_by_learning_rate : bool or None
        All as in `fastemb.optim.Optimizer`.

    Examples
    --------
    >>> AdamParameters(0.001).to_optimizer().bias_correction
    False
    """

    _core = optim.Adam
    _positive = ("epsilon",)

    learning_rate: float
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    lazy_adam: bool = True
    sum_inside_sqrt: bool = True
    use_gradient_accumulation: bool = True
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None

    def _adjust(self, settings: dict[str, Any]) -> None:
        settings["bias_correction"] = False


@dataclass
class FtrlParameters(OptimizationParameters):
    """FTRL. ``allow_zero_accumulator`` has no effect: a zero accumulator is always safe here.

    Parameters
    ----------
    learning_rate, learning_rate_power, beta : float
    multiply_linear_by_learning_rate : bool
        As in `fastemb.optim.FTRL`.
    initial_accumulator_value : float
        Its ``initial_accumulator``.
    l1_regularization_strength, l2_regularization_strength : float
        Its ``l1`` and ``l2``.
    allow_zero_accumulator : bool
        Accepted and not used.
    use_gradient_accumulation : bool
    clip_weight_min, clip_weight_max, clip_gradient_min, clip_gradient_max : float or None
    weight_decay_factor : float or None
    multiply_weight_decay_factor_by_learning_rate : bool or None
        All as in `fastemb.optim.Optimizer`.

    Examples
    --------
    >>> FtrlParameters(0.1, l1_regularization_strength=0.5).to_optimizer().l1
    0.5
    """

    _core = optim.FTRL

    learning_rate: float
    learning_rate_power: float = -0.5
    initial_accumulator_value: float = 0.1
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    use_gradient_accumulation: bool = True
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None
    multiply_linear_by_learning_rate: bool = field(default=False, kw_only=True)
    beta: float = field(default=0.0, kw_only=True)
    allow_zero_accumulator: bool = field(default=False, kw_only=True)

    def _adjust(self, settings: dict[str, Any]) -> None:
        del settings["allow_zero_accumulator"]


@dataclass
class MomentumParameters(OptimizationParameters):
    """SGD with momentum.

    Parameters
    ----------
    learning_rate, momentum : float
        As in `fastemb.optim.Momentum`.
    use_nesterov : bool
        Its ``nesterov``.
    use_gradient_accumulation : bool
    clip_weight_min, clip_weight_max, clip_gradient_min, clip_gradient_max : float or None
    weight_decay_factor : float or None
    multiply_weight_decay_factor_by_learning_rate : bool or None
        All as in `fastemb.optim.Optimizer`.

    Examples
    --------
    >>> MomentumParameters(0.1, 0.9, use_nesterov=True).to_optimizer().nesterov
    True
    """

    _core = optim.Momentum

    learning_rate: float
    momentum: float
    use_nesterov: bool = False
    use_gradient_accumulation: bool = True
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None


@dataclass
class RMSPropParameters(OptimizationParameters):
    """RMSProp, not centered. Its mean square starts at 0.

    Parameters
    ----------
    learning_rate, rho, momentum, epsilon : float
        As in `fastemb.optim.RMSProp`.
    use_gradient_accumulation : bool
    clip_weight_min, clip_weight_max, clip_gradient_min, clip_gradient_max : float or None
    weight_decay_factor : float or None
    multiply_weight_decay_factor_by_learning_rate : bool or None
        All as in `fastemb.optim.Optimizer`.

    Examples
    --------
    >>> RMSPropParameters(0.1, 0.9, 0.0, 1e-10).to_optimizer().rho
    0.9
    """

    _core = optim.RMSProp

    learning_rate: float
    rho: float
    momentum: float
    epsilon: float
    use_gradient_accumulation: bool = True
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None


@dataclass
class ProximalAdagradParameters(OptimizationParameters):
    """Adagrad followed by an L1 and L2 proximal step.

    Parameters
    ----------
    learning_rate, initial_accumulator : float
        As in `fastemb.optim.ProximalAdagrad`.
    l1_regularization_strength, l2_regularization_strength : float
        Its ``l1`` and ``l2``.
    use_gradient_accumulation : bool
    clip_weight_min, clip_weight_max, clip_gradient_min, clip_gradient_max : float or None
    weight_decay_factor : float or None
    multiply_weight_decay_factor_by_learning_rate : bool or None
        All as in `fastemb.optim.Optimizer`.

    Examples
    --------
    >>> ProximalAdagradParameters(0.1, l2_regularization_strength=0.5).to_optimizer().l2
    0.5
    """

    _core = optim.ProximalAdagrad

    learning_rate: float
    initial_accumulator: float = 0.1
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    use_gradient_accumulation: bool = True
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None


@dataclass
class ProximalYogiParameters(OptimizationParameters):
    """Yogi followed by an L1 and L2 proximal step.

    Parameters
    ----------
    learning_rate, beta1, beta2, epsilon : float
        As in `fastemb.optim.ProximalYogi`.
    l1_regularization_strength, l2_regularization_strength : float
        Its ``l1`` and ``l2``.
    initial_accumulator_value : float
        Its ``initial_accumulator``.
    use_gradient_accumulation : bool
    clip_weight_min, clip_weight_max, clip_gradient_min, clip_gradient_max : float or None
    weight_decay_factor : float or None
    multiply_weight_decay_factor_by_learning_rate : bool or None
        All as in `fastemb.optim.Optimizer`.

    Examples
    --------
    >>> ProximalYogiParameters().to_optimizer().learning_rate
    0.01
    """

    _core = optim.ProximalYogi
    _positive = ("epsilon",)

    learning_rate: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-3
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    initial_accumulator_value: float = 1e-6
    use_gradient_accumulation: bool = True
    clip_weight_min: float | None = None
    clip_weight_max: float | None = None
