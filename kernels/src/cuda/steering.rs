//! A step's steers, as the sampling kernels read them. They are known only once the forward pass is
//! under way, so they travel apart from the step's message.

use lockstep_common::sampling::MAX_TOP_LOGPROBS;
use lockstep_common::steering::MAX_BIASES;

use crate::{Setup, Steer};

/// `Steer` in kernels/sampling.cu.
const RECORD_WORDS: usize = 5;

pub fn most_bytes(setup: &Setup) -> usize {
    let sampled = setup.max_slots * (setup.vocab.div_ceil(32) + 2 * MAX_BIASES);
    (1 + setup.max_rows * (RECORD_WORDS + MAX_TOP_LOGPROBS) + sampled) * size_of::<u32>()
}

/// The number of records, a record for each pick up to the last steered one, then their lists.
pub fn encode(steers: &[Steer]) -> Vec<u32> {
    let records = steers.last().map_or(0, |last| last.pick + 1);
    let mut words = vec![0; 1 + records * RECORD_WORDS];
    words[0] = records as u32;
    for Steer { pick, allowed, bias, reported } in steers {
        let bias_at = words.len();
        words.extend(bias.iter().flat_map(|&(token, bias)| [token, bias.to_bits()]));
        let reported_at = words.len();
        words.extend(reported);
        let allowed_at = allowed.as_ref().map_or(0, |_| words.len());
        words.extend(allowed.iter().flat_map(|allowed| &allowed.0));
        let record = [allowed_at, bias_at, bias.len(), reported_at, reported.len()];
        words[1 + pick * RECORD_WORDS..][..RECORD_WORDS].copy_from_slice(&record.map(|n| n as u32));
    }
    words
}
