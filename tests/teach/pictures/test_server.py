"""`explain --serve`, over HTTP. tests/page has it in a browser."""

import html
import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest

import exactgrad as eg
from exactgrad.teach.expressions import FUNCTIONS
from exactgrad.teach.lessons import LESSONS
from exactgrad.teach.lessons.example import forward
from exactgrad.teach.pictures.playground import EXAMPLES, playground_html, sheet_of
from support.goldens import assert_refused, exactgrad
from support.page_server import serving


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


def get(port, path="/", headers=(), method="GET", **fields):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        query = f"?{urlencode(fields)}" if fields else ""
        connection.request(method, path + query, headers=dict(headers))
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def tape_of(page):
    return json.loads(re.search(r'application/json">(.*?)</script>', page)[1])


def test_it_listens_on_loopback_and_answers_only_to_its_own_name(server):
    port = server.server_port
    assert server.socket.getsockname()[0] == "127.0.0.1"
    assert get(port, headers={"Host": f"LocalHost:{port}"})[0] == 200
    for host in ("", "localhost", f"other.test:{port}", f"localhost.other.test:{port}"):
        status, text = get(port, headers={"Host": host})
        assert (status, "<html" in text) == (403, False)


def test_it_serves_nothing_but_its_pages(server):
    assert get(server.server_port, "/pyproject.toml")[0] == 404
    assert get(server.server_port, method="POST")[0] == 501
    assert get(server.server_port, headers={"Sec-Fetch-Dest": "image"}) == (204, "")
    assert get(server.server_port, "/lessons")[1].count("<article") == len(LESSONS)


def test_an_idle_connection_blocks_nobody(server):
    with socket.create_connection(server.server_address):
        assert get(server.server_port)[0] == 200


def test_the_gradients_are_the_librarys_in_the_order_of_the_caller():
    typed = {"inputs": "\ufeffx = [16777216, 1,\r\n 1, -16777216] # four", "expression": "sum(x)"}
    for order, total in (("runs", "0.0"), ("exact", "2.0")):
        with eg.use_order(order), serving() as server:
            tape = tape_of(get(server.server_port, **typed)[1])
        assert tape["entries"][-1]["value"]["rows"][0][0][0] == total
        assert [cell[0] for cell in tape["steps"][-1]["totals"][0][1]["rows"][0]] == ["1.0"] * 4


@pytest.mark.parametrize("title", EXAMPLES)
def test_each_step_has_its_own_roundings(title):
    page = playground_html(EXAMPLES[title])
    steps = tape_of(page)["steps"]
    bodies = re.findall(r'data-step="(\d+)"><tr><th[^>]*>(.*?), (\w+)<', page)
    assert len(bodies) > 1
    for number, op, phase in bodies:
        step = steps[int(number) - 1]
        expected = ("seed", None) if op == "starting from g" else (phase, op)
        assert (step["kind"], step["lesson"]) == expected


@pytest.mark.parametrize(
    ("inputs", "expression", "cause"),
    [
        ("x = 1", "open('made', 'w')", "no function 'open'"),
        ("x = 1", "x.backward()", "cannot be in a formula"),
        ("x = open('made', 'w')", "x", "is not a number"),
        ("x = 1", "x + z", "add z = 1"),
        ("x = 1", " ", "type an expression"),
        ("x = 1", "exp(x", "cannot read"),
        ("x = 1", "x[3]", "index"),
        ("1, 2", "x", "written as"),
        ("x = 1; x = 2", "x", "twice"),
        ("pi = 3", "pi", "constant"),
        ("x = []", "x", "0 elements"),
        ("x = 1,2\ng = 1,2,3", "-x", "output's shape"),
        ("x = 1,2\nw = 1,2,3", "x + w", "(3,)"),
        ("x = " + "[" * 9 + "1" + "]" * 9, "x", "9 axes"),
        ("x = " + "[" * 70 + "1" + "]" * 70, "x", "is not a number"),
        ("x = 1", "x == 1", "cannot be in a formula"),
        ("x = 17x17", "x", "289 elements"),
        ("x = 256x1\nw = 1x256", "x * w", "65,536 elements"),
        ("x = 1", "x = x + x\n" * 101, "100 operations"),
        ("x = 1", "x" + " " * 2000, "2,000 characters"),
    ],
)
def test_bad_input_is_named_and_kept(server, inputs, expression, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, page = get(server.server_port, inputs=inputs, expression=expression)
    assert status == 400
    assert cause in html.unescape(re.search(r'role="alert">(.*?)</p>', page)[1])
    kept = re.findall(r"<textarea.*?>\n(.*?)</textarea>", page, re.DOTALL)
    assert list(map(html.unescape, kept)) == [inputs, expression]
    assert not Path("made").exists()


def test_many_roundings_are_cut_short_and_said_to_be(server):
    page = get(server.server_port, inputs="x = 16x16", expression="x @ x")[1]
    assert page.count("<tr><td>") >= 2000
    assert "Only the first 2,000 roundings" in page


def test_a_lesson_starts_the_page_with_its_operation():
    for name in {name for name, _ in FUNCTIONS} & set(LESSONS):
        assert tape_of(playground_html(sheet_of(LESSONS[name])))["steps"][0]["lesson"] == name


@pytest.mark.parametrize("name", LESSONS)
def test_the_stepper_gives_each_operand_of_a_formula_its_own_name(name, tmp_path):
    with eg.teach.Tape() as tape:
        operands, y = forward(LESSONS[name])
    tape.name(out=y, **{f"my_{name}": x for name, x in operands.items()})
    tape.save_html(tmp_path / "tape.html")
    step = tape_of((tmp_path / "tape.html").read_text("utf-8"))["steps"][-1]
    if step["lesson"] == name:  # the others are made of several operations
        expected = {f"{d}{x}": f"{d}my_{x}" for x in operands for d in ("", "d")}
        assert dict(step["names"]) == expected | {"y": "out", "g": "dout"}


def test_the_command_serves_until_it_is_interrupted():
    command = [Path(sys.executable).with_name("exactgrad"), "explain", "relu", "-12.625", "--serve"]

    def hear_interrupts():  # which a job in the background starts without
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=hear_interrupts) as process:
        try:
            port = urlsplit(process.stdout.readline().split()[1].decode()).port
            assert "x = -12.625" in get(port)[1]
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0


def test_bad_options_are_refused(server):
    for words, cause in {
        f"--serve --port {server.server_port}": "cannot listen on port",
        "--port 8000": "needs --serve",
        "--serve --html p.html": "choose",
        "conv2d --serve": "cannot call conv2d",
        "rmsnorm eps=1 --serve": "these settings",
    }.items():
        assert_refused(exactgrad("explain", *words.split()), cause)
