"""One step of each fused optimizer. Its results are the operands that it changes."""

from functools import partial

import torch

from support.bridge_pins.case import Cases, Floats, aten, positive

cases = Cases()
add = partial(cases.add, backward=False)
VALUES, SQUARES = [Floats(500), Floats(7, 9)], [positive(500), positive(7, 9)]
# Large, so that the last bit of an update reaches the parameter.
RATES = {"default": 0.7, "tensor_lr": positive(low=-1, high=0)}


def adam(operator, *tensors, **options):
    steps = [torch.tensor(1.0), torch.tensor(37.0)]
    operator(*tensors, steps, beta1=0.9, beta2=0.99, eps=1e-3, **options)


for overload, lr in RATES.items():
    for name in ("_fused_adam_", "_fused_adamw_"):
        step = partial(adam, getattr(getattr(aten, name), overload))
        for label, changes in {
            "plain": {},
            "weight_decay": {"weight_decay": 0.3},
            "amsgrad": {"amsgrad": True},
            "maximize": {"maximize": True, "weight_decay": 0.3},
        }.items():
            options = {"weight_decay": 0.0, "amsgrad": False, "maximize": False} | changes
            tensors = VALUES, VALUES, VALUES, SQUARES, SQUARES if options["amsgrad"] else []
            add(f"{name}.{overload} {label}", step, *tensors, lr=lr, **options)
    for label, changes in {
        "plain": {"momentum": 0.0},
        "first step": {"is_first_step": True},
        "dampening": {"dampening": 0.3},
        "nesterov": {"nesterov": True, "weight_decay": 0.3},
        "maximize": {"maximize": True, "weight_decay": 0.3},
    }.items():
        flags = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
        options = {"weight_decay": 0.0, "momentum": 0.9, "dampening": 0.0} | flags | changes
        tensors = VALUES, VALUES, VALUES if options["momentum"] else []
        add(label, getattr(aten._fused_sgd_, overload), *tensors, lr=lr, **options)
