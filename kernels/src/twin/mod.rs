//! Compares a backend with its twin, the CPU one.
//!
//! A case is a small seeded model, written against [`Backend`] like a real one. It runs on both,
//! and what each saw must agree. A backend that is one of several ranks runs its shard of the case,
//! and must still agree with a CPU that runs the whole.

mod attention;
mod blocks;
mod choices;
mod exact;
mod experts;
mod groups;
mod latent;
mod products;
mod sequences;

use std::fmt::Debug;
use std::net::Ipv4Addr;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use lockstep_common::ids::Token;
use lockstep_common::sampling::{Choice, derive_seed};

pub use self::attention::Attention;
pub use self::blocks::BlockProducts;
pub use self::choices::Choices;
pub use self::experts::Experts;
pub use self::groups::Groups;
pub use self::latent::Latent;
pub use self::products::Products;
pub use self::sequences::WithFp8;
use crate::cpu::Cpu;
use crate::{Backend, Batch, Dtype, HostMatrix, Pick, Setup, Span, Stage};

pub trait Case: Debug {
    /// The bounds of a backend that runs the case alone.
    fn setup(&self) -> Setup;
    fn run<B: Backend>(&self, backend: &mut B) -> Result<Vec<Seen>>;
}

/// Something that a case saw.
pub enum Seen {
    /// The named activations, which may differ by rounding.
    Values(&'static str, Vec<f32>),
    /// Choices from logits that are exact on every backend.
    Choices(Vec<Choice>),
}

/// Runs `case` on `backend` and on the CPU, and names the first difference.
pub fn compare(case: &impl Case, backend: &mut impl Backend) -> Result<()> {
    let setup = case.setup();
    let seen = case.run(backend)?;
    let expected = case.run(&mut Cpu::new(setup, 1, Ipv4Addr::LOCALHOST.into())?)?;
    for (index, pair) in seen.iter().zip(&expected).enumerate() {
        match pair {
            (Seen::Values(name, seen), Seen::Values(_, expected)) => {
                same_values(seen, expected, setup.dtype).context(*name)
            }
            (Seen::Choices(seen), Seen::Choices(expected)) => same_choices(seen, expected),
            _ => unreachable!("a case sees the same things on every backend"),
        }
        .with_context(|| format!("result {index} of {case:?}"))?;
    }
    Ok(())
}

/// Backends round at different points, a few times in each case. Each rounding is within one unit
/// of the value's own size, or of the typical size where terms cancel.
fn same_values(seen: &[f32], expected: &[f32], dtype: Dtype) -> Result<()> {
    const ROUNDINGS: f32 = 8.0;
    let unit = match dtype {
        Dtype::Bf16 => 2f32.powi(-8),
        Dtype::F16 => 2f32.powi(-11),
    };
    ensure!(seen.len() == expected.len(), "{} values, not {}", seen.len(), expected.len());
    let typical = (expected.iter().map(|x| x * x).sum::<f32>() / expected.len() as f32).sqrt();
    for (index, (seen, expected)) in seen.iter().zip(expected).enumerate() {
        let close = (seen - expected).abs() <= ROUNDINGS * unit * typical.max(expected.abs());
        ensure!(close, "value {index} is {seen}, and {expected} on the CPU");
    }
    Ok(())
}

fn same_choices(seen: &[Choice], expected: &[Choice]) -> Result<()> {
    ensure!(seen.len() == expected.len(), "{} choices, not {}", seen.len(), expected.len());
    let same = |a: &(Token, f32), b: &(Token, f32)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-4;
    for (index, (a, b)) in seen.iter().zip(expected).enumerate() {
        let agree = same(&(a.token, a.logprob), &(b.token, b.logprob))
            && a.top.len() == b.top.len()
            && a.top.iter().zip(&b.top).all(|(a, b)| same(a, b));
        let both_failed = a.logprob.is_nan() && b.logprob.is_nan();
        ensure!(agree || both_failed, "choice {index} is {a:?}, and {b:?} on the CPU");
    }
    Ok(())
}

/// Uniform in `-1..1`, by a seed and a place, so that a shard has the same values as the whole.
fn noise(seed: u64, row: usize, column: usize) -> f32 {
    let bits = derive_seed(derive_seed(seed, row as u64), column as u64);
    (bits >> 40) as f32 / (1 << 23) as f32 - 1.0
}

/// Norm weights near one, which every type holds exactly.
fn gains(seed: u64, width: usize) -> Vec<f32> {
    (0..width).map(|column| 1.0 + (noise(seed, 0, column) * 16.0).round() / 32.0).collect()
}

fn tokens(seed: u64, count: usize, vocab: usize) -> Vec<Token> {
    (0..count).map(|index| (derive_seed(seed, index as u64) % vocab as u64) as Token).collect()
}

fn matrix(
    dtype: Dtype,
    rows: Range<usize>,
    columns: Range<usize>,
    value: impl Fn(usize, usize) -> f32,
) -> HostMatrix<'static> {
    let places = rows.clone().flat_map(|row| columns.clone().map(move |column| (row, column)));
    let values = places.map(|(row, column)| value(row, column));
    HostMatrix::from_values(dtype, rows.len(), columns.len(), values)
}

/// A batch that picks the last row of each span.
fn batch(spans: &[Span], sample: bool, top: usize) -> Batch {
    let picks = spans.iter().scan(0, |rows, span| {
        *rows += span.len;
        Some(Pick { row: *rows - 1, slot: span.slot, position: span.start + span.len, sample, top })
    });
    Batch { spans: spans.to_vec(), own: None, picks: picks.collect() }
}

/// Launches a whole step, whose picks are made from `x`.
fn launch<B: Backend>(
    backend: &mut B,
    batch: Batch,
    x: &mut B::Operand,
    head: &B::Matrix,
    forward: impl FnOnce(&mut B, &mut B::Operand) -> Result<()>,
) -> Result<B::Pending> {
    let rounds = batch.picks.len().div_ceil(backend.setup().picks_per_round());
    let steers = choices::steers(&batch, backend.setup().vocab);
    backend.begin(batch)?;
    backend.stage(Stage::Forward, |backend| forward(backend, x))?;
    backend.steer(steers)?;
    backend.stage(Stage::Sample, |backend| {
        (0..rounds).try_for_each(|round| {
            backend.logits(x, head, round)?;
            backend.choose(round)
        })
    })?;
    backend.submit()
}

fn alone(
    dtype: Dtype,
    vocab: usize,
    max_rows: usize,
    max_slots: usize,
    max_context: usize,
) -> Setup {
    Setup {
        dtype,
        fp8_weights: false,
        fp8_kv: None,
        rank: 0,
        ranks: 1,
        vocab,
        max_rows,
        max_slots,
        max_context,
    }
}
