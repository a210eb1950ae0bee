"""Imports an agent and prints what it is given, as a JSON list.

Usage: FRAMEWORK FILE.py:NAME...

VAREK runs this confined, in the project's folder. It imports no framework itself: classes are known by name.
"""

from __future__ import annotations

import asyncio
import functools
import gc
import importlib
import inspect
import json
import os
import platform
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

Need = dict[str, object]

PROJECT = Path.cwd()
MOST_OBJECTS = 1_000_000
KEYS = ["OPENAI", "AZURE_OPENAI", "ANTHROPIC", "GOOGLE", "GEMINI", "GROQ", "MISTRAL", "COHERE", "TAVILY"]
# Where the clients of model providers keep their address, by the name of a class that they have.
CLIENTS = {
    "BaseClient": ["base_url", "meta.endpoint_url"],
    "ChatAnthropic": ["anthropic_api_url"],
    "ChatMistralAI": ["endpoint"],
    "ChatGoogleGenerativeAI": ["client._api_client._http_options.base_url"],
    "ChatOllama": ["_client._client.base_url"],
}
READING_TOOLS = {"ReadFileTool", "ListDirectoryTool", "FileSearchTool"}


def is_a(thing: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(thing).__mro__)


def dig(thing: object, path: str) -> Any:
    """Follows dotted attributes or keys, to None if one is missing."""
    for name in path.split("."):
        thing = thing.get(name) if isinstance(thing, Mapping) else getattr(thing, name, None)
    return thing


def is_own(file: object) -> bool:
    """Whether a file is the project's, and not that of a package installed inside it."""
    return isinstance(file, str) and Path(file).is_relative_to(PROJECT) and "site-packages" not in file


def load(entry: str) -> object:
    """What FILE.py:NAME or MODULE:NAME names. A function is called, since it makes the agent."""
    module, _, name = entry.rpartition(":")
    if not module:
        sys.exit(f"{entry!r} is not FILE.py:NAME")
    if module.endswith(".py"):
        file = (PROJECT / module).resolve(strict=True)
        root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
        sys.path.insert(0, str(root))
        module = ".".join(file.relative_to(root).with_suffix("").parts)
    made: Any = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    if inspect.isfunction(made):
        wanted = [it for it in inspect.signature(made).parameters.values() if it.default is it.empty]
        made = made(*({} for _ in wanted))
    if inspect.iscoroutine(made):
        return asyncio.run(made)
    if is_a(made, "AbstractAsyncContextManager"):
        return asyncio.new_event_loop().run_until_complete(made.__aenter__())
    return made.__enter__() if is_a(made, "AbstractContextManager") else made


def reachable(root: object) -> Iterator[object]:
    """What the root and the project's own modules lead to, without entering other modules or their classes."""
    own = [it for it in list(sys.modules.values()) if is_own(getattr(it, "__dict__", {}).get("__file__"))]
    seen: dict[int, object] = {}
    pending: deque[object] = deque([root, *(value for module in own for value in vars(module).values())])
    while pending:
        thing = pending.popleft()
        if id(thing) in seen or issubclass(type(thing), (type, types.ModuleType, types.FrameType)):
            continue
        if len(seen) == MOST_OBJECTS:
            sys.exit(f"the agent holds more than {MOST_OBJECTS} objects")
        seen[id(thing)] = thing
        yield thing
        if type(thing) is types.FunctionType:
            pending.extend([thing.__closure__, thing.__defaults__, thing.__kwdefaults__, thing.__dict__])
        else:
            pending.extend(gc.get_referents(thing))


def note(text: str) -> Need:
    return {"kind": "note", "text": text}


def gap(text: str) -> Need:
    return {"kind": "gap", "text": text}


def host(label: str, url: object) -> Need:
    return {"kind": "host", "label": label, "url": str(url)}


def model_hosts(things: Iterable[object]) -> Iterator[Need]:
    for thing in things:
        paths = [path for name, paths in CLIENTS.items() if is_a(thing, name) for path in paths]
        for url in filter(None, (str(dig(thing, path) or "") for path in paths)):
            yield host("model", url)


