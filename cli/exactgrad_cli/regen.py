"""exactgrad regen"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from exactgrad_cli.errors import DIFFERENT, SAME
from exactgrad_cli.options import json_option, model_option, threads_option
from exactgrad_cli.output import print_json, report_line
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
    from exactgrad.goldens.regen import require_model
    from exactgrad.io.files import check_writable
    from exactgrad.recipes import BUNDLED, LARGE

    items = {item.name: item for item in map(bundled.find, names)} or BUNDLED
    checkpoint = None if model is None else PretrainedModel(model)
    large = [LARGE[name] for name in items if name in LARGE]
    if checkpoint and not large:
        raise click.UsageError(f"--model needs the name of a large golden: {', '.join(LARGE)}")
    for item in large:
        require_model(item, checkpoint)
    if not check:
        for name in items:
            check_writable(bundled.path_of(name))
    width = max(map(len, items))
    results = [_regenerate(item, checkpoint, check, width) for item in items.values()]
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
    from exactgrad.goldens import bundled
    from exactgrad.goldens.regen import propose
    from exactgrad.io.files import write_atomically

    with step_bar(item.recipe.count_steps(item.settings)) as start:
        proposal = propose(item, lambda backend: start(f"{item.name} on {backend}"), model)
    if proposal.objections:
        status = "refused"
    elif not proposal.changes:
        status = "unchanged"
    elif check:
        status = "stale"
    else:
        write_atomically(bundled.path_of(item.name), proposal.data)
        status = "written"
    confirmed = " and ".join(proposal.confirmed_by) or "no other backend"
    report_line(
        f"{status:9}  {item.name:{width}}  by {proposal.writer}, confirmed by {confirmed}",
        [*(proposal.objections or proposal.changes), *proposal.unavailable.values()],
    )
    report = {key: value for key, value in vars(proposal).items() if key != "data"}
    return {"golden": item.name, "tier": item.tier, "status": status, **report}
