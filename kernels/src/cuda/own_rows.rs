//! Data-parallel attention: the part of a batch whose KV is on this rank.

use anyhow::Result;

use super::Current;
use super::compile::Unit;
use super::device::{Kernel, Module};
use super::memory::{CHUNK, Rows};
use crate::{Batch, Dtype};

const THREADS: usize = 256;
/// Fewer rows cost no less: the products are bound by their weights.
const FEWEST_ROWS: usize = 16;

pub fn unit(dtype: Dtype) -> Unit {
    Unit::new("own_rows.cu", dtype, &[])
}

/// The own spans as a batch of their own, and the rows that it is padded to. In decode that picks a
/// graph, so it is the same for every group. An idle group works on padding, so no operation meets a
/// batch without rows.
pub fn part_of(batch: &Batch, padded_rows: usize) -> (Batch, usize) {
    let (spans, rows) = (batch.own_spans().to_vec(), batch.own_rows());
    if !batch.is_decode() {
        return (Batch { spans, own: None, picks: Vec::new() }, rows.len().max(1));
    }
    let padded = match &batch.own {
        Some(own) => own.most_spans.next_power_of_two().max(FEWEST_ROWS).min(padded_rows),
        None => padded_rows,
    };
    (Batch { spans, own: None, picks: batch.picks[rows].to_vec() }, padded)
}

pub struct OwnRows {
    narrow: Kernel,
    widen: Kernel,
}

impl OwnRows {
    pub fn new(module: &Module) -> Result<Self> {
        Ok(Self { narrow: module.kernel("narrow")?, widen: module.kernel("widen_rows")? })
    }

    pub fn narrow(&self, own: Current, x: &Rows, out: &Rows) -> Result<()> {
        assert!(x.width == out.width);
        let grid = [own.rows, (x.width / CHUNK).div_ceil(THREADS)];
        self.narrow.launch(grid, THREADS, &[&own.message, &x.buffer, out])
    }

    pub fn widen(&self, own: Current, whole: Current, x: &Rows, out: &Rows) -> Result<()> {
        assert!(x.width == out.width);
        let chunks = x.width / CHUNK;
        let grid = [whole.rows, chunks.div_ceil(THREADS)];
        self.widen.launch(grid, THREADS, &[&own.message, &x.buffer, &out.buffer, &chunks])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Part, Pick, Span};

    #[test]
    fn uneven_groups_replay_the_same_graph() {
        let spans: Vec<_> = (0..60).map(|slot| Span { slot, start: 0, len: 1 }).collect();
        let pick = |row| Pick { row, slot: row, position: 1, sample: true, top: 0 };
        let whole = Batch { spans, own: None, picks: (0..60).map(pick).collect() };
        let part = |group| Part::of(group, 4, |group| [0, 0, 3, 30, 60][group]);
        let padded = [0, 1, 2, 3]
            .map(|group| part_of(&Batch { own: Some(part(group)), ..whole.clone() }, 64).1);
        assert_eq!(padded, [32; 4]);
    }
}
