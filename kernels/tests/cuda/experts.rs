//! FP8 products and mixtures of experts.

use std::io::Write;

use lockstep_common::model::{Routing, Scoring};
use lockstep_kernels::cuda::{self, Cuda};
use lockstep_kernels::twin::{BlockProducts, Case, Experts, Seen};
use lockstep_kernels::{Dtype, Loader, Mixture};

use crate::{DTYPES, OPTIONS, check};

const BF16: Dtype = Dtype::Bf16;

fn products(dtype: Dtype) -> BlockProducts {
    BlockProducts { hidden: 320, outputs: 192, steps: vec![3, 40], ..BlockProducts::small(dtype) }
}

fn plain(scoring: Scoring, experts: usize, chosen: usize) -> Routing {
    Routing { scoring, experts, chosen, groups: 1, chosen_groups: 1, normalised: false, scale: 1.0 }
}

#[test]
fn fp8_products_match_at_half_blocks_and_every_size_of_batch() {
    need_gpus!(1);
    let steps = vec![1, 16, 17, 64, 70];
    for dtype in DTYPES {
        let small = products(dtype);
        check(&BlockProducts { hidden: 576, inner: 320, steps: steps.clone(), ..small });
    }
    let small = products(BF16);
    check(&BlockProducts { hidden: 64, inner: 64, outputs: 64, ..small.clone() });
    check(&BlockProducts { inner: 0, ..small.clone() });
    check(&BlockProducts { fp8_gate: false, ..small });
}

#[test]
fn fp8_products_match_when_they_are_long_or_wide() {
    need_gpus!(1);
    let small = products(BF16);
    check(&BlockProducts { hidden: 7168, inner: 128, steps: vec![1, 24], ..small.clone() });
    check(&BlockProducts { hidden: 128, outputs: 20_032, steps: vec![2, 33], ..small });
}

#[test]
fn fp8_products_match_on_many_rows() {
    need_gpus!(1);
    // There are more runs than a panel, and more items than blocks.
    let small = products(BF16);
    check(&BlockProducts { hidden: 576, inner: 960, outputs: 2112, steps: vec![2200], ..small });
}

#[test]
fn experts_match_in_every_form() {
    need_gpus!(1);
    for (dtype, fp8, hidden, width) in [
        (BF16, true, 704, 192),
        (Dtype::F16, true, 64, 128),
        (BF16, false, 400, 176),
        (Dtype::F16, false, 16, 16),
    ] {
        let steps = vec![1, 3, 4, 13, 24, 40, 300];
        check(&Experts { hidden, width, held: 0..6, steps, ..Experts::small(dtype, fp8) });
    }
}

#[test]
fn routing_matches_for_any_count_and_grouping_and_among_equals() {
    need_gpus!(1);
    let small = Experts::small(BF16, false);
    let grouped = |experts, chosen, groups, chosen_groups| Routing {
        experts,
        chosen,
        groups,
        chosen_groups,
        ..small.routing
    };
    for routing in [
        grouped(256, 8, 8, 4),
        grouped(384, 8, 1, 1),
        grouped(70, 5, 70, 6),
        grouped(1024, 32, 16, 3),
        plain(Scoring::Sigmoid, 1, 1),
        plain(Scoring::Softmax, 5, 5),
        Routing { normalised: true, ..plain(Scoring::Softmax, 128, 16) },
    ] {
        let (held, steps) = (0..routing.experts, vec![1, 20]);
        let case = Experts { routing, held, hidden: 32, width: 16, steps, ..small.clone() };
        check(&case);
        check(&Experts { period: 16, steps: vec![2], ..case });
    }
}

#[test]
fn a_rank_may_hold_few_experts_or_none() {
    need_gpus!(1);
    for (held, width) in [(5..6, 64), (2..2, 64), (0..6, 0)] {
        check(&Experts { held, width, steps: vec![1, 3, 9], ..Experts::small(BF16, true) });
    }
}

#[test]
fn rows_that_are_no_numbers_leave_the_others_alone() {
    need_gpus!(1);
    let sigmoid = Experts { spoiled: 20, ..Experts::small(BF16, true) };
    check(&Experts { fp8: false, routing: plain(Scoring::Softmax, 6, 2), ..sigmoid.clone() });
    check(&sigmoid);
}

#[test]
fn a_batch_whose_results_outgrow_the_scratch_memory_goes_in_slabs() {
    need_gpus!(1);
    // Scratch memory is for every visit, but only those to the two held experts cost time.
    let (routing, steps) = (plain(Scoring::Softmax, 64, 32), vec![2100]);
    check(&Experts { routing, hidden: 1088, held: 7..9, steps, ..Experts::small(BF16, true) });
}

#[test]
fn the_order_in_which_rows_reach_an_expert_changes_no_bit() {
    need_gpus!(1);
    let case = Experts { hidden: 512, steps: vec![40, 40, 40], ..Experts::small(BF16, true) };
    let seen = case.run(&mut Cuda::new(case.setup(), OPTIONS).unwrap()).unwrap();
    let [Seen::Values(_, first), Seen::Values(_, second), Seen::Values(_, third)] = &seen[..]
    else {
        panic!("each step has its values");
    };
    assert!(first == second && first == third);
}

#[test]
fn too_many_experts_are_refused_by_name() {
    need_gpus!(1);
    let mut cuda = Cuda::new(Experts::small(BF16, false).setup(), OPTIONS).unwrap();
    for (experts, chosen, cause) in
        [(1025, 8, "1024 experts, not 1025"), (64, 33, "32 experts, not 33")]
    {
        let routing = plain(Scoring::Softmax, experts, chosen);
        let refusal =
            cuda.expert_space(&Mixture { routing, hidden: 16, own: 0..1, width: 16 }).err();
        assert!(refusal.is_some_and(|error| error.to_string().contains(cause)), "{cause}");
    }
}
