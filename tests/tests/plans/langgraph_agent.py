"""A graph that lets its model read one note."""

import os
from pathlib import Path

from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import SecretStr


@tool
def read_note() -> str:
    """Reads the note."""
    return Path("note.txt").read_text()


model = ChatOpenAI(base_url=os.environ["MODEL_URL"], api_key=SecretStr("none")).bind_tools([read_note])


def think(state: MessagesState) -> dict[str, list[BaseMessage]]:
    return {"messages": [model.invoke(state["messages"])]}


builder = StateGraph(MessagesState)
builder.add_node("think", think).add_node("tools", ToolNode([read_note]))
builder.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
graph = builder.compile()

if __name__ == "__main__":
    question: MessagesState = {"messages": [HumanMessage("What does the note say?")]}
    print(graph.invoke(question)["messages"][-1].content)
