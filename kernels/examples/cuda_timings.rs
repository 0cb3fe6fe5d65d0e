//! Times the CUDA operations at Llama-3.1-8B's shapes, or with `--small` at toy ones.
//!
//! Each line is an operation, its shape and its time, as tests/hardware/peers.py reads them.

use std::time::Instant;

use anyhow::Result;
use lockstep_common::ids::{PAGE_TOKENS, PageId};
use lockstep_common::sampling::{Sampling, mix};
use lockstep_kernels::cuda::{Cuda, Options};
use lockstep_kernels::{
    Backend, Batch, Dtype, Heads, HostMatrix, Loader, Pending, Pick, Setup, Span, Stage,
};

const HEADS: Heads = Heads { kv: 8, group: 4, dim: 128 };
const TOKENS: usize = 256;

type Matrix = <Cuda as Loader>::Matrix;
type Rows = <Cuda as Loader>::Operand;

struct Bench {
    /// Divides widths and lengths.
    shrink: usize,
    /// A step runs an operation on this many copies of its data, which so cannot stay in the cache.
    copies: usize,
    steps: usize,
}

fn random(rows: usize, columns: usize, scale: f32) -> HostMatrix<'static> {
    let values = (0..).map(|index| scale * ((mix(index) >> 40) as f32 / (1 << 23) as f32 - 1.0));
    // Overlapping rows spare the host the whole matrix.
    HostMatrix {
        rows,
        columns,
        stride: 1,
        ..HostMatrix::from_values(Dtype::Bf16, 1, rows + columns, values)
    }
}

/// Seats `sequences` of `length` tokens, and returns the batch of the last `len` of each.
fn seat(
    sequences: usize,
    length: usize,
    len: usize,
    vocab: usize,
    sampling: Sampling,
) -> Result<(Cuda, Batch)> {
    let setup = Setup {
        fp8_weights: false,
        fp8_kv: None,
        dtype: Dtype::Bf16,
        rank: 0,
        ranks: 1,
        vocab,
        max_rows: length.max(sequences * len),
        max_slots: sequences,
        max_context: length + 1,
    };
    let mut cuda = Cuda::new(setup, Options { ordinal: 0, memory_fraction: 1.0, graphs: true })?;
    let (mut batch, pages) = (Batch::default(), length.div_ceil(PAGE_TOKENS));
    for slot in 0..sequences {
        let tokens = (0..length).map(|at| mix((slot * length + at) as u64) as u32 % TOKENS as u32);
        cuda.admit(slot, &tokens.collect::<Vec<_>>(), length, sampling)?;
        let table = (0..pages).map(|page| PageId((page * sequences + slot) as u32));
        cuda.map_pages(slot, 0, &table.collect::<Vec<_>>())?;
        batch.spans.push(Span { slot, start: length - len, len });
        batch.picks.push(Pick {
            row: (slot + 1) * len - 1,
            slot,
            position: length,
            sample: true,
            top: 0,
        });
    }
    Ok((cuda, batch))
}

/// Makes `batch` current, and returns random activations for it.
fn activations(cuda: &mut Cuda, batch: &Batch, width: usize) -> Result<Rows> {
    let (table, mut x) =
        (cuda.matrix(&[random(cuda.setup().vocab, width, 1.0)], None)?, cuda.operand(width)?);
    cuda.begin(batch.clone())?;
    cuda.embed(&table, &mut x)?;
    Ok(x)
}

impl Bench {
    /// Prints the time of one `operation`, which is told the copy to work on.
    fn time(
        &self,
        label: String,
        cuda: &mut Cuda,
        batch: &Batch,
        mut operation: impl FnMut(&mut Cuda, usize) -> Result<()>,
    ) -> Result<()> {
        let mut step = || {
            cuda.begin(batch.clone())?;
            cuda.stage(Stage::Forward, |cuda| {
                (0..self.copies).try_for_each(|copy| operation(cuda, copy))
            })?;
            cuda.submit()
        };
        step()?.wait()?;
        let start = Instant::now();
        let mut running = step()?;
        for _ in 1..self.steps {
            std::mem::replace(&mut running, step()?).wait()?;
        }
        running.wait()?;
        let each = start.elapsed().as_secs_f64() / (self.steps * self.copies) as f64;
        println!("{label} us={:.2}", each * 1e6);
        Ok(())
    }

