//! How a token is chosen from logits. Both backends implement exactly this.
//!
//! 1. Penalties change the logits: repetition for tokens in the prompt or the output, then
//!    frequency and presence for tokens in the output. Any [`crate::steering`] comes next.
//! 2. At temperature zero the largest logit wins, and the lowest id among equals.
//! 3. Otherwise the logits are divided by the temperature and cut by top-k, then by top-p over what
//!    is left, then by min-p. Each cut is a threshold, so equal logits stay or go together.
//! 4. The survivor with the largest logit plus Gumbel noise wins, which is an exact draw from
//!    their softmax. The noise is a function of seed, position and token, so a request's answer
//!    does not depend on its batch, and ranks agree without talking.

use crate::ids::Token;

/// The most alternatives that can be reported with a choice.
pub const MAX_TOP_LOGPROBS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Zero is greedy. Any other value is at least [`Sampling::MIN_TEMPERATURE`].
    pub temperature: f32,
    /// Keeps the `top_k` likeliest tokens. Zero keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens whose probabilities add up to `top_p`.
    pub top_p: f32,
    /// Keeps tokens at least `min_p` times as likely as the likeliest.
    pub min_p: f32,
    /// Subtracted once for each time that the token is in the output.
    pub frequency_penalty: f32,
    /// Subtracted once if the token is in the output.
    pub presence_penalty: f32,
    /// Divides a positive logit, and multiplies a negative one, if the token has appeared at all.
    pub repetition_penalty: f32,
    /// Differs between the samples of one prompt.
    pub seed: u64,
}

impl Sampling {
    /// Below this, dividing logits could overflow, and the draw is as good as greedy.
    pub const MIN_TEMPERATURE: f32 = 1e-5;

    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        frequency_penalty: 0.0,
        presence_penalty: 0.0,
        repetition_penalty: 1.0,
        seed: 0,
    };

    pub fn has_penalties(&self) -> bool {
        self.frequency_penalty != 0.0
            || self.presence_penalty != 0.0
            || self.repetition_penalty != 1.0
    }
}

/// A token at some position, with the model's own log-probabilities there: those from before
/// penalties, temperature and cuts.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// Always inside the vocabulary.
    pub token: Token,
    /// NaN if the logits held a NaN or overflowed. The token then means nothing.
    pub logprob: f32,
    /// The likeliest tokens, best first, and the lowest id first among equals.
    pub top: Vec<(Token, f32)>,
}

/// SplitMix64's finaliser: a bijection in which every input bit moves every output bit.
#[inline]
pub fn mix(bits: u64) -> u64 {
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// The `index`th member of a family of unrelated seeds.
pub fn derive_seed(seed: u64, index: u64) -> u64 {
    mix(mix(seed).wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// The noise for `token`, where `key` is `derive_seed(seed, position)`.
///
/// The uniform draw takes 32 bits and is used as a distance from one. Floats are densest near zero,
/// so the upper tail, which is where unlikely tokens win, keeps its precision.
pub fn gumbel(key: u64, token: Token) -> f32 {
    let distance = ((noise_bits(key, token) as f32 + 0.5) / 2f32.powi(32)).min(1.0 - f32::EPSILON);
    -(-(-distance).ln_1p()).ln()
}

/// At least [`gumbel`], and much cheaper: the noise is below `-ln(distance)`.
#[inline]
pub fn gumbel_bound(key: u64, token: Token) -> f32 {
    (noise_bits(key, token).leading_zeros() + 1) as f32 * 0.7
}

#[inline]
fn noise_bits(key: u64, token: Token) -> u32 {
    (mix(key ^ u64::from(token)) >> 32) as u32
}
