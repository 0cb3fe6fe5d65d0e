//! Grouped-query attention, from a row of queries, keys and values on.

use anyhow::Result;

use super::sequences::{Layer, Sequences, rope, table};
use super::{Case, Seen, gains};
use crate::{Backend, Dtype, HeadNorms, Heads, Setup};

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

    fn sequences(&self) -> Sequences<'_> {
        Sequences { cached: &self.cached, steps: &self.steps }
    }
}

struct Grouped<B: Backend> {
    table: B::Matrix,
    norms: Option<HeadNorms<B::Vector>>,
    rope: B::Rope,
    kv: B::Kv,
    qkv: B::Sums,
}

impl<B: Backend> Layer<B> for Grouped<B> {
    fn store(&mut self, backend: &mut B) -> Result<()> {
        backend.embed(&self.table, &mut self.qkv)?;
        backend.turn(&mut self.rope)?;
        backend.rotate_and_store(&mut self.qkv, self.norms.as_ref(), &self.rope, &mut self.kv)
    }

    fn attend(&mut self, backend: &mut B, out: &mut B::Operand) -> Result<()> {
        backend.attend(&self.qkv, &self.kv, out)
    }
}

impl Case for Attention {
    fn setup(&self) -> Setup {
        self.sequences().setup(self.dtype)
    }

    fn run<B: Backend>(&self, backend: &mut B) -> Result<Vec<Seen>> {
        let (heads, sequences) = (self.heads, self.sequences());
        backend.prepare_attention(heads)?;
        let (query, key) =
            (backend.vector(&gains(1, heads.dim))?, backend.vector(&gains(2, heads.dim))?);
        let mut layer = Grouped::<B> {
            table: table(backend, heads.qkv_width())?,
            norms: self.norms.then_some(HeadNorms { query, key, epsilon: 0.1 }),
            rope: rope(backend, heads.dim)?,
            kv: backend.kv(heads, sequences.pages())?,
            qkv: backend.sums(heads.qkv_width())?,
        };
        sequences.run(backend, &mut layer, heads.query_width())
    }
}
