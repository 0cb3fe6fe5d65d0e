//! What the cases of attention share: sequences that advance over scattered pages, which were full
//! of NaN before.

use anyhow::{Result, ensure};
use lockstep_common::ids::{PAGE_TOKENS, PageId, Token};
use lockstep_common::sampling::Sampling;

use super::{Case, Seen, alone, batch, launch, matrix, noise, tokens};
use crate::{
    Backend, Batch, Dtype, Elements, Fp8, HostMatrix, Pending, SCALE_COLUMNS, SCALE_ROWS, Setup,
    Span, Stage,
};

/// The last token's row is NaN.
const VOCAB: usize = 64;
const POISON: Token = VOCAB as Token - 1;
/// Wider results are folded onto this many columns before they are read.
const READ_WIDTH: usize = 1024;

/// A case of attention under these parts of a [`Setup`].
#[derive(Clone, Debug)]
pub struct WithFp8<C> {
    pub kv: Option<Fp8>,
    pub weights: bool,
    pub case: C,
}

impl<C> WithFp8<C> {
    pub fn as_in(setup: &Setup, case: C) -> Self {
        Self { kv: setup.fp8_kv, weights: setup.fp8_weights, case }
    }
}

impl<C: Case> Case for WithFp8<C> {
    fn setup(&self) -> Setup {
        Setup { fp8_kv: self.kv, fp8_weights: self.weights, ..self.case.setup() }
    }

    fn run<B: Backend>(&self, backend: &mut B) -> Result<Vec<Seen>> {
        self.case.run(backend)
    }
}

/// The attention half of a layer, which starts from the batch's tokens.
pub(super) trait Layer<B: Backend> {
    fn store(&mut self, backend: &mut B) -> Result<()>;
    fn attend(&mut self, backend: &mut B, out: &mut B::Operand) -> Result<()>;

    /// A step that only stores KV.
    fn fill(&mut self, backend: &mut B, spans: Vec<Span>) -> Result<()> {
        if !spans.is_empty() {
            backend.begin(Batch { own: None, spans, picks: Vec::new() })?;
            backend.stage(Stage::Forward, |backend| self.store(backend))?;
            backend.submit()?.wait()?;
        }
        Ok(())
    }
}

/// A row for each token.
pub(super) fn table<B: Backend>(backend: &mut B, width: usize) -> Result<B::Matrix> {
    let value = |token, column| {
        if token == POISON as usize { f32::NAN } else { 2.0 * noise(0, token, column) }
    };
    backend.matrix(&[matrix(backend.setup().dtype, 0..VOCAB, 0..width, value)], None)
}

pub(super) fn rope<B: Backend>(backend: &mut B, dim: usize) -> Result<B::Rope> {
    let pairs = dim / 2;
    let frequencies: Vec<_> = (0..pairs).map(|i| 1e4f32.powf(-(i as f32) / pairs as f32)).collect();
    backend.rope(&frequencies, 1.125)
}

/// The spans that advance each sequence from `reached` by `lens`.
pub(super) fn advance(reached: &mut [usize], lens: &[usize]) -> Vec<Span> {
    let spans = reached.iter_mut().zip(lens).enumerate().map(|(slot, (reached, &len))| Span {
        slot,
        start: std::mem::replace(reached, *reached + len),
        len,
    });
    spans.filter(|span| span.len > 0).collect()
}

pub(super) struct Sequences<'a> {
    pub cached: &'a [usize],
    pub steps: &'a [Vec<usize>],
}

