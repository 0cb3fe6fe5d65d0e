"""Through the official client, SmolLM2 answers as it does in transformers."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest
from openai import BadRequestError, OpenAI
from smollm2 import CHATS, MODEL, TOLERANCE, Chat

FRANCE, WEEK = CHATS[:2]


def test_models(client: OpenAI) -> None:
    assert [model.id for model in client.models.list()] == [MODEL]


@pytest.mark.parametrize("chat", CHATS)
def test_chat(client: OpenAI, chat: Chat) -> None:
    reply = client.chat.completions.create(
        model=MODEL,
        messages=chat.messages,
        temperature=0,
        max_completion_tokens=chat.limit,
        logprobs=True,
        top_logprobs=3,
    )
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", chat.answer)
    assert choice.finish_reason == chat.finish_reason
    assert reply.usage
    assert reply.usage.prompt_tokens == len(chat.prompt_ids)
    assert reply.usage.completion_tokens == len(chat.answer_ids)

    assert choice.logprobs and choice.logprobs.content
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(chat.logprobs, abs=TOLERANCE)
    spelled = b"".join(bytes(entry.bytes or []) for entry in entries)
    assert spelled.startswith(chat.answer.encode())
    for entry in entries:
        best, _, _ = entry.top_logprobs
        assert (best.token, best.logprob) == (entry.token, entry.logprob)


def test_many_streams_at_once(client: OpenAI) -> None:
    def check(chat: Chat) -> None:
        *chunks, last = client.chat.completions.create(
            model=MODEL,
            messages=chat.messages,
            temperature=0,
            max_tokens=chat.limit,
            stream=True,
            stream_options={"include_usage": True},
        )
        choices = [chunk.choices[0] for chunk in chunks]
        assert choices[0].delta.role == "assistant"
        assert "".join(choice.delta.content or "" for choice in choices) == chat.answer
        *running, finished = (choice.finish_reason for choice in choices)
        assert (set(running), finished) == ({None}, chat.finish_reason)
        assert last.usage and not last.choices
        assert last.usage.completion_tokens == len(chat.answer_ids)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(check, CHATS * 3))


def test_completions(client: OpenAI) -> None:
    options: dict[str, Any] = {"model": MODEL, "temperature": 0, "max_tokens": WEEK.limit}
    for prompt in (WEEK.prompt, WEEK.prompt_ids):
        [choice] = client.completions.create(prompt=prompt, logprobs=1, **options).choices
        assert (choice.text, choice.finish_reason) == (WEEK.answer, WEEK.finish_reason)
        assert choice.logprobs.token_logprobs == pytest.approx(WEEK.logprobs, abs=TOLERANCE)
    chunks = client.completions.create(prompt=WEEK.prompt, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == WEEK.answer


def test_echo_scores_the_prompt(client: OpenAI) -> None:
    ids = FRANCE.prompt_ids + FRANCE.answer_ids
    reply = client.completions.create(model=MODEL, prompt=ids, echo=True, logprobs=1, max_tokens=1)
    logprobs = reply.choices[0].logprobs
    assert logprobs and logprobs.token_logprobs
    scores = logprobs.token_logprobs
    assert scores[0] is None
    assert scores[len(FRANCE.prompt_ids) : -1] == pytest.approx(FRANCE.logprobs, abs=TOLERANCE)


def test_a_stop_string_that_spans_tokens(client: OpenAI) -> None:
    stop = "ance is P"
    expected = FRANCE.answer[: FRANCE.answer.index(stop)]
    options: dict[str, Any] = {"messages": FRANCE.messages, "temperature": 0, "stop": [stop]}
    [choice] = client.chat.completions.create(model=MODEL, **options).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    chunks = client.chat.completions.create(model=MODEL, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_a_seed_repeats_its_sample(client: OpenAI) -> None:
    def sample(seed: int) -> str:
        reply = client.completions.create(
            model=MODEL, prompt="Once upon a time", temperature=1.5, max_tokens=12, seed=seed
        )
        return reply.choices[0].text

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "cause"), [({"temperature": -1}, "temperature"), ({"max_tokens": 9000}, "8192")]
)
def test_errors(client: OpenAI, options: dict[str, Any], cause: str, stream: bool) -> None:
    with pytest.raises(BadRequestError, match=cause):
        client.chat.completions.create(
            model=MODEL, messages=FRANCE.messages, stream=stream, **options
        )
