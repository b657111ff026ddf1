"""The page as a reader meets it."""

import re
from decimal import Decimal

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys

import exactgrad as eg
from exactgrad.teach.lessons import LESSONS
from exactgrad.teach.pictures import Tape
from exactgrad.teach.pictures.page import write_page
from support.pictures import AWKWARD_NAMES, awkward_tape


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "lessons.html"
    write_page(path, LESSONS.values())
    return path


def one(page, selector):
    return page.find_element("css selector", selector)


def texts(page, selector):
    return [element.text for element in page.find_elements("css selector", selector)]


def press(page, *keys):
    ActionChains(page).send_keys(*keys).perform()


def hexes(values):
    return [f"{bits:08X}" for bits in np.asarray(values, np.float32).view(np.uint32).flat]


def test_the_arrows_step_forward_and_back_and_stop_at_the_ends(visit, course):
    page = visit(course)
    press(page, Keys.LEFT, Keys.RIGHT * 3)
    assert "h = relu(z)" in one(page, "[role=status]").text
    assert texts(page, ".new button span") == ["1.5", "0.0", "0.6"]
    assert texts(page, ".across .pending .name") == ["v", "y", "loss"]
    assert not any(texts(page, ".across .gradient"))
    press(page, Keys.RIGHT * 20, Keys.LEFT * 2)
    assert "relu passes the gradient of h back to z" in one(page, "[role=status]").text
    assert texts(page, ".across .current .name") == ["h"]
    assert one(page, ".identity math").get_attribute("alttext") == "dz = dh if z > 0, else 0"
    assert texts(page, ".identity mi") == ["dz", "dh", "z"]
    assert sum(map(bool, texts(page, ".across .gradient"))) < 10


def test_the_last_step_shows_the_bits_that_numpy_gets(visit, course):
    f = np.float32
    w2 = f([[1, -0.5, 0.5], [0.5, 2, 0.25]])
    h = f([1.5, 0, (f(0.1) + f(0.2) * f(2)) + f(0.1)])
    dy = (w2[:, 0] * h[0] + w2[:, 2] * h[2]) + f([0.2, -0.4]) - f([1, 0])
    dz = np.where(h > 0, w2[0] * dy[0] + w2[1] * dy[1], f(0))
    page = visit(course)
    one(page, "#next").send_keys(Keys.END)
    assert texts(page, ".new button small") == hexes(dz[:, None] * f([1, 2]))


def test_the_keyboard_reaches_a_lesson_and_comes_back(visit, course):
    page = visit(course)
    press(page, Keys.TAB * 4, Keys.ENTER)
    assert page.switch_to.active_element == one(page, "#next")
    assert one(page, "#next").value_of_css_property("outline-style") == "solid"
    press(page, Keys.TAB, Keys.ENTER)
    assert page.switch_to.active_element.get_attribute("id") == "lesson-matvec"
    press(page, Keys.RIGHT)  # here it scrolls, and does not step
    one(page, "#lesson-matvec footer a").send_keys(Keys.ENTER)
    press(page, Keys.RIGHT)
    assert "z = add(u, b1)" in one(page, "#status").text


def test_a_number_shows_its_fields_and_its_exact_value(visit, tmp_path):
    words = [0x3DCCCCCD, 0x80000001, 0x7F7FFFFF, 0x42C80000, 0x80000000, 0xFF800000]
    with Tape() as tape:
        -eg.from_bits(np.array(words, np.uint32))
    tape.save_html(tmp_path / "tape.html")
    page = visit(tmp_path / "tape.html")
    for word, button in zip(words, page.find_elements("css selector", ".grid button"), strict=True):
        button.send_keys(Keys.ENTER)
        assert button.rect["y"] + button.rect["height"] <= one(page, "#bits").rect["y"]
        assert "".join(texts(page, ".field code")) == f"{word:032b}"
        shown = one(page, "#bits p").text.split()[-1].replace("−", "-")
        assert Decimal(shown) == Decimal(float(np.uint32(word).view(np.float32)))


