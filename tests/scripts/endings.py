"""Train five steps and end in each way named, in a process for each. Prints their exit codes."""

import multiprocessing
import os
import signal
import sys
import time

from support import Logged, mlp, train

from hooklog import watch


def in_a_child(function, *arguments):
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join()
    return child.exitcode


def main(folder, ending):
    model = mlp()
    watch(model, folder, every=1)
    train(model, 5)
    if ending == "exception":
        raise ZeroDivisionError
    if ending == "interrupt":
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model[2].register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGINT) or time.sleep(60))
        train(model, 1)
    if ending == "kill":
        while len(Logged(folder).steps()) < 5:
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)
    if ending == "fork":
        sys.exit(in_a_child(train, model, 30))


# Forking spares each its own import of torch. The copy leaves through the interpreter's ordinary exit.
root, *endings = sys.argv[1:]
for ending in endings:
    if process := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]), flush=True)
        continue
    if ending == "multiprocessing":
        in_a_child(main, f"{root}/{ending}", "exception")
    else:
        main(f"{root}/{ending}", ending)
    break
