"""Run `hooklog` once for each line of input, which holds a folder and arguments as JSON. Prints each exit code.

Forking spares each its own import of torch. The copy leaves through the interpreter's ordinary exit.
"""

import contextlib
import gc
import importlib
import json
import os
import sys

from hooklog.cli import main

with contextlib.redirect_stdout(sys.stderr):
    for name in ("torch._dynamo", "hooklog.session", *sys.argv[1:]):
        importlib.import_module(name)
gc.freeze()

for line in sys.stdin:
    if process := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]), flush=True)
        continue
    folder, arguments = json.loads(line)
    os.chdir(folder)
    for stream, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream)
    sys.exit(main(arguments))
