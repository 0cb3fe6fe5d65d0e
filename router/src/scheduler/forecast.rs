//! How many pages to keep free for output that has not been generated yet.
//!
//! Most requests stop long before their limit, so reserving all of it would waste the pool. The
//! forecast reserves a share, which a retraction raises and quiet steps lower again.

use lockstep_common::ids::PAGE_TOKENS;

use super::sequence::Sequence;

/// Output beyond this is not reserved for: other requests will have ended by then.
const HORIZON: usize = 2048;
const LEAST_SHARE: f32 = 0.25;
const RAISE: f32 = 0.125;
/// Undoes one raise in about 250 steps.
const DECAY: f32 = 0.0005;

pub struct Forecast {
    share: f32,
    conservativeness: f32,
}

impl Forecast {
    pub fn new(conservativeness: f32) -> Self {
        Self { share: LEAST_SHARE, conservativeness }
    }

    /// The pages that `sequence` is expected to need beyond the `held` ones.
    pub fn growth(&self, sequence: &Sequence, held: usize) -> usize {
        let left = sequence.samples_left();
        let output =
            left.min((left.min(HORIZON) as f32 * self.share * self.conservativeness) as usize);
        (sequence.tokens.len() + output).div_ceil(PAGE_TOKENS).saturating_sub(held)
    }

    pub fn retracted(&mut self) {
        self.share = (self.share + RAISE).min(1.0);
    }

    pub fn stepped(&mut self) {
        self.share = (self.share - DECAY).max(LEAST_SHARE);
    }
}
