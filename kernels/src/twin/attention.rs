//! The attention half of a layer, over scattered pages that were full of NaN before.

use anyhow::Result;
use lockstep_common::ids::{PAGE_TOKENS, PageId, Token};
use lockstep_common::sampling::Sampling;

use super::{Case, Seen, alone, batch, gains, launch, matrix, noise, tokens};
use crate::{Backend, Batch, Dtype, HeadNorms, Heads, Pending, Setup, Span, Stage};

/// The last token's queries, keys and values are NaN.
const VOCAB: usize = 64;
const POISON: Token = VOCAB as Token - 1;

/// For one rank only.
#[derive(Clone, Debug)]
pub struct Attention {
    pub dtype: Dtype,
    pub heads: Heads,
    pub norms: bool,
    /// For each sequence, how many tokens have KV before the first step.
    pub cached: Vec<usize>,
    /// For each step, how far each sequence advances.
    pub steps: Vec<Vec<usize>>,
}

impl Attention {
    /// Reaches both shapes of kernel, with and without split keys.
    pub fn small(dtype: Dtype, dim: usize) -> Self {
        let heads = Heads { kv: 1, group: 3, dim };
        Self {
            dtype,
            heads,
            norms: true,
            cached: vec![0, 1030, 5],
            steps: vec![vec![45, 11, 2], vec![1; 3]],
        }
    }

    fn lengths(&self) -> impl Iterator<Item = usize> {
        let advanced = |slot: usize| self.steps.iter().map(|step| step[slot]).sum::<usize>();
        self.cached.iter().enumerate().map(move |(slot, cached)| cached + advanced(slot))
    }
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

struct Layer<B: Backend> {
    table: B::Matrix,
    norms: Option<HeadNorms<B::Vector>>,
    rope: B::Rope,
    kv: B::Kv,
    qkv: B::Sums,
}

impl<B: Backend> Layer<B> {
    fn new(backend: &mut B, case: &Attention, pages: usize) -> Result<Self> {
        let Attention { dtype, heads, .. } = *case;
        backend.prepare_attention(heads)?;
        let value = |token, column| {
            if token == POISON as usize { f32::NAN } else { 2.0 * noise(0, token, column) }
        };
        let pairs = heads.dim / 2;
        let frequencies: Vec<_> =
            (0..pairs).map(|i| 1e4f32.powf(-(i as f32) / pairs as f32)).collect();
        let (query, key) =
            (backend.vector(&gains(1, heads.dim))?, backend.vector(&gains(2, heads.dim))?);
        Ok(Self {
            table: backend.matrix(&[matrix(dtype, 0..VOCAB, 0..heads.qkv_width(), value)], None)?,
            norms: case.norms.then_some(HeadNorms { query, key, epsilon: 0.1 }),
            rope: backend.rope(&frequencies, 1.125)?,
            kv: backend.kv(heads, pages)?,
            qkv: backend.sums(heads.qkv_width())?,
        })
    }

    fn store(&mut self, backend: &mut B) -> Result<()> {
        backend.embed(&self.table, &mut self.qkv)?;
        backend.turn(&mut self.rope)?;
        backend.rotate_and_store(&mut self.qkv, self.norms.as_ref(), &self.rope, &mut self.kv)
    }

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

impl Case for Attention {
    fn setup(&self) -> Setup {
        let room = || self.lengths().map(|length| length + PAGE_TOKENS);
        alone(self.dtype, VOCAB, room().sum(), self.cached.len(), room().fold(0, usize::max))
    }

    fn run<B: Backend>(&self, backend: &mut B) -> Result<Vec<Seen>> {
        let (slots, width) = (self.cached.len(), self.heads.query_width());
        let pages: Vec<_> = self.lengths().map(|length| length.div_ceil(PAGE_TOKENS)).collect();
        let mut free: Vec<_> = (0..pages.iter().sum::<usize>() as u32).map(PageId).collect();
        free.sort_by_key(|page| page.0.reverse_bits());
        let mut layer = Layer::new(backend, self, free.len())?;
        let identity =
            matrix(self.dtype, 0..width, 0..width, |row, column| f32::from(row == column));
        let identity = backend.matrix(&[identity], None)?;
        let head = backend.matrix(&[matrix(self.dtype, 0..VOCAB, 0..width, |_, _| 0.0)], None)?;
        let (mut x, mut attended) = (backend.operand(width)?, backend.sums(width)?);

        let tables: Vec<_> = pages.iter().map(|pages| free.split_off(free.len() - pages)).collect();
        let seat = |backend: &mut B, slot: usize, tokens: Vec<Token>| {
            backend.admit(slot, &tokens, tokens.len(), Sampling::GREEDY)?;
            backend.map_pages(slot, 0, &tables[slot])
        };
        let mut stale = Vec::new();
        for (slot, cached) in self.cached.iter().enumerate() {
            let (start, end) = (cached - cached % PAGE_TOKENS, pages[slot] * PAGE_TOKENS);
            seat(backend, slot, vec![POISON; end])?;
            stale.extend((start < end).then_some(Span { slot, start, len: end - start }));
        }
        layer.fill(backend, stale)?;
        for (slot, length) in self.lengths().enumerate() {
            seat(backend, slot, tokens(slot as u64, length + 1, VOCAB - 1))?;
        }
        let mut reached = vec![0; slots];
        layer.fill(backend, advance(&mut reached, &self.cached))?;

        let mut seen = Vec::new();
        for lens in &self.steps {
            let spans = advance(&mut reached, lens);
            let pending = launch(backend, batch(&spans, false, 0), &mut x, &head, |backend, x| {
                layer.store(backend)?;
                backend.attend(&layer.qkv, &layer.kv, x)?;
                backend.linear(x, &identity, &mut attended)
            })?;
            pending.wait()?;
            // A long sequence averages to small values, so each is judged by its own.
            let mut values = backend.read(&attended)?.into_iter();
            let rows = (0..lens.iter().sum()).map(|_| values.by_ref().take(width).collect());
            seen.extend(rows.map(|row| Seen::Values("attention", row)));
        }
        Ok(seen)
    }
}
