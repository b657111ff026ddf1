"""PYTHONPATH=tests python -m support.verdicts [SEED] prints the table; a false alarm fails."""

import sys
from collections import Counter
from tempfile import TemporaryDirectory

from support.verdicts import (
    DECODER_HARMFUL,
    DECODER_HARMLESS,
    HARMFUL,
    HARMLESS,
    MODELS,
    SETTINGS,
    measure,
    trace,
)


def cell(diff, is_harmless):
    found = diff.judgement
    if diff.verdict == "rounding":
        return f"rounding {found.largest:.1f}" if is_harmless else "**rounding**"
    if diff.verdict == "changed":
        return "**changed**" if is_harmless else f"changed {found.outside.factor:,.0f}"
    return diff.verdict + ("¹" if diff.verdict == "different" and diff.arguments else "")


def print_table(seed):
    changes = HARMLESS | HARMFUL
    cases = [(model, change) for change, (_, models) in changes.items() for model in models]
    with TemporaryDirectory() as folder:
        found = measure(folder, seed, cases)
    for title, group in (("Harmless", HARMLESS), ("Harmful", HARMFUL)):
        print(f"| {title} | MLP | CNN | LSTM | Transformer | In bfloat16 |")
        print("| --- " * (1 + len(MODELS)) + "|")
        for change, (text, models) in group.items():
            cells = (
                cell(found[m, change], group is HARMLESS) if m in models else "" for m in MODELS
            )
            print(f"| {text} | {' | '.join(cells)} |")
        totals = Counter(diff.verdict for (_, change), diff in found.items() if change in group)
        print(f"\n{title}: {', '.join(f'{n} {verdict}' for verdict, n in totals.most_common())}\n")
    return any(found[case].verdict == "changed" for case in cases if case[1] in HARMLESS)


def print_decoder(seed):
    cases = [(it, change) for it in SETTINGS for change in (*DECODER_HARMLESS, *DECODER_HARMFUL)]
    with TemporaryDirectory() as folder:
        found = {case: diff.verdict for case, diff in measure(folder, seed, cases).items()}
    for setting in SETTINGS:
        for group in (DECODER_HARMLESS, DECODER_HARMFUL):
            print(setting, dict(Counter(found[setting, change] for change in group)))
        print("  passed for rounding:", *(x for x in group if found[setting, x] == "rounding"))
    return any(found[case] == "changed" for case in cases if case[1] in DECODER_HARMLESS)


if sys.argv[1:2] == ["--into"]:
    for case in sys.argv[4:]:
        trace(*sys.argv[2:4], *case.split(":"))
else:
    seed = int(sys.argv[1]) if sys.argv[1:] else 0
    sys.exit(print_table(seed) | print_decoder(seed))
