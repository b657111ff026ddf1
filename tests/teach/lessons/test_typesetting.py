from dataclasses import replace
from xml.etree import ElementTree

import pytest

from exactgrad.teach.lessons import LESSONS, lesson_html
from exactgrad.teach.lessons.notation import as_mathml, as_text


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