def server(name: str, settings: object, is_sse: bool, tools: object = None) -> Need:
    url = dig(settings, "url")
    if url is None:
        return {"kind": "stdio_server", "name": name, "command": str(dig(settings, "command"))}
    if is_sse:
        return host(f"mcp_{name}", url)
    return {"kind": "http_server", "name": name, "url": str(url), "tools": tools}


def langgraph(graph: object) -> Iterator[Need]:
    if not (is_a(graph, "Pregel") or is_a(graph, "StateGraph")):
        sys.exit(f"the entry is a {type(graph).__name__}, not a graph")
    things = list(reachable(graph))
    hosts = list(model_hosts(things))
    yield from hosts or [gap("the model's host, since importing made no client; give it with --model-host")]
    for thing in things:
        if is_a(thing, "MultiServerMCPClient"):
            for name, settings in dig(thing, "connections").items():
                yield server(name, settings, dig(settings, "transport") == "sse")
        elif is_a(thing, "BaseFileToolMixin") and dig(thing, "root_dir"):
            write = type(thing).__name__ not in READING_TOOLS
            path = str((PROJECT / dig(thing, "root_dir")).resolve())
            yield {"kind": "folder", "label": dig(thing, "name"), "path": path, "write": write}
        elif is_a(thing, "BaseFileToolMixin"):
            yield gap(f"the files of the tool {dig(thing, 'name')}, which has no root_dir")
        elif is_a(thing, "BaseTool"):
            yield note(f"the tool {dig(thing, 'name')} runs in the agent's own process")


def agents_from(first: object) -> list[Any]:
    """The agent, and all that it hands off to or uses as tools."""
    agents: list[Any] = [first]
    for agent in agents:
        handed = [it._agent_ref() if dig(it, "_agent_ref") else it for it in agent.handoffs]
        for other in [*handed, *(dig(tool, "_agent_instance") for tool in agent.tools)]:
            if is_a(other, "Agent") and not any(other is known for known in agents):
                agents.append(other)
    return agents


def openai_agents(first: object) -> Iterator[Need]:
    if not is_a(first, "Agent"):
        sys.exit(f"the entry is a {type(first).__name__}, not an Agent")
    client = importlib.import_module("agents.models._openai_shared").get_default_openai_client()
    usual = dig(client, "base_url") or os.environ.get("OPENAI_BASE_URL", "https://api.openai.com")
    for agent in agents_from(first):
        yield note(f"agent {agent.name}")
        url = dig(agent.model, "_client.base_url") or dig(agent.model, "base_url")
        is_usual = "/" not in str(agent.model or "").removeprefix("openai/")
        if url or (is_usual and isinstance(agent.model, (str, type(None)))):
            yield host("model", url or usual)
        else:
            yield gap(f"the host of {agent.name}'s model; give it with --model-host")
        for each in agent.mcp_servers:
            tools = dig(each, "tool_filter.allowed_tool_names")
            yield server(each.name, dig(each, "params"), is_a(each, "MCPServerSse"), tools)
        for tool in agent.tools:
            yield note(f"the tool {dig(tool, 'name')} runs in the agent's own process, or at its provider")
    tracing = importlib.import_module("agents.tracing").get_trace_provider()
    if not is_a(tracing.create_trace("plan"), "NoOpTrace"):
        yield host("traces", "https://api.openai.com")


def runtime() -> Iterator[Need]:
    """The interpreter's own files, in its virtual environment and in the installation behind that."""
    for prefix in sys.prefix, sys.base_prefix:
        for name in "bin/", "lib/", f"{sys.platlibdir}/", "pyvenv.cfg":
            if os.access(path := os.path.join(prefix, name), os.F_OK):
                yield {"kind": "runtime", "path": path}


def main(framework: str, entries: list[str]) -> None:
    # Whatever the project prints goes to standard error.
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for provider in KEYS:
        os.environ.setdefault(f"{provider}_API_KEY", "placeholder")
    sys.path[:0] = [str(PROJECT), str(PROJECT / "src")]
    describe = langgraph if framework == "langgraph" else openai_agents
    needs = list(runtime())
    for entry in entries:
        needs.extend(describe(load(entry)))
    if "openai" in sys.modules or "anthropic" in sys.modules:
        # Their clients do this at their first request. It launches `uname`, which this run's stream will show.
        platform.platform()
    json.dump(needs, report)
    report.close()
    # The project's threads and exit handlers are not waited for.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