def test_a_phone_needs_no_sideways_scrolling_and_no_small_fingers(visit, course):
    page = visit(course, phone=True)
    one(page, "summary").click()
    for _ in range(int(one(page, "#position").get_attribute("max"))):
        one(page, "#next").click()
        assert page.execute_script("return document.documentElement.scrollWidth") == 360
    assert one(page, "#next").get_attribute("aria-disabled") == "true"
    sides = page.execute_script(
        """return [...document.querySelectorAll("a, button, input, summary")]
            .flatMap((e) => [e.offsetWidth, e.offsetHeight])"""
    )
    assert min(sides) >= 44


def test_on_a_phone_the_panel_covers_no_formula_and_stays_by_its_number(visit, course):
    page = visit(course, phone=True)
    for _ in range(int(one(page, "#position").get_attribute("max"))):
        press(page, Keys.RIGHT)
        overlaps = page.execute_script(
            """const panel = document.getElementById("bits"), overlaps = [];
            for (const y of [0, 150, 300, 450]) {
                scrollTo(0, y);
                const a = panel.getBoundingClientRect();
                for (const card of document.querySelectorAll(".card")) {
                    const b = card.getBoundingClientRect();
                    if (a.top < b.bottom && b.top < a.bottom) overlaps.push(card.textContent);
                }
            }
            return overlaps;"""
        )
        assert overlaps == []
        assert one(page, ".card:has(+ #bits) [aria-pressed=true]").is_displayed()


def test_a_derivation_is_typeset_on_the_page_and_in_a_notebook(visit, course, tmp_path):
    cell = tmp_path / "cell.html"
    cell.write_text(f"<meta charset=utf-8>{eg.teach.explain('softmax')._repr_html_()}", "utf-8")
    for path, lesson in ((course, "#lesson-softmax"), (cell, "body")):
        page = visit(path, phone=path is course)
        numbers = texts(page, f"{lesson} .line > :first-child")
        assert [number.strip() for number in numbers] == [f"({n})" for n in range(1, 6)]
        above, below = page.find_elements("css selector", f"{lesson} .line mfrac > mrow")[:2]
        assert above.get_attribute("textContent") == "∂s"
        assert above.rect["y"] + above.rect["height"] <= below.rect["y"] + 1


def luminance(colour):
    channels = np.array(re.findall(r"\d+", colour)[:3], float) / 255
    linear = np.where(channels <= 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4)
    return linear @ [0.2126, 0.7152, 0.0722]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_schemes_have_contrast(visit, course, scheme):
    page = visit(course, scheme=scheme)
    paper = luminance(one(page, "body").value_of_css_property("background-color"))
    assert (paper < 0.5) == (scheme == "dark")
    for selector in ("h1", "small", ".legend .value", ".legend .gradient", "nav a"):
        ink = luminance(one(page, selector).value_of_css_property("color"))
        assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5


def test_the_lessons_read_without_scripts(visit, course):
    page = visit(course, scripts=False)
    assert not one(page, "#next").is_displayed()
    assert texts(page, "article h3 code") == list(LESSONS)
    assert one(page, "#lesson-matvec math").size["height"] > 20
    assert sum(map(bool, texts(page, ".across .gradient"))) >= 9


def test_the_policy_refuses_to_load_even_an_inline_image(visit, course):
    page = visit(course)
    directive = page.execute_async_script(
        """addEventListener("securitypolicyviolation", (e) => arguments[0](e.effectiveDirective));
        new Image().src = "data:,";"""
    )
    assert directive == "img-src"
    assert page.get_log("browser")


def test_names_stay_text(visit, tmp_path):
    awkward_tape().save_html(tmp_path / "tape.html", title=AWKWARD_NAMES[1])
    page = visit(tmp_path / "tape.html", phone=True)
    press(page, Keys.RIGHT)
    assert texts(page, ".card:not(.identity) b")[:5] == AWKWARD_NAMES
    assert page.title == one(page, "h1").text == AWKWARD_NAMES[1]
    assert page.execute_script("return [document.images.length, document.scripts.length]") == [0, 2]
    assert page.execute_script("return document.documentElement.scrollWidth") == 360


def test_an_empty_tape_makes_a_page_that_works(visit, tmp_path):
    Tape().save_html(tmp_path / "tape.html")
    page = visit(tmp_path / "tape.html")
    press(page, Keys.RIGHT)
    assert "0/0" in one(page, "#status").text
