"""exactgrad exercise"""

import click

from exactgrad_cli.errors import COULD_NOT_CHECK, DIFFERENT, SAME
from exactgrad_cli.gradcheck import check_report
from exactgrad_cli.options import json_option, script_output
from exactgrad_cli.output import print_json, report_line


@click.command()
@click.argument("name", required=False)
@click.argument("answer", metavar="[ANSWER.py]", required=False)
@click.option("--start", is_flag=True, help="Write a starter file instead of grading.")
@json_option
def exercise(name: str | None, answer: str | None, start: bool) -> int:
    """List the exercises, start one, or grade your answer, which by default is NAME.py.

    A teacher's own are listed by COURSE.py, and named COURSE.py:NAME.
    Exit status: 0 passed, 1 not passed, 2 could not check.
    """
    from exactgrad.teach.course import find_exercise

    if name is None or name.lower().endswith(".py"):
        if start or answer:
            raise click.UsageError("name an exercise first; `exactgrad exercise` lists them")
        return _list(name)
    with script_output():
        chosen = find_exercise(name)
    path = answer or f"{chosen.name}.py"
    if start:
        chosen.write_starter(path, name)
        report_line(f"Wrote {path}. Fill it in, then run: exactgrad exercise {name} {path}")
        print_json({"status": "started", "exercise": chosen.name, "file": path})
        return SAME
    with script_output():
        grade = chosen.grade(path)
    for line in str(grade).splitlines():
        report_line(line)
    parts = [
        {**vars(part), "check": None if part.check is None else check_report(part.check)}
        for part in grade.parts
    ]
    print_json({"status": grade.status, "ok": bool(grade), **vars(grade), "parts": parts})
    return SAME if grade else COULD_NOT_CHECK if grade.status == "inconclusive" else DIFFERENT


def _list(script: str | None) -> int:
    from exactgrad.io.text import table
    from exactgrad.teach.course import exercises_in

    with script_output():
        statements = {name: found.statement for name, found in exercises_in(script).items()}
    for line in table((name, text.splitlines()[0]) for name, text in statements.items()):
        report_line(line)
    report_line(f"Start one with: exactgrad exercise {f'{script}:' if script else ''}NAME --start")
    listed = [{"name": name, "statement": text} for name, text in statements.items()]
    print_json({"status": "listed", "exercises": listed})
    return SAME
