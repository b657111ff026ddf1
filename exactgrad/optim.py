"""Optimizers, gradient clipping and a learning-rate schedule. docs/numerics.md has the arithmetic.

Every hyperparameter is rounded to binary32 once, and scalars are computed by the soft-float.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

from exactgrad import softfloat as sf
from exactgrad.arith.reductions import joint_norm
from exactgrad.backends.arrays import Array
from exactgrad.backends.backend import Backend
from exactgrad.backends.formula import Number, Scalar, select, sqrt
from exactgrad.backends.selection import current_backend
from exactgrad.errors import ArgumentError, ArgumentTypeError, ShapeError
from exactgrad.hyperparameters import non_negative_bits, real_bits
from exactgrad.shapes import whole_number
from exactgrad.softfloat.formats import ONE
from exactgrad.suggestions import missing
from exactgrad.tensors import Tensor, array_of, as_tensor, node_of, wrap

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "WarmupCosine", "clip_grad_norm_"]

Group: TypeAlias = dict[str, Any]
# Tensors, (name, tensor) pairs, or groups: dictionaries of "params" and hyperparameters.
Parameters: TypeAlias = Iterable[Any]

_HALF, _PI = sf.parse("0.5"), sf.parse("3.141592653589793")


def _constants(be: Backend, *patterns: int) -> list[Array]:
    return [be.constant(sf.to_float(bits)) for bits in patterns]


def _with_gradients(be: Backend, tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, Array]]:
    for tensor in tensors:
        if (gradient := tensor.grad) is not None:
            yield tensor, array_of(gradient, be)


class Optimizer:
    """Keeps the groups and their state. A subclass checks a group and updates its parameters."""

    def __init__(self, params: Parameters, defaults: Mapping[str, Any]) -> None:
        self.defaults = dict(defaults)
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Any]] = {}
        self._given_names: dict[Tensor, str | None] = {}
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            kind = type(params).__name__
            raise ArgumentTypeError(f"an optimizer needs a list of parameters, not one {kind}")
        entries = list(params)
        if not entries:
            raise ArgumentError("the optimizer got no parameters")
        for group in entries if isinstance(entries[0], Mapping) else [{"params": entries}]:
            self.add_param_group(group)

    def _scalars(self, group: Group) -> tuple[int, ...]:
        """The group's hyperparameters as bits, checked. Users may change them between steps."""
        raise NotImplementedError

    def _update(self, be: Backend, group: Group) -> None:
        raise NotImplementedError

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise ArgumentTypeError("a parameter group is a dictionary with the key 'params'")
        group, entries = {**self.defaults, **param_group}, param_group["params"]
        self._scalars(group)
        names: dict[Tensor, str | None] = {}
        for entry in [entries] if isinstance(entries, Tensor) else _ordered(entries):
            name, tensor = entry if isinstance(entry, tuple) and len(entry) == 2 else (None, entry)
            if not isinstance(tensor, Tensor) or not tensor.is_leaf:
                raise ArgumentTypeError("an optimizer's parameters must be leaf tensors")
            if tensor in names or tensor in self._given_names:
                raise ArgumentError(f"a parameter of shape {tensor.shape} is listed twice")
            names[tensor] = name
        self._given_names.update(names)
        self.param_groups.append({**group, "params": list(names)})

    def zero_grad(self) -> None:
        for tensor in self._given_names:
            tensor.grad = None

    def step(self) -> None:
        """Update every parameter that has a gradient."""
        be = current_backend()
        for group in self.param_groups:
            self._scalars(group)  # a bad later group must not leave a step half taken
        for group in self.param_groups:
            self._update(be, group)

    def named_state(self) -> dict[str, Tensor]:
        """The state's tensors as "PARAMETER.KEY". Parameters without unique names are numbered."""
        names = [given or _own_name(tensor) for tensor, given in self._given_names.items()]
        if not all(names) or len(set(names)) < len(names):
            names = [str(number) for number in range(len(names))]
        return {
            f"{name}.{key}": value
            for name, tensor in zip(names, self._given_names, strict=True)
            for key, value in self.state.get(tensor, {}).items()
            if isinstance(value, Tensor)
        }

    def state_dict(self) -> dict[str, Any]:
        """A copy in PyTorch's layout, with parameters numbered through the groups."""
        numbers = {tensor: number for number, tensor in enumerate(self._given_names)}
        return {
            "state": {numbers[tensor]: dict(state) for tensor, state in self.state.items()},
            "param_groups": [
                {**group, "params": [numbers[tensor] for tensor in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a saved state whole, or raise and change nothing."""
        tensors = dict(enumerate(self._given_names))
        try:
            groups = [dict(group) for group in state_dict["param_groups"]]
            sizes = [len(group["params"]) for group in groups]
            for group in groups:
                self._scalars(group)
            saved = [(tensors[int(n)], entry) for n, entry in state_dict["state"].items()]
            state = {tensor: self._restored(tensor, entry) for tensor, entry in saved}
        except KeyError as error:
            raise ArgumentError(f"the state does not fit this optimizer at {error}") from None
        if sizes != (own_sizes := [len(group["params"]) for group in self.param_groups]):
            raise ArgumentError(f"the state has groups of {sizes} parameters, not {own_sizes}")
        self.state = state
        for own, group in zip(self.param_groups, groups, strict=True):
            own.update(group, params=own["params"])

    def _restored(self, tensor: Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
        raise NotImplementedError


def _ordered(entries: Any) -> Any:
    if isinstance(entries, set | frozenset):
        raise ArgumentTypeError("give the parameters as a list: a set's order varies between runs")
    return entries


def _own_name(tensor: Tensor) -> str:
    node = node_of(tensor)
    return str(node.label or "") if node else ""


def _shaped_like(tensor: Tensor, values: Any) -> Tensor:
    result = as_tensor(values).detach()
    if result.shape != tensor.shape:
        raise ShapeError(f"state of shape {result.shape} does not fit a parameter {tensor.shape}")
    return result


def _decayed(g: Scalar, p: Scalar, decay: Scalar) -> Scalar:
    return select(decay == 0, g, g + decay * p)  # no 0 · ∞


def _descend(p: Scalar, g: Scalar, lr: Scalar, decay: Scalar) -> Scalar:
    return p - lr * _decayed(g, p, decay)


def _descend_with_momentum(
    p: Scalar, g: Scalar, velocity: Scalar, lr: Scalar, decay: Scalar, momentum: Scalar
) -> tuple[Scalar, Scalar]:
    velocity = momentum * velocity + _decayed(g, p, decay)
    return p - lr * velocity, velocity


class SGD(Optimizer):
    def __init__(
        self,
        params: Parameters,
        lr: Number = 1e-3,
        momentum: Number = 0,
        *,
        weight_decay: Number = 0,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(_ordered(params), defaults)

    def _scalars(self, group: Group) -> tuple[int, ...]:
        keys = ("lr", "weight_decay", "momentum")
        return tuple(non_negative_bits(group[key], key) for key in keys)

    def _update(self, be: Backend, group: Group) -> None:
        patterns = self._scalars(group)
        lr, decay, momentum = _constants(be, *patterns)
        for tensor, g in _with_gradients(be, group["params"]):
            p = array_of(tensor, be)
            if sf.eq(patterns[-1], 0):
                p = be.map(_descend, p, g, lr, decay)
            else:
                state = self.state.get(tensor)
                velocity = array_of(state["momentum_buffer"], be) if state else be.zero
                p, velocity = be.map(_descend_with_momentum, p, g, velocity, lr, decay, momentum)
                self.state[tensor] = {"momentum_buffer": wrap(velocity)}
            tensor.copy_(wrap(p))

    def _restored(self, tensor: Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
        return {"momentum_buffer": _shaped_like(tensor, entry["momentum_buffer"])}


def _adamw(
    p: Scalar, g: Scalar, m: Scalar, v: Scalar, *scalars: Scalar
) -> tuple[Scalar, Scalar, Scalar]:
    beta1, rest1, beta2, rest2, eps, kept, step_size, root = scalars
    m = beta1 * m + rest1 * g
    v = beta2 * v + rest2 * (g * g)
    return p * kept - step_size * (m / (sqrt(v) / root + eps)), m, v


@lru_cache(maxsize=16)
def _bias_correction(beta: int, step: int) -> int:
    return sf.sub(ONE, sf.pow(beta, sf.from_number(step)))


class Adam(Optimizer):
    """The weight decay is added to the gradient."""

    _decouples = False

    def __init__(
        self,
        params: Parameters,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(_ordered(params), defaults)

    def _scalars(self, group: Group) -> tuple[int, ...]:
        betas = group["betas"]
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise ArgumentTypeError(f"betas must be a pair of numbers, not {betas!r}")
        patterns = [non_negative_bits(beta, "a beta") for beta in betas]
        if not all(sf.lt(beta, ONE) for beta in patterns):
            raise ArgumentError(f"both betas must be below 1 in binary32, not {betas}")
        keys = ("lr", "eps", "weight_decay")
        return (*patterns, *(non_negative_bits(group[key], key) for key in keys))

    def _update(self, be: Backend, group: Group) -> None:
        # Parameters that went without a gradient at times have taken fewer steps.
        scalars_by_step: dict[int, list[Array]] = {}
        for tensor, g in _with_gradients(be, group["params"]):
            if not self._decouples:
                g = be.map(_decayed, g, array_of(tensor, be), group["weight_decay"])
            step, m, v = 1, be.zero, be.zero
            if state := self.state.get(tensor):
                step = state["step"] + 1
                m, v = array_of(state["exp_avg"], be), array_of(state["exp_avg_sq"], be)
            if step not in scalars_by_step:
                scalars_by_step[step] = _constants(be, *self._step_scalars(group, step))
            p, m, v = be.map(_adamw, array_of(tensor, be), g, m, v, *scalars_by_step[step])
            self.state[tensor] = {"step": step, "exp_avg": wrap(m), "exp_avg_sq": wrap(v)}
            tensor.copy_(wrap(p))

    def _step_scalars(self, group: Group, step: int) -> Sequence[int]:
        beta1, beta2, lr, eps, decay = self._scalars(group)
        kept = sf.sub(ONE, sf.mul(lr, decay)) if self._decouples else ONE
        step_size = sf.div(lr, _bias_correction(beta1, step))
        root = sf.sqrt(_bias_correction(beta2, step))
        return beta1, sf.sub(ONE, beta1), beta2, sf.sub(ONE, beta2), eps, kept, step_size, root

    def _restored(self, tensor: Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
        moments = {key: _shaped_like(tensor, entry[key]) for key in ("exp_avg", "exp_avg_sq")}
        return {"step": whole_number(entry["step"], "the step", 0), **moments}


class AdamW(Adam):
    """The weight decay shrinks the parameter itself."""

    _decouples = True

    def __init__(
        self,
        params: Parameters,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 1e-2,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay)


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: Number) -> Tensor:
    """Scale the gradients down so that their joint 2-norm is at most `max_norm`.

    Returns the norm from before.
    """
    limit = real_bits(max_norm, "max_norm")
    if not sf.le(0, limit):
        raise ArgumentError(f"max_norm must be at least 0, not {max_norm}")
    be = current_backend()
    tensors = [parameters] if isinstance(parameters, Tensor) else _ordered(parameters)
    gradients = dict(_with_gradients(be, tensors))
    if not gradients:
        return wrap(be.zero)
    norm = wrap(joint_norm(be, list(gradients.values())))
    factor = sf.div(limit, sf.add(int(norm.bits()), sf.from_number(1e-6)))
    if not sf.le(ONE, factor):  # also when it is NaN
        (scale,) = _constants(be, factor)
        for tensor, g in gradients.items():
            tensor.grad = wrap(be.map(lambda g, scale: g * scale, g, scale))
    return norm


class WarmupCosine:
    """Raises each group's rate linearly to the one it has now, then lowers it along a cosine.

    Call `step()` after each of the optimizer's. From `total_steps` on, the rate stays at
    `final_ratio` times its peak.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_steps: int, total_steps: int, final_ratio: Number = 0
    ) -> None:
        self.optimizer = optimizer
        self.warmup_steps = whole_number(warmup_steps, "warmup_steps", 0)
        self.total_steps = whole_number(total_steps, "total_steps", 1)
        self._final_ratio = non_negative_bits(final_ratio, "final_ratio")
        self._go_to(0)

    def step(self) -> None:
        self._go_to(self.steps_taken + 1)

    def get_last_lr(self) -> list[float]:
        """Each group's rate for the coming step: a binary32 value, held exactly."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, int]:
        return {"steps_taken": self.steps_taken}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self._go_to(whole_number(state_dict.get("steps_taken"), "steps_taken", 0))

    def _go_to(self, step: int) -> None:
        self.steps_taken = step
        factor = self._factor(step)
        for group in self.optimizer.param_groups:
            peak = non_negative_bits(group.setdefault("initial_lr", group["lr"]), "lr")
            group["lr"] = sf.to_float(sf.mul(peak, factor))

    def _factor(self, step: int) -> int:
        if step < self.warmup_steps:
            return _ratio(step + 1, self.warmup_steps)
        if step >= self.total_steps:
            return self._final_ratio
        progress = _ratio(step - self.warmup_steps, self.total_steps - self.warmup_steps)
        height = sf.mul(_HALF, sf.add(ONE, sf.cos(sf.mul(_PI, progress))))
        return sf.add(self._final_ratio, sf.mul(sf.sub(ONE, self._final_ratio), height))


def _ratio(numerator: int, denominator: int) -> int:
    return sf.div(sf.from_number(numerator), sf.from_number(denominator))


if not TYPE_CHECKING:

    def __getattr__(name):
        raise missing(__name__, name)
