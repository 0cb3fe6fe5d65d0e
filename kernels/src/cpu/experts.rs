//! A mixture of experts. Rows are sorted by expert, so a step reads each chosen expert once and
//! the others not at all.

use anyhow::Result;
use lockstep_common::model::{Routing, Scoring};

use super::isa::Kernel;
use super::linear::{self, Product};
use super::matrix::Matrix;
use super::memory::{Arena, Rows, Shared};
use super::pool::Pool;
use crate::{Expert, HostMatrix, Mixture};

pub struct Experts {
    router: Matrix,
    bias: Vec<f32>,
    /// Each own expert's gate and up, and its down.
    own: Vec<[Matrix; 2]>,
}

impl Experts {
    pub fn new(
        arena: &mut Arena,
        pool: &mut Pool,
        router: &HostMatrix,
        bias: &[f32],
        own: &[Expert],
    ) -> Result<Self> {
        let router = Matrix::stacked(arena, pool, std::slice::from_ref(router), None)?;
        let pack = |expert: &Expert| {
            let gate_up = Matrix::gated(arena, pool, &expert.gate, &expert.up)?;
            Ok([gate_up, Matrix::stacked(arena, pool, std::slice::from_ref(&expert.down), None)?])
        };
        Ok(Self { router, bias: bias.to_vec(), own: own.iter().map(pack).collect::<Result<_>>()? })
    }
}

/// The last three have a row for each visit of a row to an own expert.
pub struct ExpertSpace {
    mixture: Mixture,
    logits: Rows,
    inputs: Rows,
    inner: Rows,
    outputs: Rows,
}

impl ExpertSpace {
    pub fn new(arena: &mut Arena, rows: usize, mixture: &Mixture) -> Result<Self> {
        let visits = rows * mixture.routing.chosen.min(mixture.own.len());
        Ok(Self {
            mixture: mixture.clone(),
            logits: Rows::new(arena, rows, mixture.routing.experts)?,
            inputs: Rows::new(arena, visits, mixture.hidden)?,
            inner: Rows::new(arena, visits, mixture.width)?,
            outputs: Rows::new(arena, visits, mixture.hidden)?,
        })
    }
}

#[derive(Clone, Copy, Default)]
struct Visit {
    expert: usize,
    weight: f32,
    /// Its row in the sorted buffers, if the expert is here.
    sorted: Option<usize>,
}

pub fn mix<K: Kernel>(
    pool: &mut Pool,
    rows: usize,
    x: &Rows,
    experts: &Experts,
    space: &mut ExpertSpace,
    add: bool,
    out: &mut Rows,
) {
    let ExpertSpace { mixture, logits, inputs, inner, outputs } = space;
    let chosen = mixture.routing.chosen;
    linear::linear::<K>(pool, x, &[Product::whole(&experts.router, 0..rows)], logits);
    let mut visits = vec![Visit::default(); rows * chosen];
    let shared = Shared::new(&mut visits, chosen);
    pool.run(rows, |row| {
        // SAFETY: each task has a row of its own.
        route(&mixture.routing, logits.row(row), &experts.bias, unsafe {
            shared.part(row, 0, chosen)
        });
    });

    let mut order: Vec<_> =
        (0..visits.len()).filter(|&at| mixture.own.contains(&visits[at].expert)).collect();
    order.sort_by_key(|&at| visits[at].expert);
    order.iter().enumerate().for_each(|(sorted, &at)| visits[at].sorted = Some(sorted));
    inputs.gather::<K::Act>(x, order.iter().map(|at| at / chosen));
    let products = |matrix: usize| -> Vec<_> {
        let mut end = 0;
        let product = |same: &[usize]| {
            end += same.len();
            let expert = &experts.own[visits[same[0]].expert - mixture.own.start];
            Product::whole(&expert[matrix], end - same.len()..end)
        };
        order.chunk_by(|&a, &b| visits[a].expert == visits[b].expert).map(product).collect()
    };
    linear::linear_to_operand::<K>(pool, inputs, &products(0), true, inner);
    linear::linear::<K>(pool, inner, &products(1), outputs);

    let out = out.share::<f32>();
    pool.run(rows, |row| {
        // SAFETY: each task has a row of its own.
        let out = unsafe { out.part(row, 0, mixture.hidden) };
        if !add {
            out.fill(0.0);
        }
        for visit in &visits[row * chosen..][..chosen] {
            let terms = visit.sorted.map_or(&[][..], |sorted| outputs.row::<f32>(sorted));
            out.iter_mut().zip(terms).for_each(|(sum, term)| *sum += visit.weight * term);
        }
    });
}

fn route(routing: &Routing, logits: &[f32], bias: &[f32], visits: &mut [Visit]) {
    let scores: Vec<f32> = match routing.scoring {
        Scoring::Sigmoid => logits.iter().map(|logit| (1.0 + (-logit).exp()).recip()).collect(),
        Scoring::Softmax => {
            let peak = logits.iter().copied().fold(f32::MIN, f32::max);
            let powers: Vec<_> = logits.iter().map(|logit| (logit - peak).exp()).collect();
            let total: f32 = powers.iter().sum();
            powers.into_iter().map(|power| power / total).collect()
        }
    };
    let merit = |expert: usize| (expert, scores[expert] + bias[expert]);
    let size = routing.experts / routing.groups;
    let members = |group: usize| (group * size..(group + 1) * size).map(merit);
    let group_merit = |group| (group, best(members(group), 2).iter().map(|best| best.1).sum());
    let groups = best((0..routing.groups).map(group_merit), routing.chosen_groups);
    let chosen = best(groups.iter().flat_map(|group| members(group.0)), routing.chosen);

    let total = chosen.iter().map(|&(expert, _)| scores[expert]).sum::<f32>() + 1e-20;
    let factor = if routing.normalised { routing.scale / total } else { routing.scale };
    for (visit, (expert, _)) in visits.iter_mut().zip(chosen) {
        *visit = Visit { expert, weight: scores[expert] * factor, sorted: None };
    }
}

/// The `count` with the most merit, best first and the lowest index first among equals.
fn best(candidates: impl Iterator<Item = (usize, f32)>, count: usize) -> Vec<(usize, f32)> {
    let order = |a: &(usize, f32), b: &(usize, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let mut all: Vec<_> = candidates.collect();
    if count < all.len() {
        all.select_nth_unstable_by(count, order);
        all.truncate(count);
    }
    all.sort_unstable_by(order);
    all
}
