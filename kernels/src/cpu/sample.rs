//! From a row of logits to a choice, as `lockstep_common::sampling` defines it.
//!
//! Nothing sorts the vocabulary. Each cut is a floor on the logit, and scans skip every vector
//! that lies wholly below the floor.

use std::f32::consts::LOG2_E;

use lockstep_common::grammar::TokenSet;
use lockstep_common::ids::Token;
use lockstep_common::sampling::{Choice, Sampling, derive_seed, gumbel, gumbel_bound};

use super::isa::{Kernel, LANES, Lanes};
use super::sequences::Sequence;
use crate::{Pick, Steer};

type Candidate = (Token, f32);

/// `row` is whole vectors, of which the first `vocab` logits count. It is used up.
pub fn choose<K: Kernel>(
    row: &mut [f32],
    vocab: usize,
    pick: Pick,
    steer: &Steer,
    sequence: &Sequence,
) -> Choice {
    row[vocab..].fill(f32::NEG_INFINITY);
    let peak = largest::<K::V>(row);
    let log_total = mass::<K::V>(row, peak, 1.0).ln();
    if log_total.is_nan() {
        return Choice { token: 0, logprob: f32::NAN, top: Vec::new() };
    }
    let logprob = |logit: f32| logit - peak - log_total;
    let mut top = best::<K::V>(row, pick.top - steer.reported.len());
    top.extend(steer.reported.iter().map(|&token| (token, row[token as usize])));
    top.iter_mut().for_each(|(_, logit)| *logit = logprob(*logit));
    if !pick.sample {
        let token = sequence.tokens[pick.position];
        return Choice { token, logprob: logprob(row[token as usize]), top };
    }

    let mut originals = penalise(row, sequence, pick.position);
    for &(token, bias) in &steer.bias {
        originals.push((token, row[token as usize]));
        row[token as usize] += bias;
    }
    if let Some(allowed) = &steer.allowed {
        keep_only::<K::V>(row, allowed);
    }
    let unchanged = originals.is_empty() && steer.allowed.is_none();
    let peak = if unchanged { peak } else { largest::<K::V>(row) };
    let sampling = &sequence.sampling;
    let token = match sampling.temperature {
        0.0 => at_least::<K::V>(row, peak).first().map_or(0, |first| first.0),
        _ => draw::<K::V>(row, peak, floor::<K::V>(row, peak, sampling), sampling, pick.position),
    };
    let original = originals.iter().find(|original| original.0 == token);
    Choice { token, logprob: logprob(original.map_or(row[token as usize], |pair| pair.1)), top }
}

/// Returns the logits that it changed, as they were.
fn penalise(row: &mut [f32], sequence: &Sequence, position: usize) -> Vec<Candidate> {
    let sampling = &sequence.sampling;
    if !sampling.has_penalties() {
        return Vec::new();
    }
    let tokens = sequence.tokens[..position].iter().enumerate();
    let mut seen: Vec<_> = tokens.map(|(at, &token)| (token, at >= sequence.prompt_len)).collect();
    seen.sort_unstable();
    let penalise_one = |uses: &[(Token, bool)]| {
        let token = uses[0].0;
        let original = row[token as usize];
        let repeated = match original > 0.0 {
            true => original / sampling.repetition_penalty,
            false => original * sampling.repetition_penalty,
        };
        let generated = uses.iter().filter(|(_, generated)| *generated).count() as f32;
        let penalty =
            generated * sampling.frequency_penalty + generated.min(1.0) * sampling.presence_penalty;
        row[token as usize] = (repeated - penalty).min(f32::MAX);
        (token, original)
    };
    seen.chunk_by(|a, b| a.0 == b.0).map(penalise_one).collect()
}

fn keep_only<V: Lanes>(row: &mut [f32], allowed: &TokenSet) {
    let halves = allowed.0.iter().flat_map(|word| [word & 0xffff, word >> LANES]);
    V::enable(
        #[inline(always)]
        || {
            for (logits, bits) in row.as_chunks_mut::<LANES>().0.iter_mut().zip(halves) {
                for (lane, logit) in logits.iter_mut().enumerate() {
                    *logit = if bits & (1 << lane) != 0 { *logit } else { f32::NEG_INFINITY };
                }
            }
        },
    );
}

/// The least logit that survives top-k, top-p and min-p.
fn floor<V: Lanes>(row: &[f32], peak: f32, sampling: &Sampling) -> f32 {
    let Sampling { temperature, top_k, top_p, min_p, .. } = *sampling;
    let weigh = |(_, logit): Candidate| (logit, ((logit - peak) / temperature).exp());
    let cuts_by_count = top_k > 0 && (top_k as usize) < row.len();
    let mut floor = f32::MIN;
    if cuts_by_count {
        floor = best::<V>(row, top_k as usize).last().map_or(floor, |last| last.1);
    }
    if top_p < 1.0 {
        let total = match cuts_by_count {
            true => at_least::<V>(row, floor).into_iter().map(|token| weigh(token).1).sum(),
            false => mass::<V>(row, peak, temperature),
        };
        // The nucleus is usually a small part of the vocabulary, so look a little deeper each time.
        let mut candidates = Vec::new();
        for depth in [3.0, 5.0, 7.0, 9.0, 12.0, f32::INFINITY] {
            let found = at_least::<V>(row, floor.max(peak - depth * temperature));
            candidates = found.into_iter().map(weigh).collect();
            if total_weight(&candidates) >= top_p * total {
                break;
            }
        }
        floor = nucleus_edge(&mut candidates, top_p * total);
    }
    floor.max(peak + temperature * min_p.ln())
}

