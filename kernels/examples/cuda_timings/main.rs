//! Times the CUDA operations at the shapes of Llama-3.1-8B and of DeepSeek-V3, or with `--small` at
//! toy ones.
//!
//! Each line is an operation, its shape and its time, as tests/hardware/peers.py reads them.

mod bench;
mod operations;

use anyhow::{Result, bail};
use lockstep_common::sampling::Sampling;
use lockstep_kernels::Fp8;

use self::bench::Bench;

fn llama(bench: Bench) -> Result<()> {
    for rows in [1, 16, 64, 4096] {
        bench.product("linear", rows, 6144, 4096)?;
        bench.product("linear", rows, 4096, 4096)?;
        bench.product("gated", rows, 14336, 4096)?;
        bench.product("linear", rows, 4096, 14336)?;
    }
    for (sequences, length) in [(1, 1024), (1, 32768), (64, 2048)] {
        bench.attention(sequences, length, true, None)?;
    }
    bench.attention(64, 2048, true, Some(Fp8::E4m3))?;
    bench.attention(1, 4096, false, None)?;
    let nucleus = Sampling { temperature: 0.7, top_p: 0.9, ..Sampling::GREEDY };
    for rows in [1, 64] {
        bench.sampling(rows, "greedy", Sampling::GREEDY)?;
        bench.sampling(rows, "nucleus", nucleus)?;
    }
    Ok(())
}

fn deepseek(bench: Bench) -> Result<()> {
    // These operations are so large that a few copies outgrow the cache.
    let bench = Bench { copies: bench.copies.min(8), ..bench };
    let products =
        [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)];
    for rows in [1, 64, 4096] {
        for (outputs, inputs) in products {
            bench.product("fp8_linear", rows, outputs, inputs)?;
        }
        // One of 16 ranks has a slice of every expert, or with --ep-size 16 some whole ones.
        bench.experts(rows, 256, 128)?;
        bench.experts(rows, 16, 2048)?;
    }
    // One of 16 ranks has 8 heads, or with 16 attention groups all of them.
    for heads in [8, 128] {
        bench.latent(heads, [1, 32768], true, None)?;
        bench.latent(heads, [64, 4096], true, None)?;
        bench.latent(heads, [64, 4096], true, Some(Fp8::E4m3))?;
        bench.latent(heads, [1, 4096], false, None)?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let has = |word: &str| std::env::args().any(|argument| argument == word);
    let bench = match has("--small") {
        true => Bench { shrink: 64, copies: 1, steps: 1 },
        false => Bench { shrink: 1, copies: 32, steps: 10 },
    };
    match (has("llama"), has("deepseek")) {
        (true, false) => llama(bench),
        (false, true) => deepseek(bench),
        _ => bail!("usage: cuda_timings llama|deepseek [--small]"),
    }
}
