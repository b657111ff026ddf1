"""exactgrad identity"""

from contextlib import ExitStack
from typing import Any

import click

from exactgrad_cli.errors import COULD_NOT_CHECK, DIFFERENT, SAME
from exactgrad_cli.gradcheck import SignedCommand, for_json
from exactgrad_cli.options import json_option, order_option, script_output
from exactgrad_cli.output import print_json, report_line
from exactgrad_cli.progress import bar


@click.command(cls=SignedCommand)
@click.argument("formulas", metavar="[EXAMPLE | LEFT RIGHT]", nargs=-1)
@click.option("--shape", "sizes", multiple=True, metavar="NAME=SHAPE", help="As in x=4 or w=2x3.")
@click.option("--within", type=(float, float), metavar="LOW HIGH", help="The range of all inputs.")
@click.option("--gradient", is_flag=True, help="Compare the tape's gradients, not the values.")
@click.option("--trials", default=1000, show_default=True, help="The number of random inputs.")
@click.option("--seed", default=0, show_default=True, help="The seed of the random inputs.")
@order_option
@json_option
def identity(
    formulas: tuple[str, ...], sizes: tuple[str, ...], gradient: bool, order: str, **sampling: Any
) -> int:
    """Say whether two formulas are equal over the reals, and whether their bits are.

    A formula is an expression such as "a * (1 / b)", or file.py:function. With no argument, list
    the examples. Exit status: 0 equal and the same bits, 1 not, 2 could not check.
    """
    import exactgrad as eg
    from exactgrad.goldens.scripts import guarded_function, script_of
    from exactgrad.teach.expressions import parse_shape
    from exactgrad.teach.identities import EXAMPLES, comparison_report

    if not formulas:
        return _list_examples()
    texts, shapes = [text.strip() for text in formulas], dict[str, Any]()
    if len(texts) == 1 and (example := EXAMPLES.get(texts[0].lower().replace("_", "-"))):
        texts, shapes = [example.left, example.right], dict(example.shapes)
        gradient = gradient or example.gradient
    if len(texts) != 2:
        raise click.UsageError(
            f"give two formulas, each in quotes, or one of {', '.join(EXAMPLES)}"
        )
    for size in sizes:
        name, equals, shape = size.partition("=")
        if not equals:
            raise click.UsageError(f"--shape takes NAME=SHAPE, as in x=4, not {size!r}")
        shapes[name.strip()] = parse_shape(shape)
    # The sizes are small, so compiling would take longer than computing.
    with script_output(), eg.use_backend("numpy"), eg.use_order(order), ExitStack() as scripts:
        left, right = (
            scripts.enter_context(guarded_function(t)) if script_of(t) else t for t in texts
        )
        with bar(sampling["trials"]) as draw:
            sampling["progress"] = lambda done: draw("trials", done, "")
            found = eg.teach.compare(left, right, shapes=shapes, gradient=gradient, **sampling)
    for side, text in zip(("left", "right"), texts, strict=True):
        report_line(f"{side:7}{'the gradient of ' * gradient}{text}")
    for line in str(found).splitlines():
        report_line(line)
    report = comparison_report(found)
    print_json(for_json({"status": report["status"], "left": texts[0], "right": texts[1]} | report))
    return {"same": SAME, "different": DIFFERENT, "undefined": COULD_NOT_CHECK}[report["status"]]


def _list_examples() -> int:
    from exactgrad.io.text import table
    from exactgrad.teach.identities import EXAMPLES

    rows = []
    for name, example in EXAMPLES.items():
        rows += [(name, example.about), ("", f"  {example.left}"), ("", f"  {example.right}")]
    for line in table(rows):
        report_line(line)
    report_line()
    report_line(
        'Run one by name, or give your own: exactgrad identity "a * a - 1" "(a - 1) * (a + 1)"'
    )
    print_json({"examples": {name: example._asdict() for name, example in EXAMPLES.items()}})
    return SAME
