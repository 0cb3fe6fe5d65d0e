#!/usr/bin/env python3
"""Makes an FP8 copy of a 16-bit model, in the format of DeepSeek-V3's checkpoint.

    pip install torch safetensors
    scripts/quantize_fp8.py SOURCE COPY

Every projection becomes e4m3, with a scale for each block of 128 by 128. Embeddings, the output
head, norms, biases and the experts' routers stay as they are. One file is in memory at a time.
"""

import argparse
import json
import re
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

BLOCK = 128
LARGEST_CODE = torch.finfo(torch.float8_e4m3fn).max
PROJECTION = re.compile(r"_proj(_with_mqa)?\.weight$")
INDEX = "model.safetensors.index.json"
QUANTIZATION = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
}


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and the scales that multiply them. The last blocks each way may be partial."""
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.view(padded.shape[0] // BLOCK, BLOCK, -1, BLOCK)
    largest = blocks.abs().amax(dim=(1, 3))
    scales = torch.where(largest > 0, largest / LARGEST_CODE, 1.0)
    codes = (blocks / scales[:, None, :, None]).view_as(padded)[:rows, :columns]
    return codes.to(torch.float8_e4m3fn).contiguous(), scales


def convert_file(source: Path, copy: Path) -> dict[str, int]:
    """Returns the bytes of each tensor that it wrote."""
    tensors = load_file(source)
    for name in list(filter(PROJECTION.search, tensors)):
        tensors[name], tensors[f"{name}_scale_inv"] = quantize(tensors[name])
    save_file(tensors, copy, metadata={"format": "pt"})
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def convert(source: Path, copy: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    if "quantization_config" in config:
        sys.exit(f"error: {source} is quantized already")
    weight_files = sorted(source.glob("model*.safetensors"))
    if not weight_files:
        sys.exit(f"error: {source} has no model*.safetensors")
    copy.mkdir(parents=True)

    weight_map: dict[str, str] = {}
    total_size = 0
    for file in weight_files:
        print(file.name, flush=True)
        sizes = convert_file(file, copy / file.name)
        weight_map |= dict.fromkeys(sizes, file.name)
        total_size += sum(sizes.values())
    for file in source.iterdir():
        if file.suffix in {".json", ".jinja", ".model", ".txt"} and file.name != "config.json":
            shutil.copyfile(file, copy / file.name)
    if (source / INDEX).exists():
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (copy / INDEX).write_text(json.dumps(index, indent=2))
    # Last, so that a copy that was cut short cannot be served.
    config["quantization_config"] = QUANTIZATION
    (copy / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path, help="a model's folder")
    parser.add_argument("copy", type=Path, help="a folder that does not exist yet")
    arguments = parser.parse_args()
    try:
        convert(arguments.source, arguments.copy)
    except OSError as error:
        sys.exit(f"error: {error}")
