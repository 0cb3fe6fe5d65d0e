//! Plans DeepSeek-V3 at its published sizes.

use std::cell::RefCell;
use std::collections::BTreeMap;

use clap::Parser;
use lockstep_common::files::ModelFiles;
use lockstep_kernels::HostMatrix;

use super::*;
use crate::weights::Slice;

const H100: usize = 80 << 30;

fn deepseek_v3() -> ModelConfig {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/models/deepseek-v3");
    ModelConfig::read(&ModelFiles::at(folder)).unwrap()
}

fn settings(flags: &str) -> Settings {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        settings: Settings,
    }
    Flags::parse_from(format!("router --model-path m {flags}").split(' ')).settings
}

/// Notes each tensor's shape, and the slices that were read of it.
struct Recorder(Dummy, RefCell<BTreeMap<String, Reads>>);
type Reads = (Vec<usize>, Vec<[Range<usize>; 2]>);

impl Weights for Recorder {
    fn dtype(&self) -> Dtype {
        self.0.dtype()
    }

    fn matrix(&self, name: &str, shape: [usize; 2], slice: Slice) -> Result<HostMatrix<'_>> {
        let mut all = self.1.borrow_mut();
        all.entry(name.into())
            .or_insert((shape.into(), Vec::new()))
            .1
            .push(slice.clone().bounds(shape));
        self.0.matrix(name, shape, slice)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        self.1.borrow_mut().insert(name.into(), (vec![len], Vec::new()));
        self.0.vector(name, len)
    }
}

/// The published checkpoint's tensors in its first `layers`, apart from their scales.
fn published(layers: usize) -> BTreeMap<String, Vec<usize>> {
    let mut all = BTreeMap::from([
        ("model.embed_tokens.weight".to_owned(), vec![129_280, 7168]),
        ("model.norm.weight".to_owned(), vec![7168]),
        ("lm_head.weight".to_owned(), vec![129_280, 7168]),
    ]);
    for layer in 0..layers {
        let mut add = |name: &str, shape: &[usize]| {
            all.insert(format!("model.layers.{layer}.{name}"), shape.into())
        };
        add("input_layernorm.weight", &[7168]);
        add("post_attention_layernorm.weight", &[7168]);
        add("self_attn.q_a_proj.weight", &[1536, 7168]);
        add("self_attn.q_a_layernorm.weight", &[1536]);
        add("self_attn.q_b_proj.weight", &[24_576, 1536]);
        add("self_attn.kv_a_proj_with_mqa.weight", &[576, 7168]);
        add("self_attn.kv_a_layernorm.weight", &[512]);
        add("self_attn.kv_b_proj.weight", &[32_768, 512]);
        add("self_attn.o_proj.weight", &[7168, 16_384]);
        let mut mlps = vec![("mlp".to_owned(), 18_432)];
        if layer >= 3 {
            add("mlp.gate.weight", &[256, 7168]);
            add("mlp.gate.e_score_correction_bias", &[256]);
            mlps = (0..256).map(|expert| (format!("mlp.experts.{expert}"), 2048)).collect();
            mlps.push(("mlp.shared_experts".to_owned(), 2048));
        }
        for (name, width) in mlps {
            add(&format!("{name}.gate_proj.weight"), &[width, 7168]);
            add(&format!("{name}.up_proj.weight"), &[width, 7168]);
            add(&format!("{name}.down_proj.weight"), &[7168, width]);
        }
    }
    all
}

fn record(
    config: &ModelConfig,
    settings: &Settings,
    ranks: Range<usize>,
) -> BTreeMap<String, Reads> {
    let recorder = Recorder(Dummy::new(config, settings), RefCell::default());
    ranks.for_each(|rank| _ = RankPlan::new(config, settings, rank, &recorder, true).unwrap());
    recorder.1.into_inner()
}

#[test]
fn every_published_tensor_is_read_with_its_shape() {
    let read = record(&deepseek_v3(), &settings("--tp 16"), 0..1);
    let parameters: usize = read.values().map(|(shape, _)| shape.iter().product::<usize>()).sum();
    assert_eq!(parameters / 1_000_000_000, 671);
    assert!(read.into_iter().map(|(name, (shape, _))| (name, shape)).eq(published(61)));
}

#[test]
fn shards_tile_each_matrix_along_its_blocks() {
    let config = ModelConfig { layers: 5, ..deepseek_v3() };
    let dp = "--tp 16 --ep 16 --enable-dp-attention --dp 4";
    for flags in ["--tp 8", "--tp 16", "--tp 24", "--tp 32", "--tp 16 --ep 4", dp] {
        let settings = settings(flags);
        let read = record(&config, &settings, 0..settings.tp_size);
        assert!(read.keys().eq(published(5).keys()));
        for (name, (shape, slices)) in read.iter().filter(|(_, (shape, _))| shape.len() == 2) {
            let copies = match name {
                _ if name.contains("_a_proj") || name.ends_with("gate.weight") => settings.tp_size,
                _ if name.contains("self_attn") => settings.attention_groups(),
                _ => 1,
            };
            let axis = usize::from(name.contains("o_proj") || name.contains("down_proj"));
            let mut parts: Vec<_> = slices.iter().map(|slice| slice[axis].clone()).collect();
            parts.retain(|part| !part.is_empty());
            parts.sort_by_key(|part| part.start);
            let unit = if name.contains("_proj") { [64, 128][axis] } else { 1 };
            let mut end = 0;
            for same in parts.chunks(copies) {
                assert!(
                    same == vec![end..same[0].end; copies] && end % unit == 0,
                    "{name}, {flags}"
                );
                end = same[0].end;
            }
            assert_eq!(end, shape[axis], "{name}, {flags}");
        }
    }
}

#[test]
fn a_rank_under_expert_parallelism_reads_only_its_own_experts() {
    let read =
        record(&ModelConfig { layers: 4, ..deepseek_v3() }, &settings("--tp 16 --ep 16"), 3..4);
    let expert = |name: &String| name.split(".experts.").nth(1)?.split('.').next()?.parse().ok();
    let experts: std::collections::BTreeSet<usize> = read.keys().filter_map(expert).collect();
    assert!(experts.into_iter().eq(48..64));
}

#[test]
fn capacity_grows_with_attention_groups_and_an_fp8_cache() {
    let config = deepseek_v3();
    let tokens = |flags| {
        let settings = settings(flags);
        let plan =
            RankPlan::new(&config, &settings, 0, &Dummy::new(&config, &settings), true).unwrap();
        (plan.budget(&settings, Memory::Gpu(H100)).tokens * settings.attention_groups()) as f64
    };
    let plain = tokens("--tp 16");
    assert!(plain > 163_840.0, "one whole context does not fit in {plain} tokens");
    assert!(tokens("--tp 16 --kv-cache-dtype fp8_e4m3") > 1.9 * plain);
    assert!(tokens("--tp 16 --enable-dp-attention --dp 4") > 3.0 * plain);
}

#[test]
fn a_layout_that_cannot_fit_is_refused_with_one_that_would() {
    let error = ensure_fits(&deepseek_v3(), &settings("--tp 8"), 0, Memory::Gpu(H100)).unwrap_err();
    assert!(error.to_string().ends_with("may use only 72.00 GiB; --tp 16 would fit"), "{error}");
}
