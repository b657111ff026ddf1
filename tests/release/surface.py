"""Reads surface.txt, and says how the installed package breaks a line of it."""

import ast
import inspect
import pkgutil
import re
from functools import cache
from pathlib import Path

import click

import exactgrad as eg
from exactgrad_cli.main import main

LISTING = Path(__file__).with_name("surface.txt")
P = inspect.Parameter
POSITIONAL = (P.POSITIONAL_ONLY, P.POSITIONAL_OR_KEYWORD)
BY_NAME = (P.POSITIONAL_OR_KEYWORD, P.KEYWORD_ONLY)
VARIADIC = (P.VAR_POSITIONAL, P.VAR_KEYWORD)


def section(title):
    """The lines under `[title]`, without comments."""
    text = LISTING.read_text("utf-8").split(f"\n[{title}]\n")[1].split("\n[")[0]
    return [line for line in text.splitlines() if line and not line.startswith("#")]


@cache
def samples():
    """Objects that a user is handed. Their classes may move, but their attributes may not."""
    from exactgrad.backends.backend import observe_calls
    from exactgrad.recipes.training import TextTraining, TrainSettings

    found, calls = {}, []

    @eg.operation
    def double(be, x):
        def backward(g, dx):
            found["dx"] = dx
            dx.add(lambda g: 2 * g, g)

        found["be"] = be
        return be.map(lambda x: 2 * x, x), backward

    with observe_calls(calls.append):
        double(eg.tensor(1, requires_grad=True)).backward()
    with eg.teach.roundings() as roundings:
        eg.tensor(0.1) * 3
    settings = TrainSettings(steps=1, width=4, layers=1, heads=2, hidden=3, context=4, batch=1)
    linear = eg.nn.Linear(1, 1, generator=eg.random.Generator(0))
    check, comparison = eg.gradcheck(eg.exp, 2), eg.teach.compare("a / 10", "a * 0.1", trials=50)
    llama = eg.models.LlamaConfig(4, 4, 2, 1, 2, 1)
    return found | {
        "call": calls[0],
        "check": check,
        "element": check.worst,
        "comparison": comparison,
        "counterexample": comparison.counterexample,
        "roundings": roundings,
        "rounding": roundings[0],
        "exact": roundings[0].exact,
        "step": next(iter(TextTraining(settings, b"any bytes at all").steps())),
        "generator": eg.random.Generator(0),
        "context": eg.softfloat.Context(),
        "linear": linear,
        "optimizer": eg.optim.SGD(linear.parameters()),
        "model": eg.models.Llama(llama, generator=eg.random.Generator(0)),
        "llama_config": llama,
        "gpt2_config": eg.models.GPT2Config(4, 4, 4, 1, 2),
    }


def resolve(name):
    """What `module:name`, `module:Class.name` or `<sample>.name` stands for."""
    if match := re.fullmatch(r"<(\w+)>\.(\w+)", name):
        return getattr(samples()[match[1]], match[2])
    found = pkgutil.resolve_name(name)
    if found is not None and found is getattr(object, name.rpartition(".")[2], None):
        raise AttributeError(f"{name} is only object's own")
    return found


class Source(str):
    """A default as it is written, so that 1, 1.0 and True differ."""

    __repr__ = str.__str__


def parameters_of(name):
    """A callable's parameters, with no `self` and no annotations."""
    found = resolve(name)
    parameters = list(inspect.signature(found).parameters.values())
    if inspect.isfunction(found) and "." in name.partition(":")[2]:
        parameters = parameters[1:]
    return [
        P(p.name, p.kind, default=P.empty if p.default is P.empty else Source(repr(p.default)))
        for p in parameters
    ]


def parse_parameters(text):
    a = ast.parse(f"def f{text}: pass").body[0].args
    kinds = [P.POSITIONAL_ONLY] * len(a.posonlyargs) + [P.POSITIONAL_OR_KEYWORD] * len(a.args)
    defaults = [None] * (len(kinds) - len(a.defaults)) + a.defaults
    rows = [*zip(a.posonlyargs + a.args, kinds, defaults, strict=True)]
    rows += [(a.vararg, P.VAR_POSITIONAL, None), (a.kwarg, P.VAR_KEYWORD, None)]
    rows += [(k, P.KEYWORD_ONLY, d) for k, d in zip(a.kwonlyargs, a.kw_defaults, strict=True)]
    return [
        P(arg.arg, kind, default=Source(ast.unparse(default)) if default else P.empty)
        for arg, kind, default in rows
        if arg
    ]


