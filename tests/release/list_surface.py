"""Prints surface.txt. Run it only with a released commit installed, never to make a test pass:

PYTHONPATH=tests RELEASE/bin/python -m release.list_surface > tests/release/surface.txt
"""

import inspect
from importlib import import_module
from importlib.metadata import metadata

import exactgrad as eg
from exactgrad.backends.host import HostKernels
from exactgrad.backends.kernels import Kernels
from exactgrad.recipes import BUNDLED
from exactgrad_cli.main import main
from release.surface import command_of, inputs_of, parameters_of, resolve

HEADER = f"""\
# What exactgrad {eg.__version__} documents, and so what may not move. list_surface.py wrote this
# from the release. Names, optional parameters at the end, options and choices may be added.
#
#   module:name(parameters)   importable from there, and callable so
#   <sample>.name             on an object that a user is handed: see samples() in surface.py
#   requires                  all that a subclass has to implement
#   exactgrad COMMAND #1      the first argument; values=-1 is any number, and 0 a flag"""

# Every name in the `__all__` of these is documented.
MODULES = "nn nn.utils optim random models foreign teach softfloat formula errors"
OTHER_NAMES = """
exactgrad:__version__ exactgrad:gradcheck exactgrad:nn exactgrad:optim exactgrad:random
exactgrad:models exactgrad:foreign exactgrad:teach exactgrad:softfloat exactgrad:formula
exactgrad.recipes.training:TextTraining exactgrad.recipes.training:TrainSettings
exactgrad.observers:observe exactgrad.observers:Observer exactgrad.tape:Node
exactgrad.tape:Gradient exactgrad.backends.backend:Backend exactgrad.backends.backend:observe_calls
exactgrad.backends.kernels:Kernels exactgrad.backends.host:HostKernels
exactgrad.backends.spans:Spans exactgrad.backends.program:Program exactgrad.backends.trace:trace
exactgrad.backends.settle:settle exactgrad_cli.main:main
"""
# Users are handed these, subclass them or name them as types; no page says how to construct one.
NOT_CONSTRUCTED = """
Tensor GradCheck Comparison Rounding Roundings Scalar Flags LanguageModel Optimizer Node Gradient
Backend Kernels HostKernels Program main default_generator
"""
PRIMITIVES = """
map scan sum dot matmul max argmax argsort scatter_add take put concat broadcast_to zeros constant
unit_roots
"""
OPERATORS = """
add radd sub rsub mul rmul truediv rtruediv neg abs lt le gt ge eq ne
"""
TENSOR_OPERATORS = "pow rpow matmul rmatmul iadd isub imul itruediv getitem len float"


def public(cls):
    return " ".join(name for name in vars(cls) if not name.startswith("_"))


def special(names):
    return "".join(f" __{name}__" for name in names.split())


MEMBERS = {
    "exactgrad:Tensor": public(eg.Tensor) + special(OPERATORS + TENSOR_OPERATORS),
    "exactgrad.nn:Module": "forward named_parameters parameters zero_grad train eval "
    "requires_grad_ state_dict load_state_dict __call__",
    "exactgrad.nn:ModuleList": "append __getitem__ __len__",
    "exactgrad.nn:Sequential": "append __getitem__ __len__",
    "exactgrad.optim:Optimizer": public(eg.optim.Optimizer),
    "exactgrad.optim:WarmupCosine": public(eg.optim.WarmupCosine),
    "exactgrad.random:Generator": "uniform normal integers",
    "exactgrad.models:LanguageModel": "forward last_logits loss",
    "exactgrad.foreign:LlamaBlock": "attention feed_forward __call__",
    "exactgrad.teach:Tape": "name dot save_html __enter__ _repr_html_",
    "exactgrad.teach:GradCheck": "__bool__",
    "exactgrad.teach:Comparison": "__bool__",
    "exactgrad.recipes.training:TextTraining": "steps sample",
    "exactgrad.observers:Observer": "starting forward seeded backward swept",
    "exactgrad.tape:Gradient": "add add_array",
    "exactgrad.backends.backend:Backend": PRIMITIVES,
    "exactgrad.backends.kernels:Kernels": public(Kernels),
}
CONFIG = "vocab_size max_position_embeddings eos_token_ids count_parameters"
SAMPLES = {
    "be": PRIMITIVES,
    "dx": "add add_array wanted",
    "call": "backend primitive arguments result",
    "check": "verdict ok max_ulp notes elements worst",
    "element": "name input index value verdict tape rule left right ulp",
    "comparison": "equal same_bits trials different median_ulp max_ulp edge_cases "
    "different_edge_cases one_sided counterexample",
    "counterexample": "inputs bits reals",
    "roundings": "is_cut __iter__ __len__ __getitem__",
    "rounding": "operation operands bits exact error op phase as_json",
    "exact": "value is_cut digits",
    "step": "loss",
    "generator": "seed stream position",
    "context": "rounding flags",
    "linear": "weight bias training",
    "optimizer": "param_groups",
    "model": "config",
    "llama_config": CONFIG + " rope_scaling mixer",
    "gpt2_config": CONFIG,
}


