//! Random data, and how an operation is timed.

use std::time::Instant;

use anyhow::Result;
use lockstep_common::ids::{PAGE_TOKENS, PageId};
use lockstep_common::sampling::{Sampling, mix};
use lockstep_kernels::cuda::{Cuda, Options};
use lockstep_kernels::{
    Backend, Batch, Dtype, Elements, Fp8, HostMatrix, Loader, Pending, Pick, SCALE_COLUMNS,
    SCALE_ROWS, Setup, Span, Stage,
};

const TOKENS: usize = 256;

/// [`seat`] fills in the bounds.
pub const PLAIN: Setup = Setup {
    dtype: Dtype::Bf16,
    fp8_weights: false,
    fp8_kv: None,
    rank: 0,
    ranks: 1,
    vocab: TOKENS,
    max_rows: 0,
    max_slots: 0,
    max_context: 0,
};

type Rows = <Cuda as Loader>::Operand;

#[derive(Clone, Copy)]
pub struct Bench {
    /// Divides widths and lengths.
    pub shrink: usize,
    /// A step runs an operation on this many copies of its data, which so cannot stay in the cache.
    pub copies: usize,
    pub steps: usize,
}

/// From -1 to 1.
pub fn noise(index: usize) -> f32 {
    (mix(index as u64) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

/// Overlapping rows spare the host the whole matrix.
pub fn random(rows: usize, columns: usize, scale: f32, fp8: bool) -> HostMatrix<'static> {
    let values = (0..rows + columns).map(noise);
    let elements = match fp8 {
        false => Elements::Half(values.map(|value| Dtype::Bf16.encode(scale * value)).collect()),
        true => Elements::Fp8 {
            codes: values.map(|value| Fp8::E4m3.encode(value)).collect(),
            scales: vec![scale; rows.div_ceil(SCALE_ROWS) * columns.div_ceil(SCALE_COLUMNS)],
        },
    };
    HostMatrix { elements, rows, columns, stride: 1 }
}

/// Seats `sequences` of `length` tokens, and returns the batch of the last `len` of each.
pub fn seat(
    setup: Setup,
    [sequences, length, len]: [usize; 3],
    sampling: Sampling,
) -> Result<(Cuda, Batch)> {
    let setup = Setup {
        max_rows: length.max(sequences * len),
        max_slots: sequences,
        max_context: length + 1,
        ..setup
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

/// The batch that stores all of a slot's KV.
pub fn whole(slot: usize, length: usize) -> Batch {
    Batch { spans: vec![Span { slot, start: 0, len: length }], ..Batch::default() }
}

/// Makes `batch` current, and returns random activations for it.
pub fn activations(cuda: &mut Cuda, batch: &Batch, width: usize) -> Result<Rows> {
    let table = cuda.matrix(&[random(cuda.setup().vocab, width, 1.0, false)], None)?;
    let (mut embedded, mut x) = (cuda.sums(width)?, cuda.operand(width)?);
    let gains = cuda.vector(&vec![0.6; width])?;
    cuda.begin(batch.clone())?;
    cuda.embed(&table, &mut embedded)?;
    cuda.add_norm(&mut embedded, None, &gains, 0.0, &mut x)?;
    Ok(x)
}

impl Bench {
    /// So many rows as sequences, their length, and their rows: a decode step or one long prompt.
    pub fn batch_of(&self, rows: usize) -> [usize; 3] {
        if rows <= 64 { [rows, 1, 1] } else { [1, rows / self.shrink, rows / self.shrink] }
    }

    /// The same for attention over `length` keys.
    pub fn attention_of(&self, sequences: usize, length: usize, decode: bool) -> [usize; 3] {
        let length = length / self.shrink;
        [sequences.div_ceil(self.shrink), length, if decode { 1 } else { length }]
    }

    pub fn narrowed(&self, width: usize) -> usize {
        (width / self.shrink).next_multiple_of(64)
    }

    /// Prints the time of one `operation`, which is told the copy to work on.
    pub fn time(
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
        println!("{label} copies={} us={:.2}", self.copies, each * 1e6);
        Ok(())
    }
}
