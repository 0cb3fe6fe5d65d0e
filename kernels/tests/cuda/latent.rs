//! Multi-head latent attention, and both kinds of attention over a cache in FP8.

use std::io::Write;

use lockstep_kernels::cuda::{self, Cuda, Options};
use lockstep_kernels::twin::{Attention, Case, Latent, WithFp8};
use lockstep_kernels::{Dtype, Fp8, Heads, LatentHeads, Loader};

use super::{DTYPES, OPTIONS, check, check_with};

const FORMATS: [Fp8; 2] = [Fp8::E4m3, Fp8::E5m2];

fn latent(heads: usize, cached: &[usize], steps: &[&[usize]]) -> Latent {
    let steps = steps.iter().map(|step| step.to_vec()).collect();
    Latent { dtype: Dtype::Bf16, heads, query_rank: Some(64), cached: cached.to_vec(), steps }
}

#[test]
fn mixed_batches_match_for_few_heads_with_and_without_a_query_rank() {
    need_gpus!(1);
    let shapes = [(0, Some(64)), (1, None), (2, Some(1536)), (5, None), (8, Some(96)), (16, None)];
    for (index, (heads, query_rank)) in shapes.into_iter().enumerate() {
        let case = latent(heads, &[0, 15, 64, 70], &[&[19, 1, 5, 2], &[1, 0, 3, 1], &[1; 4]]);
        check(&Latent { dtype: DTYPES[index / 2 % 2], query_rank, ..case });
    }
}

#[test]
fn heads_may_fill_more_than_a_tile() {
    need_gpus!(1);
    for heads in [67, 128] {
        check(&latent(heads, &[0, 200], &[&[3, 2], &[1, 1]]));
    }
}

#[test]
fn long_contexts_match_when_blocks_take_many_rounds() {
    need_gpus!(1);
    // In the first step, some queries of a tile see none of its last piece's keys.
    check(&latent(4, &[1020, 3], &[&[9, 1], &[1, 1]]));
    check(&latent(8, &[40_000, 700, 5], &[&[1, 1, 1]]));
}

#[test]
fn a_large_batch_goes_in_slabs_that_cut_through_spans() {
    need_gpus!(1);
    check(&latent(128, &[0, 9, 0, 20, 0, 260], &[&[50, 50, 50, 50, 52, 9]]));
}

#[test]
fn a_recorded_step_follows_the_lengths_and_the_batch() {
    need_gpus!(1);
    let steps: [&[_]; _] = [&[1, 1, 1, 0], &[1; 4], &[0, 1, 1, 1], &[1, 0, 1, 1], &[1; 4]];
    for graphs in [true, false] {
        check_with(&latent(2, &[126, 14, 0, 255], &steps), Options { graphs, ..OPTIONS });
    }
}

#[test]
fn latents_may_be_kept_in_fp8() {
    need_gpus!(1);
    for dtype in DTYPES {
        for format in FORMATS {
            let case = Latent { heads: 2, ..Latent::small(dtype) };
            check(&WithFp8 { kv: Some(format), weights: false, case });
        }
    }
}

#[test]
fn keys_and_values_may_be_kept_in_fp8() {
    need_gpus!(1);
    for (index, dim) in [128, 64, 32, 96, 256].into_iter().enumerate() {
        let case = Attention {
            dtype: DTYPES[index / 2 % 2],
            heads: Heads { kv: 2, group: 2, dim },
            norms: false,
            cached: vec![0, 15, 400],
            steps: vec![vec![67, 1, 20], vec![1; 3]],
        };
        check(&WithFp8 { kv: Some(FORMATS[index % 2]), weights: false, case });
    }
}

#[test]
fn results_are_quantised_where_weights_are_fp8() {
    need_gpus!(1);
    let dtype = Dtype::Bf16;
    check(&WithFp8 { kv: None, weights: true, case: Latent::small(dtype) });
    for dim in [64, 128, 256] {
        check(&WithFp8 { kv: None, weights: true, case: Attention::small(dtype, dim) });
    }
}

#[test]
fn a_head_has_one_scale_however_many_blocks_expand_it() {
    need_gpus!(1);
    // A head has one block, then 4, and then twice 16, which find their counters as they were left.
    let case = latent(24, &[0, 0], &[&[35, 30], &[17, 2], &[1, 1], &[1, 1]]);
    check(&WithFp8 { kv: None, weights: true, case });
}

#[test]
fn other_sizes_are_refused_by_name() {
    need_gpus!(1);
    let case = Latent::small(Dtype::Bf16);
    let mut cuda = Cuda::new(case.setup(), OPTIONS).unwrap();
    let error = cuda.latent_space(LatentHeads { latent: 256, ..case.latent_heads() }).unwrap_err();
    assert!(error.to_string().ends_with("are [256, 128, 64, 128]"), "{error}");
}
