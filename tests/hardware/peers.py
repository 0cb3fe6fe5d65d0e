"""Reads the lines that the cuda_timings example printed, and adds PyTorch's time to each."""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional

Operation = Callable[[], object]
# As in the example: a graph runs an operation on many copies of its data, to defeat the cache.
COPIES = 32
REPLAYS = 10


def random(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-1, 1)


@functools.cache
def activations(*shape: int) -> torch.Tensor:
    """All copies share these, as they do in the example."""
    return random(*shape)


def linear(rows: int, outputs: int, inputs: int) -> Operation:
    x, weights = activations(rows, inputs), 0.02 * random(outputs, inputs)
    return lambda: functional.linear(x, weights)


def gated(rows: int, outputs: int, inputs: int) -> Operation:
    x, weights = activations(rows, inputs), 0.02 * random(2 * outputs, inputs)

    def run() -> torch.Tensor:
        gate, up = functional.linear(x, weights).chunk(2, dim=-1)
        return functional.silu(gate) * up

    return run


def attention(sequences: int, queries: int, keys: int, kv: int, group: int, dim: int) -> Operation:
    """PyTorch has no pages, so its keys and values are contiguous."""
    q = activations(sequences, kv * group, queries, dim)
    k, v = random(sequences, kv, keys, dim), random(sequences, kv, keys, dim)
    attend = functional.scaled_dot_product_attention
    return lambda: attend(q, k, v, is_causal=queries > 1, enable_gqa=True)


def greedy(rows: int, vocab: int) -> Operation:
    logits = activations(rows, vocab).float()
    return lambda: logits.log_softmax(-1).max(-1)


def nucleus(rows: int, vocab: int) -> Operation:
    logits = 8 * activations(rows, vocab).float()

    def run() -> torch.Tensor:
        shares, tokens = (logits / 0.7).softmax(-1).sort(descending=True)
        kept = shares * (shares.cumsum(-1) - shares < 0.9)
        return tokens.gather(-1, (kept / torch.empty_like(kept).exponential_()).argmax(-1, True))

    return run


PEERS: dict[str, Callable[..., Operation]] = {
    "linear": linear,
    "gated": gated,
    "attention": attention,
    "greedy": greedy,
    "nucleus": nucleus,
}


def microseconds(make: Callable[[], Operation]) -> float:
    copies = [make() for _ in range(COPIES)]
    copies[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for copy in copies:
            copy()
    graph.replay()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(REPLAYS):
        graph.replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / (COPIES * REPLAYS) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    parser.add_argument("--small", action="store_true", help="run each once on the CPU, untimed")
    options = parser.parse_args()
    torch.set_default_device("cpu" if options.small else "cuda")
    for line in options.timings.read_text().splitlines():
        if " us=" not in line:
            continue
        name, *fields, _ = line.split()
        shape = {key: int(value) for key, value in (field.split("=") for field in fields)}
        make = functools.partial(PEERS[name], **shape)
        if options.small:
            make()()
            print(line)
        else:
            print(f"{line} pytorch_us={microseconds(make):.2f}", flush=True)


if __name__ == "__main__":
    main()
