"""Turn a value as people type it into the value it means, or say what is wrong with it.

Each check takes the option's name and its value. Text is accepted everywhere, since files hold only text.
"""

import difflib
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

from hooklog.errors import ConfigError

Check = Callable[[str, Any], Any]

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def refuse(name: str, value: object, wanted: str) -> ConfigError:
    return ConfigError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def unknown(what: str, name: object, known: Iterable[str]) -> ConfigError:
    known = list(known)
    nearest = difflib.get_close_matches(str(name).lower()[:100], known, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return ConfigError(f"Unknown {what} {reprlib.repr(name)}.{hint} The choices are: {', '.join(known)}.")


def is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null", "~"))


def optional(check: Check) -> Check:
    return lambda name, value: None if is_none(value) else check(name, value)


def _as_number(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | str):
        return math.nan
    try:
        return float(value)
    except (ValueError, OverflowError):
        return math.nan


def whole(least: int, most: int | None = None) -> Check:
    wanted = f"a whole number from {least} " + ("up" if most is None else f"to {most:,}")

    def check(name: str, value: object) -> int:
        number = _as_number(value)
        if not (number.is_integer() and least <= number <= (math.inf if most is None else most)):
            raise refuse(name, value, wanted)
        return value if isinstance(value, int) else int(number)

    return check


def number(accepts: Callable[[float], bool], wanted: str) -> Check:
    def check(name: str, value: object) -> float:
        result = _as_number(value)
        if not (math.isfinite(result) and accepts(result)):
            raise refuse(name, value, wanted)
        return result

    return check


def share(name: str, value: object) -> float:
    is_percentage = isinstance(value, str) and value.strip().endswith("%")
    result = _as_number(str(value).strip()[:-1]) / 100 if is_percentage else _as_number(value)
    if not 0 < result <= 1:
        raise refuse(name, value, "a share above 0 and at most 1, such as 0.01")
    return result


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in _TRUTH:
        return _TRUTH[value.strip().lower()]
    raise refuse(name, value, "true or false")


def one_of(*choices: str) -> Check:
    def check(name: str, value: object) -> str:
        if isinstance(value, str) and value.strip().lower() in choices:
            return value.strip().lower()
        raise unknown(f"value for {name}", value, choices)

    return check
