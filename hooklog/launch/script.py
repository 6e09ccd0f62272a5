"""Run a script or a module in this process, as the `python` command would."""

import builtins
import importlib.abc
import importlib.machinery
import importlib.util
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

from hooklog.errors import ConfigError


def prepare(command: Sequence[str], is_module: bool) -> Callable[[], None]:
    """`command` is the script or module, and then its arguments."""
    if not command:
        raise ConfigError("Name a script to run, as in: hooklog run train.py --epochs 3")
    if not (is_module or os.path.exists(command[0])):
        raise ConfigError(f"There is no script {command[0]}. Check the path, or use -m for a module.")
    return partial(_run, list(command), is_module)


def _run(command: list[str], is_module: bool) -> None:
    # `runpy`'s public functions take `__main__` away again as they return, before exit handlers and threads end.
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.argv, path = command, os.path.abspath(command[0])
    try:
        if is_module:
            _import_first_from(os.getcwd())
            run_as_main(command[0])
        elif pkgutil.get_importer(path) is not None:  # a folder or a zip file
            sys.path[0] = path
            run_as_main("__main__", alter_argv=False)
        else:
            _import_first_from(os.path.dirname(os.path.realpath(path)))
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __loader__=loader, __cached__=None)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except BaseException as error:
        own, report = error.__traceback__ and error.__traceback__.tb_next, sys.excepthook
        sys.excepthook = lambda kind, value, _: report(kind, value.with_traceback(own), own)
        raise


def _import_first_from(folder: str) -> None:
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = folder


def after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportListener(name, then))


class _ImportListener(importlib.abc.MetaPathFinder):
    """Calls a function as soon as the script has imported a certain module."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._is_finding = name, then, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            # Libraries look a package up without importing it, so this stays until the import really happens.
            spec.loader.exec_module = partial(self._execute, spec.loader)  # type: ignore[method-assign]
        return spec

    def _execute(self, loader: importlib.abc.Loader, module: ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(module)
        sys.meta_path.remove(self)
        self._then(module)
