"""What to write in place of a name that PyTorch has and exactgrad lacks."""

_FLOAT32 = "a tensor is always float32; keep ids and masks in lists or numpy arrays"
_DEVICE = "a tensor has no device; choose where to compute with eg.use_backend"
_BRIDGE = "PyTorch's own gives the same bits everywhere under exactgrad.torch"

# By where the name was looked for. A tensor's methods and the top level share `_FUNCTIONS`.
_FUNCTIONS = {
    "amax": "use x.max(dim)",
    "amin": "use x.min(dim)",
    "clamp_min": "use x.clamp(min=...)",
    "clamp_max": "use x.clamp(max=...)",
    "concatenate hstack vstack": "use eg.cat(tensors, dim)",
    "diag diagonal": "use eg.einsum('ii->i', x), or eg.eye(n) * v to build one",
    "trace": "use eg.einsum('ii', x)",
    "tensordot inner": "use eg.einsum",
    "mv": "use w @ x",
    "flip": "use x[::-1]",
    "gather take_along_dim": "index with arrays, as in x[np.arange(len(x)), ids]",
    "index_select": "use x[ids]",
    "masked_select": "use x[mask]",
    "scatter scatter_add": "use x.index_copy or x.index_add",
    "narrow select": "use a slice",
    "unbind": "use tuple(x)",
    "repeat tile": "use x.expand(...) or eg.cat([x] * n, dim)",
    "repeat_interleave": "use x[np.repeat(np.arange(len(x)), n)]",
    "swapaxes movedim": "use x.transpose(a, b) or x.permute(...)",
    "rsqrt": "use 1 / x.sqrt()",
    "reciprocal": "use 1 / x",
    "square": "use x * x",
    "tan": "use x.sin() / x.cos()",
    "log2 log10": "use x.log() / eg.log(base)",
    "logaddexp": "use eg.stack([a, b]).logsumexp(0)",
    "sign": "use eg.where(x > 0, 1, eg.where(x < 0, -1, 0))",
    "eq ne lt le gt ge": "use the operator, which gives a numpy array of booleans",
    "any all nonzero count_nonzero": "a comparison gives a numpy array, as in (x > 0).any()",
    "isinf isfinite": "use abs(x) == float('inf')",
    "isclose": "use eg.allclose",
    "round floor ceil unique": "use numpy on x.numpy()",
    "prod cumprod median det inverse svd multinomial": _BRIDGE,
    "long int bool double half bfloat16 type dtype": _FLOAT32,
    "to cuda device": _DEVICE,
}
_ADVICE = {
    "Tensor": {
        **_FUNCTIONS,
        "data": "use x.detach(); update a parameter inside `with eg.no_grad():`",
        "values indices": "max(dim) and min(dim) give the values; argmax and argmin the indices",
        "grad_fn": "use x.is_leaf and x.requires_grad",
        "zero_": "to clear a gradient, set x.grad = None",
        "fill_ normal_ uniform_": "use x.copy_(values)",
        "view_as reshape_as": "use x.reshape(other.shape)",
        "expand_as": "use x.expand(other.shape)",
        "mT": "use x.T",
        "nelement": "use x.numel()",
        "new_zeros new_ones": "use eg.zeros or eg.ones",
    },
    "exactgrad": {
        **_FUNCTIONS,
        "from_numpy as_tensor FloatTensor": "use eg.tensor",
        "empty empty_like": "use eg.zeros or eg.zeros_like",
        "normal": "use mean + std * eg.randn(...)",
        "bernoulli": "use eg.rand_like(p) < p",
        "Generator": "use eg.random.Generator(seed)",
        "float float32 float64 float16 int32 int64 LongTensor": _FLOAT32,
        "inference_mode set_grad_enabled": "use eg.no_grad()",
        "linalg": "use eg.norm; for the rest, " + _BRIDGE,
        "func vmap": "use eg.autograd",
        "save load": "pickle a state_dict()",
        "pi inf nan e": "use the one in Python's math",
        "layer_norm": "use eg.layernorm",
        "dropout batch_norm": "it is in eg.nn.functional",
    },
    "exactgrad.nn": {
        "init": "use weight.copy_(eg.randn_like(weight) * std)",
        "MultiheadAttention TransformerEncoderLayer": "use nn.CausalSelfAttention or eg.attention",
        "ModuleDict ParameterList ParameterDict": "assign them as attributes of an nn.Module",
        "Conv1d": "use nn.Conv2d on x.unsqueeze(-2)",
        "AdaptiveAvgPool2d": "use x.mean((-2, -1))",
        "RNN LSTM GRU GroupNorm ConvTranspose2d HuberLoss SmoothL1Loss KLDivLoss": _BRIDGE,
    },
    "exactgrad.nn.functional": {
        "scaled_dot_product_attention": "use eg.attention(q, k, v, causal=False)",
        "layer_norm": "use eg.layernorm(x) * weight + bias",
        "rms_norm": "use eg.rmsnorm(x) * weight",
        "embedding": "use eg.embedding(weight, ids)",
        "normalize": "use x / x.norm(dim=1, keepdim=True)",
        "logsigmoid": "use -eg.softplus(-x)",
        "pad": "use eg.cat with eg.zeros",
        "elu huber_loss smooth_l1_loss kl_div interpolate conv1d": _BRIDGE,
    },
    "exactgrad.optim": {
        "lr_scheduler": "use optim.WarmupCosine, or set each param_groups[i]['lr']",
        "RMSprop Adagrad Adadelta NAdam RAdam LBFGS": "use SGD, Adam or AdamW; or " + _BRIDGE,
    },
    "exactgrad.autograd": {
        "Function": "define it with @eg.operation",
        "gradcheck": "use eg.gradcheck",
        "Variable": "use eg.tensor(data, requires_grad=True)",
        "backward": "use y.backward()",
    },
}
_SUGGESTIONS = {
    (owner, name): advice
    for owner, table in _ADVICE.items()
    for names, advice in table.items()
    for name in names.split()
}


def missing(owner: str, name: str) -> AttributeError:
    """The error for a name that `Tensor`, or the module called `owner`, does not have."""
    advice = _SUGGESTIONS.get((owner, name))
    if advice is None and owner == "Tensor" and name.endswith("_") and not name.startswith("_"):
        advice = f"a tensor is never changed in place, so write x = x.{name[:-1]}(...)"
    what = "'Tensor' object" if owner == "Tensor" else f"module {owner!r}"
    return AttributeError(f"{what} has no attribute {name!r}" + (f": {advice}" if advice else ""))
