"""exactgrad regen"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from exactgrad_cli.errors import DIFFERENT, SAME
from exactgrad_cli.options import json_option, model_option, threads_option
from exactgrad_cli.output import print_json, report_line, unsaved_work
from exactgrad_cli.progress import step_bar

if TYPE_CHECKING:
    from exactgrad.goldens.pretrained import PretrainedModel
    from exactgrad.recipes.base import Bundled, Large


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--check", is_flag=True, help="Write nothing; exit with 1 if a byte would change.")
@model_option
@threads_option
@json_option
def regen(names: tuple[str, ...], check: bool, model: str | None) -> int:
    """Compute the bundled goldens, or those NAMEd, and show and write what changes.

    Each is computed by its tier's backend, and is not written if another backend disagrees.
    A golden of the large tier must be named, and its model too.
    """
    from exactgrad.goldens import bundled
    from exactgrad.goldens.pretrained import PretrainedModel
    from exactgrad.goldens.regen import select

    pretrained = None if model is None else PretrainedModel(model)
    items = select(names, pretrained, is_writing=not check)
    width = max(len(item.name) for item in items)
    with unsaved_work(not check):
        results = [_regenerate(item, pretrained, check, width) for item in items]
    orphans = [] if names else [path.name for path in bundled.orphans()]
    for orphan in orphans:
        report_line(f"orphaned   {orphan}: no recipe writes it; delete it or add it to the bundle")
    is_fine = not orphans and all(r["status"] in ("unchanged", "written") for r in results)
    status = "same" if is_fine else "different"
    print_json({"status": status, "results": results, "orphans": orphans})
    return SAME if is_fine else DIFFERENT


def _regenerate(
    item: Bundled | Large, model: PretrainedModel | None, check: bool, width: int
) -> dict[str, Any]:
    from exactgrad.goldens.regen import apply, propose

    with step_bar(item.recipe.count_steps(item.settings)) as start:
        proposal = propose(item, lambda backend: start(f"{item.name} on {backend}"), model)
    status = apply(proposal, item.name, is_writing=not check)
    confirmed = " and ".join(proposal.confirmed_by) or "no other backend"
    report_line(
        f"{status:9}  {item.name:{width}}  by {proposal.writer}, confirmed by {confirmed}",
        [*(proposal.objections or proposal.changes), *proposal.unavailable.values()],
    )
    report = {key: value for key, value in vars(proposal).items() if key != "data"}
    return {"golden": item.name, "tier": item.tier, "status": status, **report}
