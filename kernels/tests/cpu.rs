//! The CPU backend's own promises: the same bits however work is divided, and exact draws.

use lockstep_common::ids::{PAGE_TOKENS, PageId, Token};
use lockstep_common::sampling::{Sampling, derive_seed};
use lockstep_kernels::cpu::{Cpu, Isa};
use lockstep_kernels::{Backend, Batch, Dtype, Heads, HostMatrix, Loader, Pick, Setup, Span};

const VOCAB: usize = 50;
const SLOTS: usize = 24;

fn cpu(isa: Isa, threads: usize) -> Cpu {
    let setup = Setup {
        dtype: Dtype::Bf16,
        fp8_weights: false,
        fp8_kv: None,
        rank: 0,
        ranks: 1,
        vocab: VOCAB,
        max_rows: 1024,
        max_slots: SLOTS,
        max_context: 1024,
    };
    Cpu::with_isa(setup, threads, [127, 0, 0, 1].into(), isa).unwrap()
}

fn random_matrix(cpu: &mut Cpu, rows: usize, columns: usize) -> <Cpu as Loader>::Matrix {
    let values = (0..).map(|at| derive_seed(rows as u64, at) as i32 as f32 / i32::MAX as f32);
    cpu.matrix(&[HostMatrix::from_values(Dtype::Bf16, rows, columns, values)], None).unwrap()
}

/// Sequences of 800 tokens or so. All share their first 288, and the even ones their first 544.
/// Runs the batches, and returns what attention gave for each sequence's last row.
fn last_rows(isa: Isa, threads: usize, batches: &[Vec<Span>]) -> Vec<Vec<f32>> {
    let heads = Heads { kv: 2, group: 3, dim: 32 };
    let cpu = &mut cpu(isa, threads);
    let (table, projection) =
        (random_matrix(cpu, VOCAB, heads.qkv_width()), random_matrix(cpu, 32, 192));
    let (mut qkv, mut attended) = (cpu.sums(heads.qkv_width()).unwrap(), cpu.operand(192).unwrap());
    let (mut out, mut rope) = (cpu.sums(32).unwrap(), cpu.rope(&[0.01; 16], 1.0).unwrap());
    let mut kv = cpu.kv(heads, SLOTS * 64).unwrap();
    for slot in 0..SLOTS {
        let owner = |at: usize| if at < [544, 288][slot % 2] { 0 } else { slot };
        let token = |at| (derive_seed(owner(at) as u64, at as u64) % VOCAB as u64) as Token;
        let page = |index| PageId((owner(index * PAGE_TOKENS) * 64 + index) as u32);
        cpu.admit(slot, &(0..1024).map(token).collect::<Vec<_>>(), 1, Sampling::GREEDY).unwrap();
        cpu.map_pages(slot, 0, &(0..64).map(page).collect::<Vec<_>>()).unwrap();
    }
    let mut rows = Vec::new();
    for spans in batches {
        cpu.begin(Batch { spans: spans.clone(), ..Batch::default() }).unwrap();
        cpu.embed(&table, &mut qkv).unwrap();
        cpu.turn(&mut rope).unwrap();
        cpu.rotate_and_store(&mut qkv, None, &rope, &mut kv).unwrap();
        cpu.attend(&qkv, &kv, &mut attended).unwrap();
        cpu.linear(&attended, &projection, &mut out).unwrap();
        let mut end = 0;
        for span in spans {
            end += 32 * span.len;
            rows.resize(rows.len().max(span.slot + 1), Vec::new());
            rows[span.slot] = cpu.read(&out).unwrap()[end - 32..end].to_vec();
        }
    }
    rows
}

