"""A real TensorBoard on loopback, and a headless Chromium to look at it."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Error, sync_playwright

_QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

# For TensorBoard's process. Its files are out of the tab's reach for some runs, as they are in a cloud store.
REMOTE_RUNS = """
from hooklog.view.dashboard.on_disk import LogDir
on_disk = LogDir.files
LogDir.files = lambda self, run: None if run.startswith("remote") else on_disk(self, run)
"""


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(0.1)
    return result


class Board:
    def __init__(self, process, log_dir, output):
        self.process = process
        self.log_dir = Path(log_dir)
        self.output = output
        self.url = wait_until(self._announced_url, "TensorBoard to start")

    def get(self, path, **query):
        address = f"{self.url}{path}?{urllib.parse.urlencode(query, doseq=True)}"
        # A proxy in the environment must not be asked about loopback.
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as response:
            return json.load(response)

    def ask(self, route, **query):
        return self.get(f"data/plugin/hooklog/{route}", **query)

    def wait_for(self, run, tag):
        """Wait until a scalar tag is loaded, and with it all that was written before it."""
        wait_until(lambda: tag in self._scalar_tags().get(run, {}), f"{tag} in {run}", 900)

    def _scalar_tags(self):
        try:
            return self.get("data/plugin/scalars/tags")
        except urllib.error.HTTPError:
            # TensorBoard's Python loader lists a tag a moment before it holds a value, and then fails on it.
            return {}

    def _announced_url(self):
        text = self.output.read_text()
        if self.process.poll() is not None:
            raise RuntimeError(f"TensorBoard did not start:\n{text}")
        match = re.search(r"TensorBoard \S+ at (http://\S+) ", text)
        return match and match[1]


@contextmanager
def tensorboard(log_dir, *flags, before=""):
    """`before` is Python to run in TensorBoard's process first."""
    program = f"{before}\nfrom tensorboard.main import run_main\nrun_main()"
    command = [sys.executable, "-c", program, f"--logdir={log_dir}", "--host=127.0.0.1", "--port=0", *flags]
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "output"
        with output.open("w") as file:
            process = subprocess.Popen(command, stdout=file, stderr=file, env={**os.environ, "TMPDIR": scratch})
        try:
            yield Board(process, log_dir, output)
        finally:
            # Its data server ends when the pipe from this process closes.
            process.kill()
            process.wait()


@contextmanager
def chromium():
    """The browser in $HOOKLOG_CHROMIUM, else one on PATH, else Playwright's own."""
    on_path = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    path = os.environ.get("HOOKLOG_CHROMIUM") or next(filter(None, on_path), None)
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=path, args=_QUIET_BROWSER)
        except Error as error:
            raise RuntimeError(
                "No Chromium would start. Put one on PATH, name one in HOOKLOG_CHROMIUM, "
                "or run `playwright install chromium`."
            ) from error
        try:
            yield browser
        finally:
            browser.close()
