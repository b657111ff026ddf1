from dataclasses import replace
from xml.etree import ElementTree

import pytest

import exactgrad as eg
from exactgrad.teach.lessons import LESSONS, lesson_html
from exactgrad.teach.lessons.notation import as_mathml, as_text, sides_as_text


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("y = a - (b - c)", "y = a − (b − c)"),
        ("y = a / (b * c)", "y = a / (b · c)"),
        ("y = (-a) ** 2 - -(a + b)", "y = (−a)² − −(a + b)"),
        ("y = (a ** b) ** (c + 1)", "y = (a^b)^(c + 1)"),
        ("y = sum(i, x[i]) * b", "y = (Σ_i x[i]) · b"),
        ("y = a * sum(i, x[i]) * b", "y = (a · Σ_i x[i]) · b"),
        ("y = -sum(i, x[i]) * b", "y = (−Σ_i x[i]) · b"),
        ("y = sum(i, x[i] + 1)", "y = Σ_i (x[i] + 1)"),
        ("y = g * (a if 0 <= a < b else b)", "y = g · (a if 0 ≤ a < b, else b)"),
        ("y[t, 2 * i + 1] = [i == t] * pi", "y[t,2i+1] = [i = t] · π"),
    ],
)
def test_text_keeps_the_meaning(source, text):
    assert as_text(source) == text


def test_a_line_has_partial_derivatives_and_matrices():
    line = "d(L, x[i]) = d(a * b, a) ** 2 = c / d(y, x) = (a - b).T @ (c @ g)"
    assert sides_as_text(line) == ["∂L/∂x[i]", "(∂(a · b)/∂a)²", "c / (∂y/∂x)", "(a − b)ᵀ (c g)"]


def test_the_terminal_and_a_notebook_show_every_side_of_every_line():
    for name, lesson in LESSONS.items():
        shown = eg.teach.explain(name)
        text, fragment = str(shown), ElementTree.fromstring(shown._repr_html_())
        assert max(map(len, text.splitlines())) <= 80, name
        typeset = fragment.findall("p[@class='line']")
        for (number, line), row in zip(lesson.lines.items(), typeset, strict=True):
            sides = sides_as_text(line)
            assert f"({number}) {' = '.join(sides)}" in " ".join(text.split())
            assert " ".join(x.get("alttext") for x in row.iter("math")) == " = ".join(sides)


def test_a_notebook_takes_its_own_numbers_and_shows_their_shapes():
    text = repr(eg.teach.explain("matvec", eg.ones(4, 2), x=[1, 0.5], g=2))
    assert "∂y/∂w  4 × (4 × 2)" in text
    assert "dx = 8.0  8.0" in text


def test_mathml_has_the_structure():
    math = ElementTree.fromstring(as_mathml("y = sum(i, x[i] ** 2) / sqrt(n)"))
    above, below = math.find(".//mfrac")
    assert [part.tag for part in above] == ["munder", "msup"]
    assert (below.tag, "".join(below.itertext())) == ("msqrt", "n")


def test_every_lesson_is_well_formed_html_with_each_formula():
    for lesson in LESSONS.values():
        fragment = ElementTree.fromstring(f"<div>{lesson_html(lesson)}</div>")
        assert len(fragment.findall("math")) == len(lesson.equations)
        assert {"y", "g"} <= {caption.text.split("[")[0] for caption in fragment.iter("caption")}
        assert not fragment.findall(".//*[@style]")


def test_text_stays_text():
    lesson = replace(LESSONS["round_to"], settings={"format": "<bf16>"}, derivation="<b>")
    html = lesson_html(lesson)
    assert "&lt;bf16&gt;" in html
    assert "<b>" not in html
    assert "not the true derivative" in html
