"""Through the official client, SmolLM2 calls tools and fills schemas."""

from typing import Annotated, Any, Literal

import pytest
from openai import BadRequestError, OpenAI, pydantic_function_tool
from pydantic import BaseModel, Field
from smollm2 import MODEL


class Weather(BaseModel):
    """Gives the weather in a city."""

    city: Annotated[str, Field(max_length=20)]
    unit: Literal["celsius", "fahrenheit"]


class City(BaseModel):
    name: Annotated[str, Field(max_length=20)]
    is_capital: bool


class Country(BaseModel):
    cities: Annotated[list[City], Field(min_length=1, max_length=2)]
    motto: Annotated[str, Field(max_length=10)] | None


QUESTION = {"role": "user", "content": "What is the weather in Paris, in celsius?"}
ASK: dict[str, Any] = {
    "model": MODEL,
    "messages": [QUESTION],
    "tools": [pydantic_function_tool(Weather)],
    "temperature": 0,
    "max_tokens": 100,
}
NAMED: Any = {"type": "function", "function": {"name": "Weather"}}


def test_parse(client: OpenAI) -> None:
    reply = client.chat.completions.parse(
        model=MODEL,
        messages=[{"role": "user", "content": "Name the capital of France, in JSON."}],
        response_format=Country,
        temperature=0,
        max_tokens=150,
    )
    country = reply.choices[0].message.parsed
    assert country and country.cities[0].name == "Paris"


def test_a_call_and_its_result(client: OpenAI) -> None:
    reply = client.chat.completions.parse(**ASK, tool_choice="required", parallel_tool_calls=False)
    [choice] = reply.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    [call] = choice.message.tool_calls or []
    assert call.function.parsed_arguments == Weather(city="Paris", unit="celsius")

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}
    history = {**ASK, "messages": [QUESTION, choice.message, result], "max_tokens": 30}
    answer = client.chat.completions.create(**history, tool_choice="none")
    assert "23" in answer.choices[0].message.content


def test_a_streamed_call_adds_up_to_the_whole(client: OpenAI) -> None:
    [whole] = client.chat.completions.create(**ASK, tool_choice=NAMED).choices[0].message.tool_calls
    with client.chat.completions.stream(**ASK, tool_choice=NAMED) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls or []
    assert (choice.finish_reason, call.type, len(call.id)) == ("tool_calls", "function", 29)
    assert (call.function.name, call.function.arguments) == ("Weather", whole.function.arguments)


def test_a_bad_schema(client: OpenAI) -> None:
    bad: Any = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "thing"}}}
    with pytest.raises(BadRequestError, match="response_format"):
        client.chat.completions.create(**ASK, response_format=bad)