def described(name):
    found, last = resolve(name), name.replace(":", ".").rpartition(".")[2]
    is_error = inspect.isclass(found) and issubclass(found, Exception)
    is_operator = last.startswith("_") and last != "__call__"
    if not callable(found) or is_error or is_operator or last in NOT_CONSTRUCTED.split():
        return name
    parameters = str(inspect.Signature(parameters_of(name)))
    if inspect.isclass(found) and parameters == "(*args, **kwargs)":  # only Module.__new__'s
        parameters = "()"
    return name + parameters


def names():
    listed = [f"exactgrad:{name}" for name in eg.__all__]
    for module in (f"exactgrad.{name}" for name in MODULES.split()):
        found = import_module(module)
        exported = getattr(found, "__all__", None) or public(found).split()
        listed += [f"{module}:{name}" for name in exported]
    listed += OTHER_NAMES.split()
    homes = {}
    for name in listed:
        if inspect.isclass(found := resolve(name)):
            homes.setdefault(found, name)
    for name in listed:
        yield described(name)
        if not inspect.isclass(found := resolve(name)):
            continue
        bases = [homes[base] for base in found.__mro__[1:] if base in homes]
        if issubclass(found, Exception):
            builtin = [b for b in found.__mro__[:-3] if b.__module__ == "builtins"]
            bases += [f"builtins:{base.__name__}" for base in builtin]
        if bases:
            yield f"{name} extends {' '.join(bases)}"
        if issubclass(found, tuple):
            yield f"{name} unpacks {' '.join(found._fields)}"
        if found in (Kernels, HostKernels):
            yield f"{name} requires {' '.join(sorted(found.__abstractmethods__))}"
        yield from (described(f"{name}.{member}") for member in MEMBERS.get(name, "").split())
    yield from (f"exactgrad.softfloat:Flags.{f.name} = {f.value}" for f in eg.softfloat.Flags)
    yield "exactgrad:NUMERICS_VERSION"
    yield from (f"exactgrad.recipes:BUNDLED contains {name}" for name in BUNDLED)
    for sample, members in SAMPLES.items():
        yield from (described(f"<{sample}>.{member}") for member in members.split())


def commands():
    for words in [(), *((name,) for name in main.list_commands(None))]:
        for flag, facts in inputs_of(command_of(words)).items():
            written = ", ".join(f"{key}={value!r}" for key, value in facts.items())
            yield " ".join(["exactgrad", *words, flag, f"({written})"])


SECTIONS = {
    "names": names(),
    "names that need PyTorch": [described("exactgrad.torch:exact")],
    "commands": commands(),
    "environment": [f"EXACTGRAD_{name}" for name in ("BACKEND", "THREADS", "VECTOR", "CACHE_DIR")],
    "pytest": ["exactgrad_golden", "--regen-goldens"],
    "extras": metadata("exactgrad").get_all("Provides-Extra"),
}

if __name__ == "__main__":
    print(HEADER)
    for title, lines in SECTIONS.items():
        print(f"\n[{title}]", *lines, sep="\n")