    fn product(&self, rows: usize, outputs: usize, inputs: usize, gated: bool) -> Result<()> {
        let (outputs, inputs) = (outputs / self.shrink, inputs / self.shrink);
        let (sequences, len) = if rows <= 64 { (rows, 1) } else { (1, rows / self.shrink) };
        let (mut cuda, batch) = seat(sequences, len, len, TOKENS, Sampling::GREEDY)?;
        let weights = || random(outputs, inputs, 0.02);
        let upload = |_| match gated {
            true => cuda.gated_matrix(&weights(), &weights()),
            false => cuda.matrix(&[weights()], None),
        };
        let matrices: Vec<Matrix> = (0..self.copies).map(upload).collect::<Result<_>>()?;
        let (x, mut out) = (activations(&mut cuda, &batch, inputs)?, cuda.sums(outputs)?);
        let name = if gated { "gated" } else { "linear" };
        let label = format!("{name} rows={} outputs={outputs} inputs={inputs}", batch.rows());
        let multiply = if gated { Cuda::gated_linear } else { Cuda::linear };
        self.time(label, &mut cuda, &batch, |cuda, copy| {
            multiply(cuda, &x, &matrices[copy], &mut out)
        })
    }

    fn attention(&self, sequences: usize, length: usize, decode: bool) -> Result<()> {
        let (sequences, length) = (sequences.div_ceil(self.shrink), length / self.shrink);
        let len = if decode { 1 } else { length };
        let (mut cuda, batch) = seat(sequences, length, len, TOKENS, Sampling::GREEDY)?;
        cuda.prepare_attention(HEADS)?;
        let mut rope = cuda.rope(&[0.01; HEADS.dim / 2], 1.0)?;
        let pages = sequences * length.div_ceil(PAGE_TOKENS);
        let mut layers: Vec<_> =
            (0..self.copies).map(|_| cuda.kv(HEADS, pages)).collect::<Result<_>>()?;
        for slot in 0..sequences {
            let whole = Batch {
                own: None,
                spans: vec![Span { slot, start: 0, len: length }],
                picks: Vec::new(),
            };
            let mut qkv = activations(&mut cuda, &whole, HEADS.qkv_width())?;
            cuda.turn(&mut rope)?;
            layers
                .iter_mut()
                .try_for_each(|kv| cuda.rotate_and_store(&mut qkv, None, &rope, kv))?;
        }
        let qkv = activations(&mut cuda, &batch, HEADS.qkv_width())?;
        let mut out = cuda.operand(HEADS.query_width())?;
        let Heads { kv, group, dim } = HEADS;
        let label = format!(
            "attention sequences={sequences} queries={len} keys={length} kv={kv} group={group} dim={dim}"
        );
        self.time(label, &mut cuda, &batch, |cuda, copy| cuda.attend(&qkv, &layers[copy], &mut out))
    }

    fn sampling(&self, rows: usize, name: &str, sampling: Sampling) -> Result<()> {
        let (rows, vocab) = (rows.div_ceil(self.shrink), 128_256 / self.shrink);
        let (mut cuda, batch) = seat(rows, 1, 1, vocab, sampling)?;
        let head = cuda.matrix(&[random(vocab, 64, 1.0)], None)?;
        let x = activations(&mut cuda, &batch, 64)?;
        cuda.logits(&x, &head, 0)?;
        self.time(format!("{name} rows={rows} vocab={vocab}"), &mut cuda, &batch, |cuda, _| {
            cuda.choose(0)
        })
    }
}

fn main() -> Result<()> {
    let bench = match std::env::args().any(|argument| argument == "--small") {
        true => Bench { shrink: 64, copies: 1, steps: 1 },
        false => Bench { shrink: 1, copies: 32, steps: 10 },
    };
    for rows in [1, 16, 64, 4096] {
        bench.product(rows, 6144, 4096, false)?;
        bench.product(rows, 4096, 4096, false)?;
        bench.product(rows, 14336, 4096, true)?;
        bench.product(rows, 4096, 14336, false)?;
    }
    bench.attention(1, 1024, true)?;
    bench.attention(1, 32768, true)?;
    bench.attention(64, 2048, true)?;
    bench.attention(1, 4096, false)?;
    for rows in [1, 64] {
        bench.sampling(rows, "greedy", Sampling::GREEDY)?;
        bench.sampling(
            rows,
            "nucleus",
            Sampling { temperature: 0.7, top_p: 0.9, ..Sampling::GREEDY },
        )?;
    }
    Ok(())
}