#[test]
fn attention_gives_the_same_bits_in_prefill_split_decode_and_shared_decode() {
    let prefills = |spare: usize| {
        (0..SLOTS).map(move |slot| vec![Span { slot, start: 0, len: 760 + slot - spare }])
    };
    let decodes = || (0..SLOTS).map(|slot| Span { slot, start: 759 + slot, len: 1 });
    let one_by_one: Vec<_> = prefills(1).chain(decodes().map(|span| vec![span])).collect();
    let together: Vec<_> = prefills(1).chain([decodes().collect()]).collect();
    for isa in Isa::available() {
        let expected = last_rows(isa, 1, &prefills(0).collect::<Vec<_>>());
        assert!(
            expected.concat().iter().all(|value| value.is_finite()) && expected[0] != expected[2]
        );
        assert_eq!(last_rows(isa, 3, &one_by_one), expected, "{isa:?}");
        assert_eq!(last_rows(isa, 2, &together), expected, "{isa:?}");
    }
}

/// Each token's chance, by sorting.
fn chances(logprobs: &[(Token, f32)], sampling: Sampling) -> Vec<f64> {
    let weight = |&(_, logprob): &(Token, f32)| f64::from(logprob / sampling.temperature).exp();
    let mut kept = logprobs.to_vec();
    kept.sort_by(|a, b| b.1.total_cmp(&a.1));
    kept.truncate(if sampling.top_k == 0 { VOCAB } else { sampling.top_k as usize });
    let mut left = f64::from(sampling.top_p) * kept.iter().map(weight).sum::<f64>();
    let least = f64::from(sampling.min_p) * weight(&kept[0]);
    kept.retain(|token| {
        let needed = left > 0.0;
        left -= weight(token);
        needed && weight(token) >= least
    });
    let (mut chances, total) = (vec![0.0; VOCAB], kept.iter().map(weight).sum::<f64>());
    kept.iter().for_each(|token| chances[token.0 as usize] = weight(token) / total);
    chances
}

#[test]
fn draws_follow_the_cut_softmax() {
    const DRAWS: usize = 20_000;
    let warm = Sampling { temperature: 1.5, ..Sampling::GREEDY };
    let cuts = [(0, 1.0, 0.0), (7, 1.0, 0.0), (0, 0.8, 0.0), (0, 1.0, 0.1), (20, 0.9, 0.05)];
    for (isa, (top_k, top_p, min_p)) in Isa::available().into_iter().cycle().zip(cuts) {
        let sampling = Sampling { top_k, top_p, min_p, ..warm };
        let cpu = &mut cpu(isa, 1);
        let (table, gains) = (random_matrix(cpu, VOCAB, 16), cpu.vector(&[0.5; 16]).unwrap());
        let (mut x, mut normed) = (cpu.sums(16).unwrap(), cpu.operand(16).unwrap());
        let mut step = |second: Token, sample: bool, seed: u64| {
            cpu.admit(0, &[1, second], 1, Sampling { seed, ..sampling }).unwrap();
            let picks = vec![Pick { row: 0, slot: 0, position: 1, sample, top: 0 }];
            cpu.begin(Batch { spans: vec![Span { slot: 0, start: 0, len: 1 }], own: None, picks })
                .unwrap();
            cpu.embed(&table, &mut x).unwrap();
            cpu.add_norm(&mut x, None, &gains, 0.0, &mut normed).unwrap();
            cpu.logits(&normed, &table, 0).unwrap();
            cpu.choose(0).unwrap();
            let choice = cpu.submit().unwrap().remove(0);
            (choice.token, choice.logprob)
        };
        let logprobs: Vec<_> = (0..VOCAB as Token).map(|token| step(token, false, 0)).collect();
        let mut counts = [0.0; VOCAB];
        (0..DRAWS).for_each(|seed| counts[step(0, true, seed as u64).0 as usize] += 1.0);
        for (count, chance) in counts.into_iter().zip(chances(&logprobs, sampling)) {
            let expected = chance * DRAWS as f64;
            assert!(
                (count - expected).abs() <= 4.0 * expected.sqrt(),
                "{count} for {expected}, {sampling:?}"
            );
        }
    }
}
