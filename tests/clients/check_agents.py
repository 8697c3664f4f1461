"""Agent frameworks with their defaults: on a model that follows a script, and on SmolLM2-135M-Instruct."""

import asyncio
from typing import Literal

import agents
import litellm
import openai
import pydantic
import pydantic_ai
import pytest
from server.scripted import REPORT, THOUGHT, WORDS

QUESTION = "What is the weather in Oslo?"
CAPITAL = "What is the capital of France?"


class Report(pydantic.BaseModel):
    city: str
    degrees: int


class Capital(pydantic.BaseModel):
    city: Literal["Rome", "Paris", "Oslo"]


@pytest.fixture
def weather():
    def weather(city: str) -> str:
        """Today's weather in a city."""
        weather.asked.append(city)
        return "17 degrees"

    weather.asked = []
    return weather


def run_agent(agent, question, stream):
    async def run():
        # A provider of its own, or the SDK would keep the first test's address.
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=openai.AsyncOpenAI()))
        if not stream:
            return await agents.Runner.run(agent, question, run_config=config)
        result = agents.Runner.run_streamed(agent, question, run_config=config)
        kinds = {event.data.type async for event in result.stream_events() if event.type == "raw_response_event"}
        assert "response.output_text.delta" in kinds
        return result

    return asyncio.run(run())


def run_pydantic_ai(agent, question, stream):
    async def run():
        if not stream:
            return (await agent.run(question)).output
        async with agent.run_stream(question) as result:
            return await result.get_output()

    return asyncio.run(run())


def test_openai_gets_one_answer_on_both_routes(use):
    use("real")
    client, messages = openai.OpenAI(), [{"role": "user", "content": CAPITAL}]
    text = client.chat.completions.create(model="tiny", messages=messages, max_tokens=16).choices[0].message.content
    assert "Paris" in text
    assert client.responses.create(model="tiny", input=CAPITAL, max_output_tokens=16).output_text == text
    with client.responses.stream(model="tiny", input=CAPITAL, text_format=Capital) as stream:
        assert stream.get_final_response().output_parsed == Capital(city="Paris")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["tiny", None])
def test_agents_sdk(use, weather, model, stream):
    use("scripted")
    tools = [agents.function_tool(weather)]
    agent = agents.Agent("forecaster", instructions="Be brief.", model=model, tools=tools, output_type=Report)
    assert (run_agent(agent, QUESTION, stream).final_output, weather.asked) == (Report(**REPORT), ["Oslo"])


def test_agents_sdk_on_a_real_model(use, weather):
    use("real")
    agent = agents.Agent("forecaster", model="tiny", tools=[agents.function_tool(weather)], output_type=Capital)
    assert (run_agent(agent, QUESTION, stream=True).final_output, set(weather.asked)) == (
        Capital(city="Oslo"),
        {"Oslo"},
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", ["openai:tiny", "openai:gpt-5.2", "openai-chat:tiny"])
def test_pydantic_ai(use, weather, model, stream):
    use("scripted")
    agent = pydantic_ai.Agent(model, instructions="Be brief.", tools=[weather], output_type=Report)
    assert (run_pydantic_ai(agent, QUESTION, stream), weather.asked) == (Report(**REPORT), ["Oslo"])


def test_pydantic_ai_keeps_a_conversation(use):
    use("scripted")
    agent = pydantic_ai.Agent("openai:tiny")
    first = agent.run_sync("Hello")
    second = agent.run_sync("And now?", message_history=first.all_messages())
    assert (first.output, second.output) == (WORDS, WORDS)
    assert second.response.parts[0].provider_details["raw_content"] == [THOUGHT]


def test_pydantic_ai_on_a_real_model(use, weather):
    use("real")
    assert pydantic_ai.Agent("openai:tiny", output_type=Capital).run_sync(CAPITAL).output == Capital(city="Paris")
    agent = pydantic_ai.Agent("openai:tiny", tools=[weather], output_type=Capital)
    assert (agent.run_sync(QUESTION).output, set(weather.asked)) == (Capital(city="Oslo"), {"Oslo"})


@pytest.mark.filterwarnings("ignore:.*ReadOnly")  # pydantic's, about LiteLLM's own types
@pytest.mark.parametrize("stream", [False, True])
def test_litellm_knows_a_full_context(use, stream):
    use("scripted")
    message = litellm.completion("openai/tiny", [{"role": "user", "content": "Hi"}]).choices[0].message
    assert (message.reasoning_content, message.content) == (THOUGHT, WORDS)
    text = "word " * 3000
    with pytest.raises(litellm.ContextWindowExceededError):
        list(litellm.completion("openai/tiny", [{"role": "user", "content": text}], stream=stream))
    with pytest.raises(litellm.ContextWindowExceededError):
        list(litellm.responses(text, "openai/tiny", stream=stream))
