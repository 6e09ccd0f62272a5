import json
import re

import pytest

from hooklog.cli import main
from hooklog.view import text


@pytest.fixture(scope="module")
def browser():
    from serving import chromium

    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1300, "height": 800})
    page.set_default_timeout(60_000)
    problems = []
    page.on("pageerror", lambda error: re.search("hooklog|file:", error.stack or "") and problems.append(error))
    page.on("dialog", problems.append)
    yield page
    page.close()
    assert problems == []


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        output = capsys.readouterr()
        if "--json" in arguments:
            return json.loads(output.out, parse_constant=pytest.fail)
        lines = output.out.splitlines()
        is_free = {"--all", "--markdown"} & set(arguments) or "runs, " in output.out.partition("\n")[0]  # a sweep
        assert is_free or (len(lines) <= 60 and max(map(text.width_of, lines), default=0) <= 120)
        return "\n".join(" ".join(line.split()) for line in lines) or output.err

    return run
