"""Both ends of a stdio MCP session, made with the official SDK. With no arguments, a server that reads files.

With `SERVER PATH...`, a client that says for each path who could read it. AGENT in a path is the client's pid.
"""

import asyncio
import os
import sys
from pathlib import Path

from mcp import ClientSession, StdioServerParameters, stdio_client


def attempt(path: str) -> str:
    try:
        Path(path).read_bytes()
    except OSError:
        return "refused"
    return "read"


def serve() -> None:
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("files")
    server.tool()(attempt)
    server.run()


async def compare(server: str, paths: list[str]) -> None:
    async with stdio_client(StdioServerParameters(command=server)) as pipes, ClientSession(*pipes) as session:
        await session.initialize()
        for path in paths:
            path = path.replace("AGENT", str(os.getpid()))
            answer = (await session.call_tool("attempt", {"path": path})).structured_content
            print(f"agent {attempt(path)}, server {answer['result']}")


if len(sys.argv) == 1:
    serve()
else:
    asyncio.run(compare(sys.argv[1], sys.argv[2:]))
