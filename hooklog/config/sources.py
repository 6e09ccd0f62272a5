"""Build one `Config` from an object, a mapping or a YAML file, and the options given beside it."""

import codecs
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from hooklog.config import checks
from hooklog.config.options import Config, check_option
from hooklog.errors import ConfigError

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str] | None

MAX_FILE_BYTES = 256 * 1024
_MAX_BRACKETS = 1000
_CORE_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "seq", "map")}
# What word processors and web pages put in place of a space or a quote.
_TYPOGRAPHY = str.maketrans({"\xa0": " ", "\ufeff": None, "\u200b": None, "“": '"', "”": '"', "‘": "'", "’": "'"})


def resolve(source: ConfigSource, options: Mapping[str, Any]) -> Config:
    if isinstance(source, Config):
        return dataclasses.replace(source, **options)
    if isinstance(source, str | os.PathLike):
        source = _load(Path(source).expanduser())
    elif source is not None and not isinstance(source, Mapping):
        raise checks.refuse("config", source, "a hooklog.Config, a mapping or the path of a YAML file")
    return Config(**{str(name): value for name, value in {**(source or {}), **options}.items()})


def _load(path: Path) -> dict[str, Any]:
    root = _parse(path, _read(path))
    if root is None or (isinstance(root, yaml.ScalarNode) and checks.is_none(root.value)):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(
            f"{path}, line {root.start_mark.line + 1}: expected lines such as 'every: 50', "
            "with a colon and a space after each name."
        )
    options: dict[str, Any] = {}
    for key, node in root.value:
        try:
            name = _name(key, taken=options)
            options[name] = check_option(name, _value(node))
        except ConfigError as error:
            raise ConfigError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return options


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config file {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_FILE_BYTES // 1024} kB. Is it a hooklog config?")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if wide else ("utf-8", "cp1252"):
        try:
            return data.decode(encoding).translate(_TYPOGRAPHY)
        except UnicodeDecodeError:
            continue
    raise ConfigError(f"{path} is not text. Save it as UTF-8.")


def _parse(path: Path, text: str) -> yaml.Node | None:
    """Nodes, never objects: nothing in a file can run, and the layer "1.10" does not become the number 1.1."""
    if text.count("[") + text.count("{") - text.count("]") - text.count("}") > _MAX_BRACKETS:
        raise ConfigError(f"{path} is nested too deeply to be a hooklog config.")
    # YAML refuses a tab even where it cannot change the meaning.
    text = "\n".join(line.rstrip().expandtabs(4) for line in text.splitlines())
    try:
        node: yaml.Node | None = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = " ".join(part for part in (error.context, error.problem) if part)
        hint = ' Put a glob that starts with * in quotes: "*.attn".' if "alias" in cause else ""
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML: {cause}.{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: a control character. Save the file as UTF-8 text.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply to be a hooklog config.") from None
    return node


def _name(key: yaml.Node, taken: Mapping[str, object]) -> str:
    name = str(_scalar(key)).strip().lower().replace("-", "_").replace(" ", "_")
    if name in taken:
        raise ConfigError(f"{name} is set twice. Keep one of the two.")
    return name


def _value(node: yaml.Node) -> Any:
    _refuse_tag(node)
    if isinstance(node, yaml.SequenceNode):
        return [_scalar(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        mapping: dict[str, Any] = {}
        for key, item in node.value:
            mapping[_name(key, taken=mapping)] = _scalar(item)
        return mapping
    return _scalar(node)


def _scalar(node: yaml.Node) -> str | None:
    _refuse_tag(node)
    if not isinstance(node, yaml.ScalarNode):
        raise ConfigError("expected a plain value here. A class filter is 'type:Linear', with no space.")
    return None if node.style is None and checks.is_none(node.value) else str(node.value)


def _refuse_tag(node: yaml.Node) -> None:
    if node.tag not in _CORE_TAGS:
        raise ConfigError(f"the YAML tag {node.tag} is not allowed. A config file holds plain values only.")
