"""Both ends of a remote MCP session, made with the official SDK: `serve`, or `call URL TOOL...`."""

import asyncio
import sys

from mcp import Client, MCPError


def serve() -> None:
    import uvicorn
    from mcp.server.mcpserver import Context, MCPServer

    server = MCPServer("tools")

    def called(tool: str) -> str:
        with open("tools.log", "a") as out:
            out.write(tool + "\n")
        return tool + " done"

    @server.tool()
    def search() -> str:
        return called("search")

    @server.tool()
    def erase() -> str:
        return called("erase")

    @server.tool()
    async def confer(context: Context) -> str:
        await context.session.send_ping()
        return called("confer")

    app = server.streamable_http_app(host="192.0.2.10")
    uvicorn.run(app, host="192.0.2.10", port=8443, ssl_certfile="server.crt", ssl_keyfile="server.key")


async def call(url: str, tools: list[str]) -> None:
    # Only the older protocol lets a server ask its client something.
    async with Client(url, mode="legacy" if "confer" in tools else "auto") as client:
        for tool in tools:
            try:
                print(tool, (await client.call_tool(tool)).structured_content)
            except MCPError as error:
                print(tool, "error", error.code)


if sys.argv[1] == "serve":
    serve()
else:
    asyncio.run(call(sys.argv[2], sys.argv[3:]))
