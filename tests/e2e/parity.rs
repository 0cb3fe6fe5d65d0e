//! Every fixture agrees with transformers, however it is split and whichever kernels run it.

use std::path::Path;

use lockstep_tests::cluster::{Cluster, Launch};
use lockstep_tests::fixture::Fixture;
use safetensors::Dtype;

fn assert_all_agree(serve: impl Fn(&Path) -> Cluster) {
    for fixture in Fixture::all() {
        fixture.assert_parity(&serve(fixture.write().path()));
    }
}

#[test]
fn one_rank() {
    assert_all_agree(|model| Launch::new(model).serve(""));
}

#[test]
fn two_ranks() {
    assert_all_agree(|model| Launch::new(model).serve("--tp 2"));
}

#[test]
fn two_nodes() {
    assert_all_agree(|model| Launch::new(model).serve_nodes(2, "--tp 2"));
}

/// No fixture has four KV heads, and one has only three heads.
#[test]
fn more_ranks_than_kv_heads() {
    assert_all_agree(|model| Launch::new(model).serve_nodes(2, "--tp 4"));
}

#[test]
fn small_steps_without_graphs() {
    let flags = "--chunked-prefill-size 37 --disable-cuda-graph";
    assert_all_agree(|model| Launch::new(model).serve(flags));
}

#[test]
fn in_the_other_type() {
    for (name, flags, dtype) in
        [("llama3", "--dtype float16", Dtype::F16), ("qwen2", "--dtype bfloat16", Dtype::BF16)]
    {
        let fixture = Fixture::named(name);
        fixture.assert_parity_in(dtype, &Launch::new(fixture.write().path()).serve(flags));
    }
}

mod cpu {
    use super::*;

    #[test]
    fn three_ranks() {
        assert_all_agree(|model| Launch::on_cpu(model).serve("--tp 3"));
    }

    #[test]
    fn more_ranks_than_heads() {
        assert_all_agree(|model| Launch::on_cpu(model).serve("--tp 8"));
    }

    /// The other tests run the best kernels that this machine has.
    #[test]
    fn simpler_kernels() {
        #[cfg(target_arch = "x86_64")]
        let has_avx2 = is_x86_feature_detected!("avx2");
        #[cfg(not(target_arch = "x86_64"))]
        let has_avx2 = false;

        for isa in ["portable"].into_iter().chain(has_avx2.then_some("avx2")) {
            println!("{isa}");
            assert_all_agree(|model| Launch::on_cpu(model).env("LOCKSTEP_CPU_ISA", isa).serve(""));
        }
    }
}
