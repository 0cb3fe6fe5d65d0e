//! The operations that are timed, each on a backend of its own.

use anyhow::Result;
use lockstep_common::ids::PAGE_TOKENS;
use lockstep_common::model::{Routing, Scoring};
use lockstep_common::sampling::Sampling;
use lockstep_kernels::cuda::Cuda;
use lockstep_kernels::{
    Backend, Expert, Fp8, Heads, HostMatrix, LatentHeads, LatentNorms, Loader, Mixture, Setup,
};

use crate::bench::{Bench, PLAIN, activations, noise, random, seat, whole};

const FP8: Setup = Setup { fp8_weights: true, ..PLAIN };
const HEADS: Heads = Heads { kv: 8, group: 4, dim: 128 };
const ROUTING: Routing = Routing {
    scoring: Scoring::Sigmoid,
    experts: 256,
    chosen: 8,
    groups: 8,
    chosen_groups: 4,
    normalised: true,
    scale: 2.5,
};

/// The words of a label that give the shape of attention.
fn attention_label([sequences, length, len]: [usize; 3], fp8_kv: Option<Fp8>) -> String {
    let bits = if fp8_kv.is_some() { 8 } else { 16 };
    format!("sequences={sequences} queries={len} keys={length} cache_bits={bits}")
}

impl Bench {
    fn copies_of<T>(&self, mut make: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
        (0..self.copies).map(|_| make()).collect()
    }

    /// `name` is `linear`, `gated` or `fp8_linear`.
    pub fn product(&self, name: &str, rows: usize, outputs: usize, inputs: usize) -> Result<()> {
        let (outputs, inputs) = (self.narrowed(outputs), self.narrowed(inputs));
        let (gated, setup) = (name == "gated", if name == "fp8_linear" { FP8 } else { PLAIN });
        let (mut cuda, batch) = seat(setup, self.batch_of(rows), Sampling::GREEDY)?;
        let weights = [random(outputs, inputs, 0.02, setup.fp8_weights)];
        let matrices = self.copies_of(|| match gated {
            true => cuda.gated_matrix(&weights[0], &weights[0]),
            false => cuda.matrix(&weights, None),
        })?;
        let (x, mut out) = (activations(&mut cuda, &batch, inputs)?, cuda.sums(outputs)?);
        let label = format!("{name} rows={} outputs={outputs} inputs={inputs}", batch.rows());
        let multiply = if gated { Cuda::gated_linear } else { Cuda::linear };
        self.time(label, &mut cuda, &batch, |cuda, copy| {
            multiply(cuda, &x, &matrices[copy], &mut out)
        })
    }

    /// Routing, both products and the sum, on a rank with `width` units of the first `own` experts.
    pub fn experts(&self, rows: usize, own: usize, width: usize) -> Result<()> {
        let (hidden, width) = (self.narrowed(7168), self.narrowed(width));
        let (mut cuda, batch) = seat(FP8, self.batch_of(rows), Sampling::GREEDY)?;
        let mixture = Mixture { routing: ROUTING, hidden, own: 0..own, width };
        let mut space = cuda.expert_space(&mixture)?;
        let expert = |_| Expert {
            gate: random(width, hidden, 0.02, true),
            up: random(width, hidden, 0.02, true),
            down: random(hidden, width, 0.02, true),
        };
        let experts: Vec<_> = (0..own).map(expert).collect();
        // Rows of one stretch of noise would each match one token's, and so be chosen for it.
        let values = (1 << 32..).map(|index| 0.02 * noise(index));
        let router = HostMatrix::from_values(FP8.dtype, ROUTING.experts, hidden, values);
        let bias = [0.0; ROUTING.experts];
        let layers = self.copies_of(|| cuda.experts(&mixture, &router, &bias, &experts))?;
        let (x, mut out) = (activations(&mut cuda, &batch, hidden)?, cuda.sums(hidden)?);
        let label =
            format!("experts rows={} own={own} hidden={hidden} width={width}", batch.rows());
        self.time(label, &mut cuda, &batch, |cuda, copy| {
            cuda.mix_experts(&x, &layers[copy], &mut space, false, &mut out)
        })
    }

