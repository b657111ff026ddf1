"""From a golden and the user's files to the run that it pins. Nothing is computed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from exactgrad.backends.orders import find_order
from exactgrad.errors import ArgumentError, ExactGradError, FileError
from exactgrad.goldens import bundled
from exactgrad.goldens.data_files import fingerprint, matching_data, read_data
from exactgrad.goldens.format import read_golden
from exactgrad.goldens.golden import DataFile, Golden, Header
from exactgrad.goldens.pretrained import TEXT, PretrainedModel, pinned_run, pins_tokens_of
from exactgrad.goldens.runs import Run, TrainingRun, run_of
from exactgrad.goldens.scripts import SCRIPT_VERSION, is_script, recorded_args
from exactgrad.goldens.sidecar import without_sidecars
from exactgrad.io.documents import excerpt
from exactgrad.io.files import PathLike
from exactgrad.recipes import BUNDLED, LARGE, MODEL_RECIPES, RECIPES
from exactgrad.recipes.base import Bundled, Large
from exactgrad.recipes.settings import settings_from_json
from exactgrad.recipes.training import TRAIN, TextTraining
from exactgrad.scripts import script as scripts


class Script(NamedTuple):
    path: PathLike
    args: Sequence[str] | None  # instead of the recorded ones
    # It may need PyTorch, so a later layer supplies it.
    make_run: Callable[[scripts.Script, Golden], Run]
    workdir: PathLike | None = None


class RunInputs(NamedTuple):
    """The only way for a path to reach a run: a golden never supplies one."""

    data: Sequence[PathLike] = ()
    script: Script | None = None
    model: PretrainedModel | None = None


class Target(NamedTuple):
    """A golden, ready to be checked."""

    name: str
    path: PathLike
    golden: Golden
    run: Run
    bundled: Bundled | Large | None = None
    command: Sequence[str] = ()  # a script and its arguments


def load_targets(names: Sequence[str], inputs: RunInputs) -> list[Target]:
    """Files, or the names of bundled goldens; with neither, the whole bundle."""
    if inputs.model and not names:
        raise ArgumentError(f"--model needs a golden: a file, or one of {', '.join(LARGE)}")
    if names:
        goldens = dict.fromkeys(without_sidecars(names))
        targets = [_load(name, _bundled_as(name), inputs) for name in goldens]
    else:
        for orphan in bundled.orphans():
            raise FileError(f"the bundled golden {orphan} is orphaned: no recipe writes it")
        targets = [_load(name, item, inputs) for name, item in BUNDLED.items()]
    # Passing over any of these would let the user believe that it had been checked.
    if inputs.script is not None and not any(target.command for target in targets):
        raise ArgumentError("--script needs a golden that `exactgrad record` wrote")
    if inputs.data and not any(target.golden.header.data for target in targets):
        raise ArgumentError("--data was given, but the golden pins no data file")
    if inputs.model and not any(one.golden.header.recipe in MODEL_RECIPES for one in targets):
        raise ArgumentError("--model was given, but the golden pins no model")
    # A lone file has been matched already.
    for path in inputs.data if len(inputs.data) > 1 else ():
        if not any(_pins(target.golden.header, path, inputs.model) for target in targets):
            raise FileError(f"--data {os.fspath(path)} is not a file that the golden pins")
    return targets


def named_golden(name: str) -> Golden:
    item = _bundled_as(name)
    return read_golden(bundled.path_of(item.name) if item else name)


def _pins(header: Header, path: PathLike, model: PretrainedModel | None) -> bool:
    if model and header.recipe in MODEL_RECIPES and TEXT not in header.data:
        return pins_tokens_of(header, model, path)
    return fingerprint(read_data(path)).sha256 in {file.sha256 for file in header.data.values()}


def _bundled_as(name: str) -> Bundled | Large | None:
    if not os.path.isfile(name):
        return bundled.every().get(name.lower())
    path = os.path.realpath(name)
    items = bundled.every().values()
    return next((b for b in items if os.path.realpath(bundled.path_of(b.name)) == path), None)


def _load(name: str, item: Bundled | Large | None, inputs: RunInputs) -> Target:
    path = bundled.path_of(item.name) if item else name
    return target_of(read_golden(path), name, inputs, item)


def target_of(
    golden: Golden, name: str, inputs: RunInputs, item: Bundled | Large | None = None
) -> Target:
    path = bundled.path_of(item.name) if item else name
    with _about(name):
        find_order(golden.header.order)
        if golden.header.recipe in MODEL_RECIPES:
            return Target(name, path, golden, _model_run(golden, inputs, item), item)
        if not is_script(golden.header):
            return Target(name, path, golden, _recipe_run(golden, inputs), item)
        run, command = _script_run(golden, inputs)
        return Target(name, path, golden, run, item, command)


def _script_run(golden: Golden, inputs: RunInputs) -> tuple[Run, list[str]]:
    header = golden.header
    if header.recipe_version > SCRIPT_VERSION:
        _check_version(header, SCRIPT_VERSION)
    args = recorded_args(header)
    if (script := inputs.script) is None:
        raise FileError("it pins a script; name that with --script SCRIPT.py")
    for role, file in header.data.items():
        _input(role, file, inputs)
    command = [os.fspath(script.path), *(args if script.args is None else script.args)]
    return script.make_run(scripts.Script(command[0], command[1:], script.workdir), golden), command


def _recipe_run(golden: Golden, inputs: RunInputs) -> Run:
    header = golden.header
    recipe = RECIPES.get(header.recipe)
    if recipe is None:
        raise FileError(f"its recipe {excerpt(header.recipe)} is unknown; is it a newer version's?")
    _check_version(header, recipe.version)
    if set(header.data) != set(recipe.inputs):
        raise FileError(f"it is damaged: its data must be {', '.join(recipe.inputs) or 'empty'}")
    settings = settings_from_json(recipe.settings, header.settings)
    if (steps := recipe.count_steps(settings)) != golden.steps:
        raise FileError(f"it is damaged: its settings make {steps} steps, not {golden.steps}")
    contents = {role: _input(role, file, inputs) for role, file in header.data.items()}
    if recipe is TRAIN:
        return TrainingRun(lambda: TextTraining(settings, contents["text"]))
    return run_of(lambda: recipe.run(settings, contents))


def _model_run(golden: Golden, inputs: RunInputs, item: Bundled | Large | None) -> Run:
    recipe = MODEL_RECIPES[golden.header.recipe]
    _check_version(golden.header, recipe.version)
    settings = settings_from_json(recipe.settings, golden.header.settings)
    if inputs.model is None:
        model = item.model if isinstance(item, Large) else "MODEL"
        raise FileError(f"it pins a model; name that with --model {model}")
    return pinned_run(recipe, settings, golden.header, inputs.model, inputs.data)


def _check_version(header: Header, version: int) -> None:
    if header.recipe_version != version:
        age = "a newer" if header.recipe_version > version else "an older"
        raise FileError(
            f"it is from {age} exactgrad: it has version {header.recipe_version} "
            f"of the recipe {header.recipe}, and this one has version {version}"
        )


def _input(role: str, recorded: DataFile, inputs: RunInputs) -> bytes:
    own = bundled.data_path(recorded.file)
    return matching_data(role, recorded, inputs.data or ([own] if own else []))


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except ExactGradError as error:
        raise FileError(f"cannot check the golden {name}: {error}") from error
