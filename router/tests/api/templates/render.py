"""Writes rendered.json: what transformers makes of each conversation with each template here."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent
FUNCTION: dict[str, Any] = {
    "name": "f",
    "description": "a<b>&'c' naïve 😀 \"quoted\"\n\t\x01\x7f",
    "parameters": {
        "limits": [1, -2, 0.5, 3.0, 0.0001, 1e-05, 1e16, 1.5e300, True, None],
        "empty": [{}, []],
    },
}
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"z": "é", "a": [1, 2]}'}}
CALLED: list[dict[str, Any]] = [
    {"role": "user", "content": "Count."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "it's <5"},
]
# The bodies of chat requests.
CASES: list[dict[str, Any]] = [
    {"messages": [{"role": "user", "content": " Hello 世界\r\n"}]},
    {
        "messages": [
            {"role": "system", "content": "Be brief. "},
            {"role": "user", "content": "Why?", "name": "first"},
            {"role": "assistant", "content": "<think>\nhm\n</think>\n\nBecause."},
            {"role": "system", "content": "Late."},
            {"role": "user", "content": "And?"},
            {"role": "assistant", "content": "<think>\nso\n</think>\n\nThat is all."},
            {"role": "user", "content": "<result>1</result>"},
        ],
        "chat_template_kwargs": {
            "enable_thinking": False,
            "today": "Monday",
            "builtins": ["search", "shell", "sums"],
        },
    },
    {"messages": CALLED, "tools": [{"type": "function", "function": FUNCTION}]},
    {
        "messages": CALLED,
        "add_generation_prompt": False,
        "chat_template_kwargs": {"builtins": ["f"]},
    },
    {
        "messages": [{"role": "user", "content": "So "}, {"role": "assistant", "content": "So "}],
        "continue_final_message": True,
    },
]


def render(tokenizer: PreTrainedTokenizerFast, template: Path, case: dict[str, Any]) -> Any:
    options = json.loads(json.dumps(case))
    messages = options.pop("messages")
    # Only DeepSeek's templates take arguments as a string.
    if template.name != "markers.jinja":
        for call in (call for message in messages for call in message.get("tool_calls", [])):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options.setdefault("add_generation_prompt", "continue_final_message" not in options)
    options |= options.pop("chat_template_kwargs", {})
    return tokenizer.apply_chat_template(
        messages, chat_template=template.read_text(), tokenize=False, **options
    )


def main() -> None:
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>"
    )
    cases = []
    for case in CASES:
        templates = sorted(HERE.glob("*.jinja"))
        rendered = {path.name: render(tokenizer, path, case) for path in templates}
        cases.append({"body": case, "rendered": rendered})
    lines = ",\n".join(json.dumps(case) for case in cases)
    (HERE / "rendered.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
