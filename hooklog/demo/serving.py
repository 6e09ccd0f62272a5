"""Run TensorBoard on loopback, and open its Layers tab."""

import os
import re
import signal
import subprocess
import sys
import webbrowser

_ANNOUNCEMENT = re.compile(r"TensorBoard \S+ at (http://\S+)")
_FAILED = 2


def serve_run(folder: str, port: int | None) -> int:
    """Blocks until Ctrl-C. With no `port`, TensorBoard takes the first free one from 6006."""
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={folder}", "--host=127.0.0.1"]
    command += [] if port is None else [f"--port={port}"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as board:
        # By default a SIGTERM would end this process alone, and leave TensorBoard holding the port.
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return _follow(board)
        except KeyboardInterrupt:
            return 0
        finally:
            board.terminate()
            signal.signal(signal.SIGTERM, handler)


def _follow(board: "subprocess.Popen[str]") -> int:
    assert board.stdout is not None
    last_words = ""
    for line in board.stdout:
        last_words = line.strip() or last_words
        if announced := _ANNOUNCEMENT.search(line):
            address = f"{announced[1]}#hooklog"
            print(f"The Layers tab is at {address} (Ctrl-C stops it)", flush=True)
            if _has_desktop():
                webbrowser.open(address)
    if board.wait() == 0:
        return 0
    print(f"hooklog: error: TensorBoard stopped: {last_words}", file=sys.stderr)
    return _FAILED


def _has_desktop() -> bool:
    """Without one, `webbrowser` may start a text browser that takes over the terminal."""
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
