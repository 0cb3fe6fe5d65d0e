"""Serves a real model's shapes with dummy weights, and prints how fast clients get tokens."""

import argparse
import contextlib
import json
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).parent.parent / "fixtures"
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
# The server is on loopback, whatever proxy the environment names.
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def read(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "config.json").read_text()))


def llama(small: bool) -> dict[str, Any]:
    return read(FIXTURES / "models/llama3") | ({} if small else LLAMA_8B)


def deepseek(small: bool) -> dict[str, Any]:
    """A model with the shapes that one of 16 ranks has. Its steps lack only the collectives."""
    if small:
        return read(FIXTURES / "models/deepseek-v3-fp8")
    config = read(FIXTURES.parent / "models/deepseek-v3")
    sharded = ["vocab_size", "num_attention_heads", "intermediate_size", "moe_intermediate_size"]
    return config | {field: config[field] // 16 for field in sharded}


MODELS = {
    "llama": (llama, "Llama-3.1-8B"),
    "deepseek": (deepseek, "one TP16 rank of DeepSeek-V3, without collectives"),
}


def generate(url: str, client: int, tokens: int) -> None:
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    body = json.dumps({"input_ids": [3 + client] * 8, "sampling_params": sampling}).encode()
    headers = {"Content-Type": "application/json"}
    with HTTP.open(urllib.request.Request(f"{url}/generate", body, headers)) as reply:
        assert json.load(reply)["meta_info"]["completion_tokens"] == tokens


def await_health(url: str, router: subprocess.Popen[bytes]) -> None:
    while router.poll() is None:
        with contextlib.suppress(OSError), HTTP.open(f"{url}/health"):
            return
        time.sleep(0.05)
    raise SystemExit("the router did not start")


def measure(url: str, clients: int, tokens: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda client: generate(url, client, tokens), range(clients)))
    return clients * tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("router")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--small", action="store_true", help="keep a fixture's toy shapes")
    options = parser.parse_args()
    config, label = MODELS[options.model]
    tokens, crowds = (2, [1, 3]) if options.small else (512, [1, 16, 64])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    with tempfile.TemporaryDirectory() as model:
        shutil.copytree(FIXTURES / "tokenizer", model, dirs_exist_ok=True)
        Path(model, "config.json").write_text(json.dumps(config(options.small)))
        flags = f"--device cuda --load-format dummy --port {port}".split()
        with subprocess.Popen([options.router, "--model-path", model, *flags]) as router:
            try:
                await_health(url, router)
                for clients in crowds:
                    measure(url, clients, tokens // 16 + 1)
                    speed = measure(url, clients, tokens)
                    figures = f"{speed:.0f} tokens/s, {1000 * clients / speed:.2f} ms a step"
                    print(f"decode of {label}, clients={clients}: {figures}", flush=True)
            finally:
                router.terminate()


if __name__ == "__main__":
    main()
