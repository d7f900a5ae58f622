"""Runs `strop ui` in a process of its own, and drives it with Chromium."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from rollout_servers import until
from strop.ui.jobs import Jobs

PATIENCE = 120_000  # milliseconds
QUIET_BROWSER = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=PATIENCE)


class WebUi:
    def __init__(self, folder, *flags, variables=None):
        self.folder, self.flags, self.port = folder, list(map(str, flags)), 0
        self.runs, self.log = folder / "runs", folder / "ui.log"
        self.variables = os.environ | (variables or {})

    def start(self):
        """Again after `kill`, it listens on the same port."""
        command = [sys.executable, "-m", "strop", "ui", "--port", str(self.port), *self.flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, stderr=log, env=self.variables
            )

        def address():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"at (http://127.0.0.1:(\d+))\n", self.log.read_text())

        self.url, self.port = until(address).groups()

    def kill(self):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()


@contextmanager
def web_ui(folder, *flags, **settings):
    ui = WebUi(folder, *flags, **settings)
    ui.start()
    try:
        yield ui
    finally:
        for job in Jobs(ui.runs).of_kind("*"):
            job.kill()
        ui.kill()


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "The browser tests need chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET_BROWSER)


class Visitor:
    def __init__(self, browser, url, **settings):
        settings = {"viewport": {"width": 1280, "height": 900}} | settings
        self.page, self.url = browser.new_page(**settings), url
        self.page.set_default_timeout(PATIENCE)
        self.requests, self.errors = [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.reload()

    def reload(self):
        self.page.goto(self.url)
        expect(self.box("train-output_dir")).not_to_have_value("")

    def at(self, name):
        return self.page.locator(f"#{name}")

    def box(self, name):
        return self.at(name).locator("input, textarea").first

    def tab(self, title):
        self.page.get_by_role("tab", name=title, exact=True).click()

    def press(self, label, within=None):
        place = self.at(within) if within else self.page
        place.get_by_role("button", name=label, exact=True).filter(visible=True).first.click()

    def unfold(self, title):
        self.page.locator("button.label-wrap", has_text=title).filter(visible=True).click()

    def pick(self, name, choice):
        self.box(name).click()
        self.page.get_by_role("option", name=choice, exact=True).click()
        self.box(name).blur()

    def fill(self, command, **values):
        for name, value in values.items():
            self.box(f"{command}-{name}").fill(str(value))
