"""Build one `Config` from an object, a mapping or a YAML file, and the options given beside it."""

import codecs
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import yaml

from hooklog.config import checks
from hooklog.config.options import Config, check_option, refuse_unknown
from hooklog.errors import ConfigError

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None

MAX_FILE_BYTES = 256 * 1024
_MAX_DEPTH = 16
_MAX_ALIASES = 100
_CORE_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map")}
# What word processors and web pages put in place of a space or a quote.
_TYPOGRAPHY = str.maketrans({"\xa0": " ", "\ufeff": None, "\u200b": None, "“": '"', "”": '"', "‘": "'", "’": "'"})
_MISTYPED_LINE = re.compile(r"^\w+(:\S| *=| +[^\s:#][^:\n]*$)", re.MULTILINE)
_MARKDOWN_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_LINE_FORM = "expected a line such as 'every: 50', with a colon and a space after the name."


def resolve(source: ConfigSource, options: Mapping[str, Any]) -> Config:
    if isinstance(source, Config):
        return dataclasses.replace(source, **options)
    if isinstance(source, str | os.PathLike):
        source = _load(os.path.expanduser(source))
    elif source is not None and not isinstance(source, Mapping):
        raise checks.refuse("config", source, "a hooklog.Config, a mapping or the path of a YAML file")
    return Config(**{str(name): value for name, value in {**(source or {}), **options}.items()})


class _LineError(Exception):
    """A fault in a file. `line` counts from 0, as YAML's marks do."""

    def __init__(self, line: int, cause: str) -> None:
        self.line, self.cause = line, cause


def _load(path: str) -> dict[str, Any]:
    try:
        return _options(_parse(_read(path)))
    except _LineError as error:
        raise ConfigError(f"{path}, line {error.line + 1}: {error.cause}") from None


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES // 1024} kB. Is it a hooklog config?")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if wide else ("utf-8", "cp1252"):
        try:
            text = data.decode(encoding).translate(_TYPOGRAPHY)
        except UnicodeDecodeError:
            continue
        # YAML refuses a tab even where it cannot change the meaning.
        text = "\n".join(line.rstrip().expandtabs(4) for line in text.splitlines())
        return _MARKDOWN_FENCE.sub("", text)
    raise ConfigError(f"{path} is not text. Save it as UTF-8.")


class _BoundedLoader(yaml.BaseLoader):
    """Stops a small file from standing for a huge or a bottomless one."""

    _depth = _aliases = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._aliases += isinstance(event, yaml.AliasEvent)
        if self._aliases > _MAX_ALIASES:
            raise _LineError(event.start_mark.line, f"more than {_MAX_ALIASES} aliases. Write the values out.")
        if self._depth > _MAX_DEPTH:
            raise _LineError(event.start_mark.line, "nested too deeply to be a hooklog config.")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


def _parse(text: str) -> yaml.Node | None:
    """Nodes, never objects: nothing in a file can run, and the layer "1.10" does not become the number 1.1."""
    try:
        documents: list[yaml.Node] = [node for node in yaml.compose_all(text, _BoundedLoader) if not _is_blank(node)]
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise _LineError(line, "a control character. Save the file as UTF-8 text.") from None
    if len(documents) > 1:
        raise _LineError(documents[1].start_mark.line, "a second document begins here. Remove the '---' above it.")
    return documents[0] if documents else None


def _explain(error: yaml.MarkedYAMLError, text: str) -> _LineError:
    mark = error.problem_mark or error.context_mark
    # YAML reads `every:50` as the start of a long text, and only stumbles on a later line.
    if mistyped := _MISTYPED_LINE.search(text, 0, mark.index if mark else 0):
        return _LineError(text.count("\n", 0, mistyped.start()), _LINE_FORM)
    line = mark.line if mark else 0
    cause = ", ".join(part for part in (error.context, error.problem) if part)
    if "alias" in cause:
        cause += '. Put a glob that starts with * in quotes: "*.attn"'
    elif "escape" in cause:
        cause += ". Put text that holds a backslash in single quotes"
    elif error.context_mark and 0 < error.context_mark.line < line:
        cause += f". It begins on line {error.context_mark.line + 1}"
    return _LineError(line, f"not valid YAML: {cause}.")


def _options(root: yaml.Node | None) -> dict[str, Any]:
    if root is None:
        return {}
    with _blaming(root):
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(_LINE_FORM)
    options: dict[str, Any] = {}
    for key, node in root.value:
        with _blaming(key):
            name = _name(key, taken=options)
            refuse_unknown([name])
            options[name] = _checked(name, _value(name, node))
    return options


def _checked(option: str, value: object) -> Any:
    try:
        return check_option(option, value)
    except ConfigError:
        if value is not None:
            raise
        raise ConfigError(f"{option} has no value. Give it one, or remove the line to get the default.") from None


def _value(option: str, node: yaml.Node) -> Any:
    """Each member is also checked alone, so that an error names its own line."""
    _refuse_tag(node)
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            with _blaming(item):
                check_option(option, [_scalar(item)])
        return [_scalar(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        mapping: dict[str, Any] = {}
        for key, item in node.value:
            with _blaming(key):
                name = _name(key, taken=mapping)
                _refuse_tag(item)
                mapping[name] = [*map(_scalar, item.value)] if isinstance(item, yaml.SequenceNode) else _scalar(item)
                check_option(option, {name: mapping[name]})
        return mapping
    return _scalar(node)


def _name(key: yaml.Node, taken: Mapping[str, object]) -> str:
    name = str(_scalar(key)).strip().lower().replace("-", "_").replace(" ", "_")
    if name in taken:
        raise ConfigError(f"{name} is set twice. Keep one of the two.")
    return name


def _scalar(node: yaml.Node) -> str | None:
    _refuse_tag(node)
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError("expected a plain value here. A class filter is 'type:Linear', with no space.")
    return None if _is_blank(node) else str(node.value)


def _is_blank(node: yaml.Node) -> bool:
    is_unquoted = isinstance(node, yaml.ScalarNode) and node.style is None
    return is_unquoted and node.tag in _CORE_TAGS and checks.is_none(node.value)


def _refuse_tag(node: yaml.Node) -> None:
    if node.tag not in _CORE_TAGS:
        raise ConfigError(f"the YAML tag {node.tag} is not allowed. A config file holds plain values only.")


@contextmanager
def _blaming(node: yaml.Node) -> Iterator[None]:
    try:
        _refuse_tag(node)
        yield
    except ConfigError as error:
        raise _LineError(node.start_mark.line, str(error)) from None