/// The logit at which the weights, added up from the top, reach `wanted`. It is a quickselect.
fn nucleus_edge(mut weighted: &mut [(f32, f32)], mut wanted: f32) -> f32 {
    while weighted.len() > 1 {
        let half = weighted.len() / 2;
        weighted.select_nth_unstable_by(half, |a, b| b.0.total_cmp(&a.0));
        let (upper, lower) = weighted.split_at_mut(half);
        let above = total_weight(upper);
        (weighted, wanted) =
            if above >= wanted { (upper, wanted) } else { (lower, wanted - above) };
    }
    weighted[0].0
}

fn total_weight(weighted: &[(f32, f32)]) -> f32 {
    weighted.iter().map(|&(_, weight)| f64::from(weight)).sum::<f64>() as f32
}

/// The Gumbel-max draw. A cheap bound on the noise spares nearly every token its two logarithms.
fn draw<V: Lanes>(
    row: &[f32],
    peak: f32,
    floor: f32,
    sampling: &Sampling,
    position: usize,
) -> Token {
    let key = derive_seed(sampling.seed, position as u64);
    let sharpness = sampling.temperature.recip();
    V::enable(
        #[inline(always)]
        || {
            let (mut winner, mut record) = (0, f32::NEG_INFINITY);
            for (first, logits) in (0..).step_by(LANES).zip(row.as_chunks::<LANES>().0) {
                let mut bounds = [0.0; LANES];
                for (lane, (bound, &logit)) in bounds.iter_mut().zip(logits).enumerate() {
                    let hope =
                        (logit - peak) * sharpness + gumbel_bound(key, first + lane as Token);
                    *bound = if logit >= floor { hope } else { f32::NEG_INFINITY };
                }
                if V::load(&bounds).largest() <= record {
                    continue;
                }
                for ((token, logit), bound) in (first..).zip(logits).zip(bounds) {
                    if bound > record {
                        let score = (logit - peak) * sharpness + gumbel(key, token);
                        if score > record {
                            (winner, record) = (token, score);
                        }
                    }
                }
            }
            winner
        },
    )
}

/// The `count` largest logits, best first and the lowest id first among equals.
fn best<V: Lanes>(row: &[f32], count: usize) -> Vec<Candidate> {
    let order = |a: &Candidate, b: &Candidate| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let mut kept = Vec::new();
    if count > 0 {
        scan::<V>(row, f32::NEG_INFINITY, |candidate, floor| {
            kept.push(candidate);
            if kept.len() == 2 * count {
                *floor = kept.select_nth_unstable_by(count - 1, order).1.1.next_up();
                kept.truncate(count);
            }
        });
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}

fn at_least<V: Lanes>(row: &[f32], floor: f32) -> Vec<Candidate> {
    let mut found = Vec::new();
    scan::<V>(row, floor, |candidate, _| found.push(candidate));
    found
}

/// Visits in order the logits that reach `floor`, which the visitor may raise.
fn scan<V: Lanes>(row: &[f32], mut floor: f32, mut visit: impl FnMut(Candidate, &mut f32)) {
    V::enable(
        #[inline(always)]
        || {
            for (first, logits) in (0..).step_by(LANES).zip(row.as_chunks::<LANES>().0) {
                if logits.iter().fold(false, |any, &logit| any | (logit >= floor)) {
                    for (token, &logit) in (first..).zip(logits) {
                        if logit >= floor {
                            visit((token, logit), &mut floor);
                        }
                    }
                }
            }
        },
    );
}

fn largest<V: Lanes>(row: &[f32]) -> f32 {
    V::enable(
        #[inline(always)]
        || {
            let mut peaks = V::splat(f32::NEG_INFINITY);
            for logits in row.as_chunks().0 {
                peaks = V::load(logits).max(peaks);
            }
            peaks.largest()
        },
    )
}

/// The softmax's denominator, where the likeliest token weighs one. NaN if any logit is.
fn mass<V: Lanes>(row: &[f32], peak: f32, temperature: f32) -> f32 {
    V::enable(
        #[inline(always)]
        || {
            let (peak, scale) = (V::splat(peak), V::splat(LOG2_E / temperature));
            let mut totals = V::splat(0.0);
            for logits in row.as_chunks().0 {
                totals = totals + ((V::load(logits) - peak) * scale).exp2::<7>();
            }
            totals.sum()
        },
    )
}
