"""From a golden and what the command line gives to the run that it pins. Nothing is computed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from exactgrad.backends.orders import find_order
from exactgrad.errors import ArgumentError, ExactGradError, FileError
from exactgrad.goldens import bundled
from exactgrad.goldens.data_files import matching_data
from exactgrad.goldens.format import read_golden
from exactgrad.goldens.golden import DataFile, Golden, Header
from exactgrad.goldens.pretrained import PretrainedModel, pinned_run
from exactgrad.goldens.runs import Run, TrainingRun, run_of
from exactgrad.goldens.scripts import SCRIPT_VERSION, is_script, recorded_args, script_run
from exactgrad.io.documents import excerpt
from exactgrad.io.files import PathLike
from exactgrad.recipes import BUNDLED, LARGE, MODEL_RECIPES, RECIPES
from exactgrad.recipes.base import Bundled, Large
from exactgrad.recipes.settings import settings_from_json
from exactgrad.recipes.training import TRAIN, TextTraining


class RunInputs(NamedTuple):
    """The only way for a path to reach a run: a golden never supplies one."""

    data: Sequence[PathLike] = ()
    script: PathLike | None = None
    args: Sequence[str] | None = None  # instead of the recorded ones
    model: PretrainedModel | None = None


class Subject(NamedTuple):
    """A golden, ready to be checked."""

    name: str
    path: PathLike
    golden: Golden
    run: Run
    bundled: Bundled | Large | None = None
    command: Sequence[str] = ()  # a script and its arguments


def load_subjects(names: Sequence[str], given: RunInputs) -> list[Subject]:
    """Files, or the names of bundled goldens; with neither, the whole bundle."""
    if given.model and not names:
        raise ArgumentError(f"--model needs a golden: a file, or one of {', '.join(LARGE)}")
    if names:
        subjects = [_load(name, _bundled_as(name), given) for name in dict.fromkeys(names)]
    else:
        for orphan in bundled.orphans():
            raise FileError(f"the bundled golden {orphan} is orphaned: no recipe writes it")
        subjects = [_load(name, item, given) for name, item in BUNDLED.items()]
    # Passing over any of these would let the user believe that it had been checked.
    if given.script is not None and not any(subject.command for subject in subjects):
        raise ArgumentError("--script needs a golden that `exactgrad record` wrote")
    if given.data and not any(subject.golden.header.data for subject in subjects):
        raise ArgumentError("--data was given, but the golden pins no data file")
    if given.model and not any(s.golden.header.recipe in MODEL_RECIPES for s in subjects):
        raise ArgumentError("--model was given, but the golden pins no model")
    return subjects


def _bundled_as(name: str) -> Bundled | Large | None:
    if not os.path.isfile(name):
        return bundled.every().get(name.lower())
    path = os.path.realpath(name)
    items = bundled.every().values()
    return next((b for b in items if os.path.realpath(bundled.path_of(b.name)) == path), None)


def _load(name: str, item: Bundled | Large | None, given: RunInputs) -> Subject:
    path = bundled.path_of(item.name) if item else name
    return subject_of(read_golden(path), name, given, item)


def subject_of(
    golden: Golden, name: str, given: RunInputs, item: Bundled | Large | None = None
) -> Subject:
    path = bundled.path_of(item.name) if item else name
    with _about(name):
        find_order(golden.header.order)
        if golden.header.recipe in MODEL_RECIPES:
            return Subject(name, path, golden, _model_run(golden, given, item), item)
        if not is_script(golden.header):
            return Subject(name, path, golden, _recipe_run(golden, given), item)
        script, *args = command = _script_command(golden.header, given)
        run = script_run(script, args, golden.header.recipe)
        return Subject(name, path, golden, run, item, command)


def _script_command(header: Header, given: RunInputs) -> list[str]:
    _check_version(header, SCRIPT_VERSION)
    args = recorded_args(header)
    if given.script is None:
        raise FileError("it pins a script; name that with --script SCRIPT.py")
    for role, file in header.data.items():
        _input(role, file, given)
    return [os.fspath(given.script), *(args if given.args is None else given.args)]


def _recipe_run(golden: Golden, given: RunInputs) -> Run:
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
    inputs = {role: _input(role, file, given) for role, file in header.data.items()}
    if recipe is TRAIN:
        return TrainingRun(lambda: TextTraining(settings, inputs["text"]))
    return run_of(lambda: recipe.run(settings, inputs))


def _model_run(golden: Golden, given: RunInputs, item: Bundled | Large | None) -> Run:
    recipe = MODEL_RECIPES[golden.header.recipe]
    _check_version(golden.header, recipe.version)
    settings = settings_from_json(recipe.settings, golden.header.settings)
    if given.model is None:
        model = item.model if isinstance(item, Large) else "MODEL"
        raise FileError(f"it pins a model; name that with --model {model}")
    return pinned_run(recipe, settings, golden.header, given.model, given.data)


def _check_version(header: Header, version: int) -> None:
    if header.recipe_version != version:
        age = "a newer" if header.recipe_version > version else "an older"
        raise FileError(
            f"it is from {age} exactgrad: it has version {header.recipe_version} "
            f"of the recipe {header.recipe}, and this one has version {version}"
        )


def _input(role: str, recorded: DataFile, given: RunInputs) -> bytes:
    own = bundled.data_path(recorded.file)
    return matching_data(role, recorded, given.data or ([own] if own else []))


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except ExactGradError as error:
        raise FileError(f"cannot check the golden {name}: {error}") from error
