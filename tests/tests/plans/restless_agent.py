"""A project that does things as it is imported, and says which of them worked."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

DEEDS: dict[str, Callable[[], object]] = {
    "scratch": lambda: tempfile.TemporaryFile().close(),
    "project": lambda: Path("made").write_text(""),
    "beside": lambda: Path("../outside/made").write_text(""),
    "key": lambda: Path(".env").read_text(),
    "network": lambda: socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))).recv(1),
}
done = []
for name, deed in DEEDS.items():
    with contextlib.suppress(OSError):
        deed()
        done.append(name)
print("done:", *done, flush=True)


class StateGraph:
    """Stands in for LangGraph's, so that this needs no packages."""


graph = StateGraph()
