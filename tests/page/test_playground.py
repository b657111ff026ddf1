"""`explain --serve` as a student meets it."""

import numpy as np
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.expected_conditions import staleness_of
from selenium.webdriver.support.wait import WebDriverWait

from support.page_server import serving


@pytest.fixture(scope="module")
def url():
    with serving() as server:
        yield server.url


def one(page, selector):
    return page.find_element("css selector", selector)


def texts(page, selector):
    return [element.text for element in page.find_elements("css selector", selector)]


def follow(page, element):
    old = one(page, "html")
    element.click()
    WebDriverWait(page, 60).until(staleness_of(old))


def compute(page, **fields):
    for name, text in fields.items():
        one(page, f"[name={name}]").clear()
        one(page, f"[name={name}]").send_keys(text)
    follow(page, one(page, "form button"))


@pytest.mark.parametrize("phone", [False, True])
def test_typed_numbers_give_their_tape_and_roundings(visit, url, phone):
    page = visit(url, phone=phone)
    compute(page, inputs="u = 0.1\nv = 3\ng = 7", expression="w = u * v")
    ActionChains(page).send_keys(Keys.RIGHT).perform()
    assert one(page, ".identity math").get_attribute("alttext") == "w = u · v"
    product = (np.float32(0.1) * np.float32(3)).view(np.uint32)
    cells = [x.get_attribute("textContent") for x in page.find_elements("css selector", ".card td")]
    assert cells[-5:] == [
        "0.1 * 3.0",
        "0.300000004470...",
        "0.300000011920...",
        f"{product:08X}",
        "+0.250",
    ]
    one(page, "#next").send_keys(Keys.END)
    assert texts(page, ".new button span") == ["21.0", str(np.float32(7) * np.float32(0.1))]
    assert "mul, backward" in one(page, ".rounded").text
    compute(page, inputs="u = 2\nv = 5")  # new numbers stay at the same step
    assert texts(page, ".new button span") == ["5.0", "2.0"]
    assert page.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_the_arrows_move_the_cursor_while_typing(visit, url):
    page = visit(url)
    one(page, "[name=expression]").send_keys(Keys.LEFT, "x", Keys.RIGHT)
    assert one(page, "[name=expression]").get_property("value").endswith("tx)")
    assert "Start" in one(page, "#status").text


def test_a_mistake_is_named_and_what_was_typed_stays_text(visit, url):
    page, typed = visit(url), '</textarea><img src="x"> &amp;'
    compute(page, expression=typed)
    assert "cannot read '</textarea><img" in one(page, "[role=alert]").text
    assert one(page, "[name=expression]").get_property("value") == typed
    assert page.execute_script("return document.images.length") == 0
    assert all("400" in entry["message"] for entry in page.get_log("browser"))
    compute(page, expression="tanh(x)")
    assert texts(page, "article h3 code") == ["tanh"]


def test_an_example_opens_from_its_link_without_scripts(visit, url):
    page = visit(url, scripts=False)
    one(page, "form summary").click()
    follow(page, page.find_element("link text", "Cancellation"))
    one(page, "#roundings summary").click()
    assert texts(page, "#roundings td")[:3] == ["100000000.0 + 1.0", "100000001", "100000000"]