def parameter_breaks(released, current):
    """Why a call that fitted the released parameters may not mean the same with these."""
    positional = [p for p in current if p.kind in POSITIONAL]
    by_name = {p.name: p for p in current if p.kind in BY_NAME}
    kept = set()
    for index, old in enumerate(released):
        if old.kind in VARIADIC:
            if old.kind not in [p.kind for p in current]:
                yield f"{old} is gone"
            elif old.kind is P.VAR_POSITIONAL and len(positional) > index:
                yield f"{positional[index].name} takes a place of {old}"
            continue
        at_index = positional[index] if index < len(positional) else None
        new = at_index if old.kind is P.POSITIONAL_ONLY else by_name.get(old.name)
        if new is None:
            yield f"{old.name} is gone"
            continue
        kept.add(new.name)
        if old.kind in POSITIONAL and new is not at_index:
            yield f"{old.name} is not in place {index + 1}"
        if old.default is not P.empty and new.default != old.default:
            yield f"{old} has become {new}"
    for new in current:
        if new.name not in kept and new.kind not in VARIADIC and new.default is P.empty:
            yield f"{new.name} is required"


def name_breaks(line):
    name, relation, rest = re.fullmatch(r"([^ (]+)(?: (\S+) )?(.*)", line).groups()
    try:
        found = resolve(name)
    except (ImportError, AttributeError) as error:
        return [f"it is gone: {error}"]
    if relation is None:
        return list(parameter_breaks(parse_parameters(rest), parameters_of(name))) if rest else []
    words = rest.split()
    holds = {
        "=": lambda: found == ast.literal_eval(rest),
        "extends": lambda: all(issubclass(found, resolve(base)) for base in words),
        "unpacks": lambda: list(found._fields) == words,
        "contains": lambda: all(word in found for word in words),
        "requires": lambda: found.__abstractmethods__ <= set(words),
    }[relation]
    return [] if holds() else ["it does not hold"]


def command_of(words, group=main):
    return group.get_command(click.Context(group), words[0]) if words else group


def inputs_of(command):
    """Each flag, and each argument as `#1`, `#2` …, with what it takes."""
    context = click.Context(command, parent=click.Context(main, **main.context_settings))
    found, place = {}, 0
    for parameter in command.get_params(context):
        default = parameter.to_info_dict()["default"]
        facts = {"values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs}
        facts |= {key: True for key in ("multiple", "required") if getattr(parameter, key)}
        if isinstance(default, str | int | float | tuple) and default is not False:
            facts["default"] = default
        if isinstance(parameter.type, click.Choice):
            facts["choices"] = sorted(parameter.type.choices)
        if isinstance(parameter, click.Argument):
            place += 1
            found[f"#{place}"] = facts
        else:
            found |= dict.fromkeys(sorted(parameter.opts + parameter.secondary_opts), facts)
    return found


def parse_command(line):
    """The subcommand's words, the flag or argument, and its facts."""
    head, facts = line.split(" (", 1)
    _, *words, flag = head.split()
    keywords = ast.parse(f"f({facts}").body[0].value.keywords
    return tuple(words), flag, {k.arg: ast.literal_eval(k.value) for k in keywords}


def command_breaks(lines, group=main):
    """Why a command line that fitted these lines may not mean the same to `group`."""
    released = {}
    for words, flag, facts in map(parse_command, lines):
        released.setdefault(words, {})[flag] = facts
    for words, old_inputs in released.items():
        name = " ".join(["exactgrad", *words])
        if (command := command_of(words, group)) is None:
            yield f"{name} is gone"
            continue
        inputs = inputs_of(command)
        for flag, old in old_inputs.items():
            if (new := inputs.get(flag)) is None:
                yield f"{name} {flag} is gone"
            elif not _takes_as_much(old, new, is_argument=flag.startswith("#")):
                yield f"{name} {flag} was {old} and is {new}"
        required = [facts for flag, facts in inputs.items() if facts.get("required")]
        was_required = [inputs.get(f) for f, old in old_inputs.items() if old.get("required")]
        # By identity, because a second spelling of a required option shares its facts.
        if any(all(facts is not old for old in was_required) for facts in required):
            yield f"{name} requires more than it did"


def _takes_as_much(old, new, is_argument):
    return (
        (new["values"] == old["values"] or (is_argument and new["values"] == -1))
        and new.get("multiple", False) >= old.get("multiple", False)
        and new.get("default") == old.get("default")
        and ("choices" not in new or set(old.get("choices", [None])) <= set(new["choices"]))
    )
