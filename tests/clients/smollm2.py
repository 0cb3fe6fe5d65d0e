"""SmolLM2's greedy answers in transformers, as tests/fixtures/make.py recorded them."""

import json
from dataclasses import dataclass
from pathlib import Path

from openai.types.chat import ChatCompletionMessageParam


@dataclass
class Chat:
    messages: list[ChatCompletionMessageParam]
    prompt: str
    prompt_ids: list[int]
    answer: str
    answer_ids: list[int]
    logprobs: list[float]
    finish_reason: str

    @property
    def limit(self) -> int:
        """An answer that ends by itself must do so without the limit's help."""
        return len(self.answer_ids) + (10 if self.finish_reason == "stop" else 0)


_reference = json.loads((Path(__file__).parents[1] / "fixtures/smollm2.json").read_bytes())
MODEL: str = _reference["model"]
TOLERANCE: float = _reference["tolerance"]["worst"]
CHATS = [Chat(**chat) for chat in _reference["chats"]]
