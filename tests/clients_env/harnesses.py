"""Agents on public clients, each with its default settings. None of them knows of the gateway.

`python harnesses.py NAME FOLDER` plays one episode, and writes what it got to `FOLDER/result`. At its start
and in its tool, it waits for the test, by files in that folder.
"""

import asyncio
import json
import os
import sys
import time
import urllib.request
from pathlib import Path

MODEL, QUESTION = "reciter", "How is the weather in Oslo?"


def wait_at(place):
    (FOLDER / f"at {place}").touch()
    while not (FOLDER / f"past {place}").exists():
        time.sleep(0.05)


def weather(town: str) -> str:
    """Tells the weather in a town.

    Args:
        town: The town's name.
    """
    wait_at("tool")
    return f"It is cold in {town}."


def agents(api=None):
    import agents

    if api:
        agents.set_default_openai_api(api)
    agent = agents.Agent(name="Forecaster", model=MODEL, tools=[agents.function_tool(weather)])
    wait_at("start")
    result = agents.Runner.run_sync(agent, QUESTION)
    return [result.final_output, *(item.output for item in result.new_items if hasattr(item, "output"))]


def inspect():
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.model import get_model
    from inspect_ai.solver import generate, use_tools
    from inspect_ai.tool import ToolDef

    async def execute(town: str) -> str:
        return await asyncio.to_thread(weather, town)

    tool = ToolDef(execute, "weather", "Tells the weather.", {"town": "The town's name."})
    task = inspect_ai.Task([Sample(QUESTION)], solver=[use_tools(tool), generate()])
    get_model(f"openai-api/openai/{MODEL}")
    wait_at("start")
    (log,) = inspect_ai.eval(
        task, model=f"openai-api/openai/{MODEL}", log_dir=str(FOLDER / "logs"), display="none"
    )
    assert log.status == "success", log.error
    return [message.text for message in reversed(log.samples[0].messages)]


def langchain():
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, stream_chunk_timeout=5).bind_tools([forecast := tool(weather)])

    async def play():
        messages = [("user", QUESTION)]
        for _ in range(2):
            first, *chunks = [chunk async for chunk in model.astream(messages)]
            assert len(chunks) > 3
            messages.append(answer := sum(chunks, first))
            messages += map(forecast.invoke, answer.tool_calls)
        return [message.content for message in reversed(messages[1:])]

    wait_at("start")
    return asyncio.run(play())


def anthropic():
    import anthropic

    schema = {"type": "object", "properties": {"town": {"type": "string"}}}
    asked = {"model": MODEL, "max_tokens": 200, "tools": [{"name": "weather", "input_schema": schema}]}
    client, messages = anthropic.Anthropic(), [{"role": "user", "content": QUESTION}]
    wait_at("start")
    first = client.messages.create(**asked, messages=messages)
    call = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    return [client.messages.create(**asked, messages=messages).content[-1].text, call.input]


def openai():
    import openai

    reply = openai.OpenAI().chat.completions.create(
        model=MODEL, messages=[{"role": "user", "content": QUESTION}]
    )
    return [reply.choices[0].message.content, reply.model_extra["rl_checkpoint"][0]["reused_tokens"]]


HARNESSES = {
    "agents_on_chat": lambda: agents("chat_completions"),
    "agents_on_responses": agents,
    "inspect": inspect,
    "langchain": langchain,
    "anthropic": anthropic,
    "openai": openai,
}

if __name__ == "__main__":
    FOLDER = Path(sys.argv[2])
    result = {"got": HARNESSES[sys.argv[1]]()}
    if gateway := os.environ.get("RL_CHECKPOINT_GATEWAY"):
        with urllib.request.urlopen(f"{gateway}/rl-checkpoint/status") as response:
            result["counts"] = json.load(response)["counts"]
    (FOLDER / "result").write_text(json.dumps(result))
