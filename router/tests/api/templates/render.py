"""Writes rendered.json: what transformers makes of each conversation with each template here."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

HERE = Path(__file__).parent
TOOL: dict[str, Any] = {
    "name": "a<b>&'c'",
    "about": 'naïve 😀 "quoted"\n\t\x01\x7f',
    "limits": [1, -2, 0.5, 3.0, 0.0001, 1e-05, 1e16, 1.5e300, True, None],
    "empty": [{}, []],
}
CALL = {"function": {"name": "f", "arguments": {"z": "é", "a": [1, 2]}}}
CASES: list[dict[str, Any]] = [
    {"messages": [{"role": "user", "content": " Hello 世界\r\n"}], "variables": {}},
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
        "variables": {
            "enable_thinking": False,
            "today": "Monday",
            "builtins": ["search", "shell", "sums"],
        },
    },
    {
        "messages": [
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "it's <5"},
        ],
        "variables": {"tools": [TOOL], "add_generation_prompt": False},
    },
]


def main() -> None:
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>"
    )
    cases = []
    for case in CASES:
        variables = {"add_generation_prompt": True, **case["variables"]}
        rendered = {
            path.name: tokenizer.apply_chat_template(
                case["messages"],
                chat_template=path.read_text(),
                tokenize=False,
                **variables,
            )
            for path in sorted(HERE.glob("*.jinja"))
        }
        cases.append({**case, "rendered": rendered})
    lines = ",\n".join(json.dumps(case) for case in cases)
    (HERE / "rendered.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