impl Sequences<'_> {
    fn lengths(&self) -> impl Iterator<Item = usize> {
        let advanced = |slot: usize| self.steps.iter().map(|step| step[slot]).sum::<usize>();
        self.cached.iter().enumerate().map(move |(slot, cached)| cached + advanced(slot))
    }

    pub fn pages(&self) -> usize {
        self.lengths().map(|length| length.div_ceil(PAGE_TOKENS)).sum()
    }

    pub fn setup(&self, dtype: Dtype) -> Setup {
        let room = || self.lengths().map(|length| length + PAGE_TOKENS);
        alone(dtype, VOCAB, room().sum(), self.cached.len(), room().fold(0, usize::max))
    }

    /// Seats the sequences and stores what they have cached.
    fn prepare<B: Backend>(&self, backend: &mut B, layer: &mut impl Layer<B>) -> Result<()> {
        let mut free: Vec<_> = (0..self.pages() as u32).map(PageId).collect();
        free.sort_by_key(|page| page.0.reverse_bits());
        let take = |length: usize| free.split_off(free.len() - length.div_ceil(PAGE_TOKENS));
        let tables: Vec<_> = self.lengths().map(take).collect();
        let seat = |backend: &mut B, slot: usize, tokens: Vec<Token>| {
            backend.admit(slot, &tokens, tokens.len(), Sampling::GREEDY)?;
            backend.map_pages(slot, 0, &tables[slot])
        };
        let mut stale = Vec::new();
        for (slot, cached) in self.cached.iter().enumerate() {
            let (start, end) = (cached - cached % PAGE_TOKENS, tables[slot].len() * PAGE_TOKENS);
            seat(backend, slot, vec![POISON; end])?;
            stale.extend((start < end).then_some(Span { slot, start, len: end - start }));
        }
        layer.fill(backend, stale)?;
        for (slot, length) in self.lengths().enumerate() {
            seat(backend, slot, tokens(slot as u64, length + 1, VOCAB - 1))?;
        }
        layer.fill(backend, advance(&mut vec![0; tables.len()], self.cached))
    }

    /// Takes `layer`, whose results have `width`, through the steps.
    pub fn run<B: Backend>(
        &self,
        backend: &mut B,
        layer: &mut impl Layer<B>,
        width: usize,
    ) -> Result<Vec<Seen>> {
        let (dtype, read) = (backend.setup().dtype, width.clamp(32, READ_WIDTH));
        let fold = matrix(dtype, 0..read, 0..width, |row, column| f32::from(row == column % read));
        let fold = backend.matrix(&[fold], None)?;
        let head = backend.matrix(&[matrix(dtype, 0..VOCAB, 0..width, |_, _| 0.0)], None)?;
        let (mut x, mut attended) = (backend.operand(width)?, backend.sums(read)?);
        let mut quantised = None;
        if backend.setup().fp8_weights && read == width && width.is_multiple_of(SCALE_ROWS) {
            let identity = backend.matrix(&[fp8_identity(width)], None)?;
            quantised = Some((identity, backend.sums(width)?));
        }
        self.prepare(backend, layer)?;

        let (mut reached, mut seen) = (self.cached.to_vec(), Vec::new());
        for lens in self.steps {
            let spans = advance(&mut reached, lens);
            let pending = launch(backend, batch(&spans, false, 0), &mut x, &head, |backend, x| {
                layer.store(backend)?;
                layer.attend(backend, x)?;
                if let Some((identity, copy)) = &mut quantised {
                    backend.linear(x, identity, copy)?;
                }
                backend.linear(x, &fold, &mut attended)
            })?;
            pending.wait()?;
            let values = backend.read(&attended)?;
            if let Some((_, copy)) = &quantised {
                ensure_rounded(&backend.read(copy)?, &values)?;
            }
            // A long sequence averages to small values, so each is judged by its own.
            seen.extend(values.chunks(read).map(|row| Seen::Values("attention", row.to_vec())));
        }
        Ok(seen)
    }
}

/// Reads an operand through its e4m3 codes, on a device that keeps such.
fn fp8_identity(width: usize) -> HostMatrix<'static> {
    let codes = (0..width * width).map(|at| Fp8::E4m3.encode(f32::from(at % (width + 1) == 0)));
    let scales = vec![1.0; width / SCALE_ROWS * width.div_ceil(SCALE_COLUMNS)];
    let elements = Elements::Fp8 { codes: codes.collect(), scales };
    HostMatrix { elements, rows: width, columns: width, stride: width }
}

/// Three bits of mantissa are off by a sixteenth at most, and 16 bits then round once more.
fn ensure_rounded(quantised: &[f32], values: &[f32]) -> Result<()> {
    for (index, (quantised, value)) in quantised.iter().zip(values).enumerate() {
        let close = (quantised - value).abs() <= value.abs() / 14.0 + 1e-4;
        ensure!(close, "value {index} of attention is {value}, and {quantised} once quantised");
    }
    Ok(())
}