    pub fn attention(
        &self,
        sequences: usize,
        length: usize,
        decode: bool,
        fp8_kv: Option<Fp8>,
    ) -> Result<()> {
        let shape @ [sequences, length, _] = self.attention_of(sequences, length, decode);
        let (mut cuda, batch) = seat(Setup { fp8_kv, ..PLAIN }, shape, Sampling::GREEDY)?;
        cuda.prepare_attention(HEADS)?;
        let mut rope = cuda.rope(&[0.01; HEADS.dim / 2], 1.0)?;
        let pages = sequences * length.div_ceil(PAGE_TOKENS);
        let mut layers = self.copies_of(|| cuda.kv(HEADS, pages))?;
        for slot in 0..sequences {
            let mut qkv = activations(&mut cuda, &whole(slot, length), HEADS.qkv_width())?;
            cuda.turn(&mut rope)?;
            for kv in &mut layers {
                cuda.rotate_and_store(&mut qkv, None, &rope, kv)?;
            }
        }
        let qkv = activations(&mut cuda, &batch, HEADS.qkv_width())?;
        let mut out = cuda.operand(HEADS.query_width())?;
        let (Heads { kv, group, dim }, shape) = (HEADS, attention_label(shape, fp8_kv));
        let label = format!("attention {shape} kv={kv} group={group} dim={dim}");
        self.time(label, &mut cuda, &batch, |cuda, copy| cuda.attend(&qkv, &layers[copy], &mut out))
    }

    /// MLA, with the maps from the latent to each head's key and value.
    pub fn latent(
        &self,
        count: usize,
        [sequences, length]: [usize; 2],
        decode: bool,
        fp8_kv: Option<Fp8>,
    ) -> Result<()> {
        let (count, latent, plain, rotary, value) =
            (count.div_ceil(self.shrink), 512, 128, 64, 128);
        let query_rank = Some(1536);
        let heads = LatentHeads { count, query_rank, latent, plain, rotary, value, scale: 0.07 };
        let shape @ [sequences, length, _] = self.attention_of(sequences, length, decode);
        let (mut cuda, batch) = seat(Setup { fp8_kv, ..FP8 }, shape, Sampling::GREEDY)?;
        cuda.latent_space(heads)?;
        let mut rope = cuda.rope(&[0.01; 32], 1.0)?;
        let (query, mut compressed) = (Some(cuda.vector(&[1.0; 1536])?), cuda.operand(1536)?);
        let norms = LatentNorms { query, latent: cuda.vector(&[1.0; 512])?, epsilon: 1e-6 };
        let maps = random(count * (plain + value), latent, 0.05, false);
        let pages = sequences * length.div_ceil(PAGE_TOKENS);
        let mut layers = self
            .copies_of(|| Ok((cuda.latent_maps(heads, &maps)?, cuda.latent_kv(heads, pages)?)))?;
        for slot in 0..sequences {
            let down = activations(&mut cuda, &whole(slot, length), heads.down_width())?;
            cuda.turn(&mut rope)?;
            for (_, kv) in &mut layers {
                cuda.store_latent(&down, &norms, &rope, kv, &mut compressed)?;
            }
        }
        let queries = activations(&mut cuda, &batch, heads.query_width())?;
        cuda.turn(&mut rope)?;
        let mut out = cuda.operand(count * value)?;
        let label = format!("latent {} heads={count}", attention_label(shape, fp8_kv));
        self.time(label, &mut cuda, &batch, |cuda, copy| {
            let (maps, kv) = &layers[copy];
            cuda.attend_latent(&queries, maps, &rope, kv, &mut (), &mut out)
        })
    }

    pub fn sampling(&self, rows: usize, name: &str, sampling: Sampling) -> Result<()> {
        let (rows, vocab) = (rows.div_ceil(self.shrink), 128_256 / self.shrink);
        let (mut cuda, batch) = seat(Setup { vocab, ..PLAIN }, [rows, 1, 1], sampling)?;
        let head = cuda.matrix(&[random(vocab, 64, 1.0, false)], None)?;
        let x = activations(&mut cuda, &batch, 64)?;
        cuda.logits(&x, &head, 0)?;
        self.time(format!("{name} rows={rows} vocab={vocab}"), &mut cuda, &batch, |cuda, _| {
            cuda.choose(0)
        })
    }
}
