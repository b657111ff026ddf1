"""Headless Chromium. A missing program fails the tests; it does not skip them."""

import os
import shutil

import pytest
from selenium import webdriver

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def program(name):
    return shutil.which(name) or pytest.fail(f"make check-page needs {name} on the PATH")


@pytest.fixture
def dot():
    return program("dot")


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in [*FLAGS, f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]:
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    # Given a driver, Selenium downloads none.
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def visit(browser):
    """Opens a file or URL. The test fails if the page logs an error, such as a policy's breach."""

    def visit(path, *, phone=False, scheme="light", scripts=True):
        width, height = (360, 740) if phone else (1366, 768)
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": phone}
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.get("about:blank")
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        browser.get(path if isinstance(path, str) else path.as_uri())
        return browser

    yield visit
    assert browser.get_log("browser") == []
