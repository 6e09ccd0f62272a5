"""The HTML around a run's contents: the tab's style and script, inline."""

import base64
import hashlib
import html
import re
from functools import cache
from importlib import resources
from pathlib import Path

from hooklog.errors import RunError
from hooklog.view.events import StoredRun
from hooklog.view.page.contents import contents_of, name_of
from hooklog.view.verdict import verdict_of

_GENERATOR = '<meta name="generator" content="hooklog">'
_IMPORT = re.compile(r'^import \{([^}]*)\} from "\./([\w.]+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=(?:async )?(?:const|function|class) (\w+))|^export \{([^}]*)\};$", re.MULTILINE)
_STAND_INS = {"transport.js": "embedded.js"}


def page_of(run: StoredRun, step: int | None = None) -> str:
    """The page's HTML, which opens on what changed at `step`, if one is given.

    The user's text is compressed with the figures, and so can never be taken for markup. The policy at the top lets
    the browser run this one script and fetch nothing.
    """
    script = _script()
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:"
    verdict = verdict_of(run)
    lines = [verdict.headline, *map(str, run.catalog.findings[:20]), verdict.limits, "The charts need JavaScript."]
    return "\n".join(
        [
            f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n{_GENERATOR}',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>hooklog report of {html.escape(name_of(run))}</title>",
            f"<style>\n{_static('style.css')}</style>\n<body>",
            f"<noscript>{''.join(f'<p>{html.escape(line)}</p>' for line in lines)}</noscript>",
            f'<script id="contents" type="text/plain">{base64.b64encode(contents_of(run, step)).decode()}</script>',
            f"<script>{script}</script>\n",
        ]
    )


def write_page(run: StoredRun, path: str, step: int | None = None) -> int:
    """Gives the size in bytes."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise RunError(f"{path} is a folder. --html takes the name of the file to write, such as report.html.")
    if file.is_file() and file.stat().st_size and file.suffix.lower() not in (".html", ".htm"):
        with file.open("rb") as stream:
            if _GENERATOR.encode() not in stream.read(200):
                raise RunError(f"{path} is no HTML file, and would be lost. Give --html a name such as report.html.")
    page = page_of(run, step).encode(errors="replace")
    file.parent.mkdir(parents=True, exist_ok=True)
    return file.write_bytes(page)


def _static(name: str) -> str:
    return (resources.files("hooklog.view.dashboard") / "static" / name).read_text(encoding="utf-8")


@cache
def _script() -> str:
    """The tab's modules as one script, each in a function of its own. A page on disk may not import modules."""
    bodies: dict[str, str] = {}

    def add(name: str) -> None:
        source = _static(_STAND_INS.get(name, name))
        for _, imported in _IMPORT.findall(source):
            if imported not in bodies:
                add(imported)
        exports = ", ".join(declared or listed for declared, listed in _EXPORT.findall(source))
        body = _EXPORT.sub("", _IMPORT.sub(r'const {\1} = modules["\2"];', source))
        bodies[name] = f'modules["{name}"] = (() => {{\n{body}return {{ {exports} }};\n}})();\n'

    add("page.js")
    return '"use strict";\nconst modules = {};\n' + "".join(bodies.values())
