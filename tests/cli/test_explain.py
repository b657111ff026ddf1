import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import exactgrad as eg
from exactgrad.teach.lessons import LESSONS
from exactgrad_cli.main import main
from support.goldens import exactgrad


def report(words):
    result = exactgrad("explain", *words.split(), "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_list_is_in_the_order_of_teaching():
    names = re.findall(r"^  (\w+)", exactgrad("explain").stdout, re.MULTILINE)
    assert names == [lesson["name"] for lesson in report("")["lessons"]] == list(LESSONS)
    assert " ".join(names[:11]) == (
        "matvec add relu mse softmax cross_entropy rmsnorm rope ssm fnet attention"
    )


@pytest.mark.parametrize(
    ("words", "name", "values"),
    [
        ("relu -1 -.5 2", "dx", [0, 0, 3]),
        ("ReLU [-1, 2] g=-7", "dx", [0, -7]),
        ("relu x=-1e-3,0x1p1", "y", [0, 2]),
        ("matvec [[1, 2], [3, 4]] -1,0.5 g=1,0", "dw", [-1, 0.5, 0, 0]),
        ("mul -2 3", "db", [-2]),
        ("add (1,2) −3", "db", [3]),
        ("Cross-Entropy 0,0 ids=1", "dx", [0.5, -0.5]),
        ("cross_entropy 0,0 0", "dx", [-0.5, 0.5]),
        ("index [[1,2],[3,4]] key=:,1", "y", [2, 4]),
        ("index 5,6,7 key=[2,2]", "dx", [0, 0, 3]),
        ("where 1,2 3,4 condition=false,True", "y", [3, 2]),
        ("gelu 0 approximate=none", "dx", [0.5]),
        ("cat 1, 2 3,", "y", [1, 2, 3]),
    ],
)
def test_numbers_work_as_typed(words, name, values):
    assert list(map(float, report(words)["results"][name]["values"])) == values


def test_a_decimal_is_rounded_once():
    # Through binary64 this would be a tie, and round down.
    assert report("neg 1.00000005960464477539062500001")["inputs"]["x"]["bits"] == ["3F800001"]


def test_steps_cover_both_passes():
    text = exactgrad("explain", "mul", "0.1", "0.2", "--steps").stdout
    assert text.index("Worked example") < text.index("mul, forward") < text.index("mul, backward")
    steps = report("mul 0.1 0.2 --steps")["steps"]
    assert "3CA3D70B" in json.dumps(steps[0])


def test_the_lesson_on_tensor_cores_shows_the_cuts():
    words = "1,-1,-1.75", "1,1,0x1p-23", "c=0", "chip=V100"
    text = exactgrad("explain", "mma", *words).stdout
    assert f"  p2      −0.{'0' * 22}1|11\n  c       +0.{'0' * 23}|\n" in text
    assert re.search(
        r"v100 +B4000000 .*\n +a100, a2, ada, l40s +B4400000 .*\n +h100.* B4600000", text
    )
    assert report(" ".join(["mma", *words]))["units"] == [2**23, -(2**23), -1, 0]
    assert repr(eg.teach.explain("tensor cores", *words[:2], c=0, chip="v100")) == text.rstrip()
    assert CliRunner(charset="cp1252").invoke(main, ["explain", "mma"]).stdout.isascii()
    exactgrad("explain", "mma", "--html", "p.html")
    assert "Aligned and cut" in Path("p.html").read_text(encoding="utf-8")


def test_the_page_has_the_users_numbers():
    assert exactgrad("explain", "relu", "-12.625", "--html", "p.html").stdout == "Wrote p.html\n"
    assert "<td>-12.625</td>" in Path("p.html").read_text(encoding="utf-8")


def test_a_terminal_without_the_signs_gets_words():
    for name in LESSONS:
        result = CliRunner(charset="cp1252").invoke(main, ["explain", name])
        assert result.exit_code == 0
        assert result.stdout.isascii()
        assert "\\" not in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sofmax", "did you mean softmax?"),
        ("zzz", "lists them"),
        ("mma 1,2", "a has 2 numbers, b 4"),
        ("mma 1e9 1", "only finite numbers"),
        ("mma chip=v100 format=bf16", "v100 with binary16"),
        ("--steps", "needs an operation"),
        ("relu --step", "--step"),
        ("relu 1,x", "'x' is not a decimal"),
        ("relu [1,2", "brackets"),
        ("relu 1]", "brackets"),
        ("relu 1,,2", "comma"),
        ("relu [[1,2],[3]]", "length"),
        ("relu []", "0 elements"),
        ("relu x=", "no value"),
        ("relu x=1 x=2", "twice"),
        ("relu z=1", "takes x, g"),
        ("add 1 2 3", "too many"),
        ("relu 1,2 g=1,2,3", "output's shape"),
        ("matvec [[1,2]]", "taken from the example: x="),
        ("cross_entropy 1,2 ids=5", "5"),
        ("broadcast_to 1 shape=1000,1000", "4,096"),
        ("relu " + "[" * 99, "limit"),
    ],
)
def test_bad_input_gets_one_line(words, message):
    result = exactgrad("explain", *words.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


def test_the_manual_shows_what_is_printed():
    page = (Path(__file__).parents[2] / "docs" / "teaching.md").read_text(encoding="utf-8")
    shown = re.findall(r"^\$ exactgrad (explain .*)\n((?:(?!\$ |```).*\n)*)", page, re.MULTILINE)
    assert shown
    for command, output in shown:
        result = exactgrad(*command.replace('"', "").split())
        assert result.exit_code == 0
        assert all(part in result.stdout for part in output.split("…\n"))


def test_the_error_against_the_formulas_is_reported():
    # y rounds to 1, so the tape's y · (1 − y) is 0, where the true slope is about exp(−20).
    dx = report("sigmoid 20")["results"]["dx"]
    assert (dx["values"], dx["formula"]["values"]) == (["0.0"], ["2.0611537e-09"])
    assert dx["ulp"] == int(dx["formula"]["bits"][0], 16)
    # An error is in ULP of the true value, here as in gradcheck.
    assert dx["error_ulp"] == pytest.approx(eg.gradcheck(eg.sigmoid, 20).max_ulp)
    assert f"{dx['error_ulp']:,.0f} ULP for dx" in report("sigmoid 20")["verdict"]
    assert "formula's dx = 2.0611537e-09" in exactgrad("explain", "sigmoid", "20").stdout
    assert "same values" in report("relu")["verdict"]
