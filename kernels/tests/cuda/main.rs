//! Every CUDA operation against its CPU twin.

use std::io::Write;

use lockstep_common::ids::PageId;
use lockstep_common::sampling::Sampling;
use lockstep_kernels::cuda::{self, Cuda, Options};
use lockstep_kernels::twin::{self, Attention, Case, Choices, Products};
use lockstep_kernels::{Backend, Batch, Dtype, Heads, HostMatrix, Loader, Setup, Span};

const OPTIONS: Options = Options { ordinal: 0, memory_fraction: 0.9, graphs: true };
const DTYPES: [Dtype; 2] = [Dtype::Bf16, Dtype::F16];

/// Ends the test unless there are so many GPUs.
macro_rules! need_gpus {
    ($count:expr) => {
        if cuda::gpu_count().unwrap() < $count {
            let test = std::thread::current().name().unwrap_or_default().to_owned();
            // Written past the test harness, which would swallow it.
            return writeln!(std::io::stderr(), "SKIPPED: {test} needs {} GPU(s)", $count).unwrap();
        }
    };
}

mod experts;
mod latent;
mod ranks;

fn check_with(case: &impl Case, options: Options) {
    twin::compare(case, &mut Cuda::new(case.setup(), options).unwrap()).unwrap();
}

fn check(case: &impl Case) {
    check_with(case, OPTIONS);
}

#[test]
fn products_match_at_ragged_widths_and_every_size_of_batch() {
    need_gpus!(1);
    for dtype in DTYPES {
        check(&Products { dtype, hidden: 592, inner: 1072, steps: vec![1, 3, 4, 9, 16, 17, 70] });
        check(&Products { dtype, hidden: 16, inner: 16, steps: vec![2, 33] });
    }
    check(&Products { dtype: Dtype::Bf16, hidden: 8208, inner: 32, steps: vec![2] });
}

#[test]
fn a_product_over_no_columns_is_zero() {
    need_gpus!(1);
    check(&Products { dtype: Dtype::Bf16, hidden: 48, inner: 0, steps: vec![1, 40] });
}

#[test]
fn attention_matches_on_mixed_batches() {
    need_gpus!(1);
    let shapes =
        [(3, 3, 64), (2, 4, 128), (1, 7, 64), (2, 1, 128), (1, 2, 32), (1, 5, 96), (1, 2, 256)];
    for (index, (kv, group, dim)) in shapes.into_iter().enumerate() {
        check(&Attention {
            dtype: DTYPES[index / 2 % 2],
            heads: Heads { kv, group, dim },
            norms: index % 2 == 1,
            cached: vec![0, 15, 16, 70, 0],
            steps: vec![vec![67, 1, 5, 20, 1], vec![1, 0, 33, 1, 2], vec![1; 5]],
        });
    }
}

#[test]
fn attention_matches_for_groups_wider_than_a_tile() {
    need_gpus!(1);
    for group in [17, 71] {
        let heads = Heads { kv: 1, group, dim: 32 };
        let steps = vec![vec![4, 1], vec![1, 1]];
        check(&Attention { dtype: Dtype::Bf16, heads, norms: false, cached: vec![0, 150], steps });
    }
}

#[test]
fn attention_matches_on_long_contexts_whose_keys_are_split() {
    need_gpus!(1);
    for (dtype, dim) in DTYPES.into_iter().zip([128, 64]) {
        // The first step has a tile in which some queries see none of the last piece's keys.
        let (heads, steps) = (Heads { kv: 2, group: 2, dim }, vec![vec![70, 9, 1], vec![1, 1, 1]]);
        check(&Attention { dtype, heads, norms: false, cached: vec![1000, 60, 2500], steps });
    }
}

#[test]
fn a_recorded_step_follows_the_lengths_and_the_batch() {
    need_gpus!(1);
    // One size of graph serves all of these, while a sequence grows into a new page and a split.
    let steps = vec![vec![1, 1, 1, 0], vec![1; 4], vec![0, 1, 1, 1], vec![1, 0, 1, 1], vec![1; 4]];
    let heads = Heads { kv: 2, group: 3, dim: 64 };
    let case =
        Attention { dtype: Dtype::Bf16, heads, norms: true, cached: vec![62, 14, 0, 127], steps };
    for graphs in [true, false] {
        check_with(&case, Options { graphs, ..OPTIONS });
    }
}

