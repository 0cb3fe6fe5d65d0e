"""Serves SmolLM2 in several topologies, from the binaries in E2E_BINARIES or target/debug."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import openai
import pytest
from smollm2 import MODEL

BINARIES = Path(os.environ.get("E2E_BINARIES", Path(__file__).parents[2] / "target/debug"))
# Seconds. Only a hang runs into it.
PATIENCE = 300
# Ranks, and the nodes that have a worker.
TOPOLOGIES = {"one rank": (1, 0), "two ranks": (2, 0), "three ranks": (3, 0), "two nodes": (2, 2)}


def commands(port: int, rendezvous: int, ranks: int, nodes: int) -> Iterator[str]:
    router = f"router --model-path {MODEL} --device cpu --port {port} --tp {ranks}"
    meet = f"--dist-init-addr 127.0.0.1:{rendezvous}"
    yield f"{router} --nnodes {nodes} {meet}" if nodes else router
    for node in range(nodes):
        yield f"worker --node-rank {node} {meet} --advertise-addr 127.0.0.{node + 2}"


def wait_until_healthy(client: openai.OpenAI, processes: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        assert all(process.poll() is None for process in processes), "start-up failed"
        with suppress(openai.APIError):
            client.get(str(client.base_url.join("/health")), cast_to=str)
            return
        time.sleep(0.05)
    pytest.fail("the server never became healthy")


@pytest.fixture(scope="session", params=TOPOLOGIES)
def client(request: pytest.FixtureRequest) -> Iterator[openai.OpenAI]:
    loopback = ("127.0.0.1", 0)
    with socket.create_server(loopback) as first, socket.create_server(loopback) as second:
        port, rendezvous = first.getsockname()[1], second.getsockname()[1]
    with ExitStack() as stack:
        processes = []
        for command in commands(port, rendezvous, *TOPOLOGIES[request.param]):
            binary, *flags = command.split()
            processes.append(stack.enter_context(subprocess.Popen([BINARIES / binary, *flags])))
            stack.callback(processes[-1].kill)
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="none",
            timeout=PATIENCE,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        wait_until_healthy(stack.enter_context(client), processes)
        yield client
