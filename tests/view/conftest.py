import pytest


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
    page.on("pageerror", lambda error: "hooklog" in (error.stack or "") and problems.append(error))
    page.on("dialog", problems.append)
    yield page
    page.close()
    assert problems == []