#[test]
fn choices_match_with_many_steps_in_flight() {
    need_gpus!(1);
    for (dtype, graphs) in DTYPES.into_iter().zip([true, false]) {
        // The prompts take two rounds, and so few tokens repeat often enough to be penalised.
        let case = Choices { vocab: 37, prompt: 11, steps: 12, ..Choices::small(dtype) };
        check_with(&case, Options { graphs, ..OPTIONS });
    }
}

#[test]
fn choices_match_on_a_real_vocabulary() {
    need_gpus!(1);
    check(&Choices { vocab: 151_665, prompt: 1, steps: 1, ..Choices::small(Dtype::Bf16) });
}

#[test]
fn choices_match_at_the_ends_of_every_range() {
    need_gpus!(1);
    let hot = Sampling { temperature: 100.0, ..Sampling::GREEDY };
    let samplings = vec![
        Sampling { top_k: 1, ..hot },
        Sampling { top_k: 2000, ..hot },
        Sampling { top_k: u32::MAX, top_p: 0.999, ..hot },
        Sampling { top_p: 1e-9, ..hot },
        Sampling { min_p: 1.0, ..hot },
        Sampling { top_k: 5, top_p: 0.5, ..hot },
        Sampling { temperature: Sampling::MIN_TEMPERATURE, top_k: 9, top_p: 0.9, ..hot },
        Sampling { temperature: Sampling::MIN_TEMPERATURE, ..hot },
    ];
    check(&Choices { vocab: 3001, samplings, steps: 4, ..Choices::small(Dtype::Bf16) });
}

#[test]
fn a_logit_that_is_no_number_is_reported() {
    need_gpus!(1);
    for logit in [f32::NAN, f32::INFINITY] {
        check(&Choices { outlier: Some((700, logit)), ..Choices::small(Dtype::F16) });
    }
}

#[test]
fn admissions_may_overflow_a_message_and_weights_a_staging_buffer() {
    need_gpus!(1);
    let (dtype, vocab, length) = (Dtype::F16, 300_001, 400_000);
    let setup = Setup {
        fp8_weights: false,
        fp8_kv: None,
        dtype,
        rank: 0,
        ranks: 1,
        vocab,
        max_rows: 2,
        max_slots: 2,
        max_context: length,
    };
    let mut cuda = Cuda::new(setup, OPTIONS).unwrap();
    let values = (0..vocab).flat_map(|token| [(token % 2003) as f32; 24]);
    let table = cuda.matrix(&[HostMatrix::from_values(dtype, vocab, 24, values)], None).unwrap();
    let mut out = cuda.sums(24).unwrap();
    // The second admission to slot 1 replaces the first.
    for (slot, token) in [(1, 5), (0, 87_381), (1, 300_000)] {
        cuda.admit(slot, &vec![token; length], length, Sampling::GREEDY).unwrap();
    }
    let spans = [0, 1].map(|slot| Span { slot, start: length - 1, len: 1 }).to_vec();
    cuda.begin(Batch { own: None, spans, picks: Vec::new() }).unwrap();
    cuda.embed(&table, &mut out).unwrap();
    assert_eq!(cuda.read(&out).unwrap(), [[1252.0; 24], [1553.0; 24]].concat());
}

#[test]
fn what_cannot_be_served_is_refused_by_name() {
    need_gpus!(1);
    let setup = Products::small(Dtype::Bf16).setup();
    let absent = Cuda::new(setup, Options { ordinal: 99, ..OPTIONS }).err().unwrap();
    assert!(absent.to_string().starts_with("GPU 99 is wanted"), "{absent}");

    let mut cuda = Cuda::new(setup, Options { memory_fraction: 0.0, ..OPTIONS }).unwrap();
    assert_eq!(cuda.spare_bytes().unwrap(), 0);
    let heads = Heads { kv: 1, group: 1, dim: 80 };
    let refusals = [
        (cuda.prepare_attention(heads).err(), "this model's is 80"),
        (cuda.sums(20).err(), "20 is not"),
        (cuda.kv(heads, 1 << 30).err(), "has no room"),
        (cuda.admit(0, &[0; 3], 3, Sampling::GREEDY).err(), "longer than the context"),
        (cuda.map_pages(0, 1, &[PageId(0)]).err(), "longer than the context"),
    ];
    for (error, cause) in refusals {
        assert!(error.is_some_and(|error| error.to_string().contains(cause)), "{cause}");
    }
}
