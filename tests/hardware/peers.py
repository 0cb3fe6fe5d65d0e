"""Reads the lines that the cuda_timings example printed, and adds PyTorch's time to each."""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional

Operation = Callable[[], object]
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


def fp8_linear(rows: int, outputs: int, inputs: int) -> Operation:
    """Scales are for 1x128 activations and 128x128 weights. cuBLASLt wants whole fours of both."""
    rows, inputs = -(-rows // 4) * 4, -(-inputs // 512) * 512
    x = activations(rows, inputs).to(torch.float8_e4m3fn)
    weights = random(outputs, inputs).to(torch.float8_e4m3fn)
    x_scales = torch.ones(inputs // 128, rows).t()
    scales = torch.full((-(-outputs // 128), inputs // 128), 0.02).t()
    return lambda: torch._scaled_mm(x, weights.t(), x_scales, scales, out_dtype=torch.bfloat16)


def experts(rows: int, own: int, hidden: int, width: int) -> Operation:
    """Only the products, in bf16. Routing, sorting and the sum are left out."""
    chosen = torch.rand(rows, 256, device="cpu").topk(8).indices
    ends = chosen.flatten().bincount(minlength=256)[:own].cumsum(0).int()
    x = activations(max(int(ends[-1]), 1), hidden)
    gate_up, down = 0.02 * random(own, 2 * width, hidden), 0.02 * random(own, hidden, width)
    ends = ends.to(x.device)

    def run() -> torch.Tensor:
        gate, up = torch._grouped_mm(x, gate_up.mT, ends).chunk(2, dim=-1)
        return torch._grouped_mm(functional.silu(gate) * up, down.mT, ends)

    return run


def attention(sequences: int, queries: int, keys: int, kv: int, group: int, dim: int) -> Operation:
    """PyTorch has no pages, so its keys and values are contiguous."""
    q = activations(sequences, kv * group, queries, dim)
    k, v = random(sequences, kv, keys, dim), random(sequences, kv, keys, dim)
    attend = functional.scaled_dot_product_attention
    return lambda: attend(q, k, v, is_causal=queries > 1, enable_gqa=True)


def latent(sequences: int, queries: int, keys: int, heads: int) -> Operation:
    """Absorbed in decode and expanded in prefill. The maps that do either are left out."""
    if queries == 1:
        q, k = activations(sequences, 1, heads, 576), random(sequences, 1, keys, 576)
        v = k[..., :512]
    else:
        q, k = activations(sequences, heads, queries, 192), random(sequences, heads, keys, 192)
        v = random(sequences, heads, keys, 128)
    return lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=queries > 1)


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
    "fp8_linear": fp8_linear,
    "experts": experts,
    "attention": attention,
    "latent": latent,
    "greedy": greedy,
    "nucleus": nucleus,
}


def microseconds(make: Callable[[], Operation], count: int) -> float:
    """As in the example, a graph runs the operation on copies of its data, to defeat the cache."""
    copies = [make() for _ in range(count)]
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
    return (time.perf_counter() - start) / (count * REPLAYS) * 1e6


def compare(line: str, small: bool) -> str:
    name, *fields, _ = line.split()
    shape = {key: int(value) for key, value in (field.split("=") for field in fields)}
    copies = shape.pop("copies")
    # PyTorch's cache is always in 16 bits.
    shape.pop("cache_bits", None)
    make = functools.partial(PEERS[name], **shape)
    activations.cache_clear()
    if not small:
        with torch.device("cuda"):
            return f"pytorch_us={microseconds(make, copies):.2f}"
    # The CPU has no block scales, so there only the shapes are checked.
    with torch.device("meta" if name == "fp8_linear" else "cpu"):
        make()()
    return "pytorch_us=untimed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path)
    parser.add_argument("--small", action="store_true", help="run each once on the CPU, untimed")
    options = parser.parse_args()
    failed = False
    for line in options.timings.read_text().splitlines():
        if " us=" in line:
            try:
                print(line, compare(line, options.small), flush=True)
            except (RuntimeError, ValueError) as error:
                print(line, "pytorch_us=failed", error, flush=True)
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
