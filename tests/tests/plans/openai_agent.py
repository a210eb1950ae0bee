"""An agent that reads one note, and could hand off to another that has an MCP server."""

import os
from pathlib import Path

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, handoff, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI


@function_tool
def read_note() -> str:
    """Reads the note."""
    return Path("note.txt").read_text()


set_tracing_disabled(True)
model = OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=os.environ["MODEL_URL"], api_key="none"))
wiki = MCPServerStreamableHttp({"url": "https://wiki.test/mcp"}, tool_filter={"allowed_tool_names": ["ask"]})
expert = Agent(name="expert", model=model, mcp_servers=[wiki])
agent = Agent(name="reader", model=model, tools=[read_note], handoffs=[handoff(expert)])

if __name__ == "__main__":
    print(Runner.run_sync(agent, "What does the note say?").final_output)
