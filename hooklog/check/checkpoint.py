"""Did `load_state_dict(strict=False)` match next to nothing?"""

from hooklog.check import loading
from hooklog.check.loading import Load
from hooklog.check.results import Result, found, not_checked, passed
from hooklog.core.model.selection import ROOT, unwrap

# As a share both of the checkpoint's keys and of the module's. An adapter or a backbone matches all of one side.
_NEXT_TO_NOTHING = 0.1


def check(names: dict[int, str]) -> Result:
    if loading.loads is None:
        return not_checked("only the hooklog check command sees load_state_dict")
    loads = [load for load in loading.loads if _modules_of(load) & names.keys()]
    if not loads:
        return not_checked("load_state_dict was not called on the model")
    sound = [load for load in loading.loads if not _has_failed(load)]
    for load in filter(_has_failed, loads):
        # A script may try several prefixes, or offer one checkpoint to each part of a model.
        if not any(_modules_of(load) & _modules_of(other) or other.given == load.given for other in sound):
            module = load.module()
            return found(ROOT if module is None else names.get(id(unwrap(module)), ROOT), _message(load))
    return passed()


def _modules_of(load: Load) -> set[int]:
    module = load.module()
    return set() if module is None else set(map(id, module.modules()))


def _has_failed(load: Load) -> bool:
    matched = len(load.given) - len(load.unexpected)
    return bool(load.missing) and matched <= _NEXT_TO_NOTHING * min(len(load.given), matched + len(load.missing))


def _message(load: Load) -> str:
    has = f"has keys such as {load.unexpected[0]}" if load.unexpected else "is empty"
    return (
        f"load_state_dict(strict=False) at {load.line} matched {len(load.given) - len(load.unexpected):,} of "
        f"{len(load.given):,} keys, so the model trains from its initial weights. The checkpoint {has}, and the model "
        f"wants {load.missing[0]}. Look for a prefix such as module. or _orig_mod., or weights that lie one level down."
    )
