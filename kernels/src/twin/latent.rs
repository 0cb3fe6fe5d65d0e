//! Multi-head latent attention at DeepSeek's sizes, from a row of the down projection on.

use anyhow::Result;

use super::sequences::{Layer, Sequences, rope, table};
use super::{Case, Seen, gains, matrix, noise};
use crate::{Backend, Dtype, LatentHeads, LatentNorms, Setup};

/// For one rank only. `cached` and `steps` are as in [`super::Attention`].
#[derive(Clone, Debug)]
pub struct Latent {
    pub dtype: Dtype,
    pub heads: usize,
    pub query_rank: Option<usize>,
    pub cached: Vec<usize>,
    pub steps: Vec<Vec<usize>>,
}

impl Latent {
    /// Has tiles with whole keys and with split ones, in prefill and in decoding.
    pub fn small(dtype: Dtype) -> Self {
        let steps = vec![vec![25, 3, 1], vec![1; 3]];
        Self { dtype, heads: 3, query_rank: Some(128), cached: vec![0, 270, 5], steps }
    }

    pub fn latent_heads(&self) -> LatentHeads {
        let (count, query_rank) = (self.heads, self.query_rank);
        LatentHeads {
            count,
            query_rank,
            latent: 512,
            plain: 128,
            rotary: 64,
            value: 128,
            scale: 0.06,
        }
    }

    fn sequences(&self) -> Sequences<'_> {
        Sequences { cached: &self.cached, steps: &self.steps }
    }
}

struct Compressed<B: Backend> {
    table: B::Matrix,
    down: B::Sums,
    norms: LatentNorms<B::Vector>,
    rope: B::Rope,
    kv: B::LatentKv,
    query: B::Operand,
    query_up: Option<(B::Matrix, B::Sums)>,
    maps: B::LatentMaps,
    space: B::LatentSpace,
}

impl<B: Backend> Layer<B> for Compressed<B> {
    fn store(&mut self, backend: &mut B) -> Result<()> {
        backend.embed(&self.table, &mut self.down)?;
        backend.turn(&mut self.rope)?;
        backend.store_latent(&self.down, &self.norms, &self.rope, &mut self.kv, &mut self.query)
    }

    fn attend(&mut self, backend: &mut B, out: &mut B::Operand) -> Result<()> {
        let mut queries = &self.down;
        if let Some((up, projected)) = &mut self.query_up {
            backend.linear(&self.query, up, projected)?;
            queries = projected;
        }
        backend.attend_latent(queries, &self.maps, &self.rope, &self.kv, &mut self.space, out)
    }
}

impl Case for Latent {
    fn setup(&self) -> Setup {
        self.sequences().setup(self.dtype)
    }

    fn run<B: Backend>(&self, backend: &mut B) -> Result<Vec<Seen>> {
        let (heads, sequences) = (self.latent_heads(), self.sequences());
        let map = |seed, outputs, inputs: usize| {
            let size = (3.0 / inputs as f32).sqrt();
            matrix(self.dtype, 0..outputs, 0..inputs, |row, column| size * noise(seed, row, column))
        };
        let (mut query_norm, mut query_up, width) = (None, None, heads.query_width());
        if let Some(rank) = self.query_rank {
            query_norm = Some(backend.vector(&gains(1, rank))?);
            query_up = Some((backend.matrix(&[map(2, width, rank)], None)?, backend.sums(width)?));
        }
        let latent_norm = backend.vector(&gains(3, heads.latent))?;
        let maps = map(4, heads.count * (heads.plain + heads.value), heads.latent);
        let mut layer = Compressed::<B> {
            space: backend.latent_space(heads)?,
            table: table(backend, heads.down_width())?,
            down: backend.sums(heads.down_width())?,
            norms: LatentNorms { query: query_norm, latent: latent_norm, epsilon: 0.1 },
            rope: rope(backend, heads.rotary)?,
            kv: backend.latent_kv(heads, sequences.pages())?,
            query: backend.operand(self.query_rank.unwrap_or(0))?,
            query_up,
            maps: backend.latent_maps(heads, &maps)?,
        };
        sequences.run(backend, &mut layer, heads.count * heads.value)
    }
}
