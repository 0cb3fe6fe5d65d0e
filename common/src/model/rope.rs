//! Rotary position frequencies, and the ways in which models stretch them over longer contexts.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    theta: f64,
    /// How much slower the fully stretched pairs turn.
    factor: f64,
    stretch: Stretch,
    /// Multiplies queries and keys as they turn.
    pub scale: f32,
    /// What MLA multiplies its scores by, since `scale` reaches only a part of its heads.
    pub(super) score_gain: f32,
}

/// Which pairs are slowed down. Fast pairs tell neighbours apart, so most schemes spare them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Stretch {
    All,
    /// Blends by the turns that a pair made over the original context.
    Llama3 {
        context: f64,
        slow_turns: f64,
        fast_turns: f64,
    },
    /// Blends by index, between the pairs that made those turns.
    Yarn {
        context: f64,
        slow_turns: f64,
        fast_turns: f64,
        whole_pairs: bool,
    },
}

/// transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 writes `rope_parameters`.
#[derive(Deserialize)]
pub(super) struct RopeFields {
    rope_theta: Option<f64>,
    rope_scaling: Option<Parameters>,
    rope_parameters: Option<Parameters>,
    partial_rotary_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

#[derive(Default, Deserialize, PartialEq)]
struct Parameters {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_slow: Option<f64>,
    beta_fast: Option<f64>,
    truncate: Option<bool>,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
}

impl Rope {
    pub(super) fn new(fields: RopeFields, trained_context: usize) -> Result<Self> {
        let scaling = fields.rope_scaling.filter(|scaling| *scaling != Parameters::default());
        let given = scaling.or(fields.rope_parameters).unwrap_or_default();
        let share = fields.partial_rotary_factor.or(given.partial_rotary_factor).unwrap_or(1.0);
        ensure!(share == 1.0, "partial_rotary_factor {share} is not supported");

        let kind = given.rope_type.as_deref().or(given.r#type.as_deref()).unwrap_or("default");
        let needed = |value: Option<f64>, name: &str| {
            value.with_context(|| format!("{kind} rope scaling needs `{name}`"))
        };
        let context = fields.original_max_position_embeddings;
        let context = context.or(given.original_max_position_embeddings);
        let context = context.unwrap_or(trained_context as f64);
        let (factor, stretch) = match kind {
            "default" => (1.0, Stretch::All),
            "linear" => (needed(given.factor, "factor")?, Stretch::All),
            "llama3" => {
                let slow_turns = needed(given.low_freq_factor, "low_freq_factor")?;
                let fast_turns = needed(given.high_freq_factor, "high_freq_factor")?;
                (
                    needed(given.factor, "factor")?,
                    Stretch::Llama3 { context, slow_turns, fast_turns },
                )
            }
            "yarn" => {
                let stretch = Stretch::Yarn {
                    context,
                    slow_turns: nonzero(given.beta_slow).unwrap_or(1.0),
                    fast_turns: nonzero(given.beta_fast).unwrap_or(32.0),
                    whole_pairs: given.truncate.unwrap_or(true),
                };
                (given.factor.unwrap_or(trained_context as f64 / context), stretch)
            }
            _ => bail!("the rope scaling {kind:?} is not supported; linear, llama3 and yarn are"),
        };
        let theta = given.rope_theta.or(fields.rope_theta).unwrap_or(10_000.0);
        ensure!(theta > 1.0, "rope_theta is {theta}, but must be above 1");
        ensure!(factor > 0.0 && context > 0.0, "rope scaling needs a positive factor and context");
        let scale = if kind == "yarn" { given.yarn_scale(factor) } else { 1.0 };
        let score_gain = yarn_gain(factor, given.mscale_all_dim.unwrap_or(0.0)).powi(2) as f32;
        Ok(Self { theta, factor, stretch, scale: scale as f32, score_gain })
    }

    /// Qwen's instructions for YaRN leave `max_position_embeddings` at its unstretched value.
    pub(super) fn context(&self, trained_context: usize) -> usize {
        match self.stretch {
            Stretch::Yarn { context, .. } => trained_context.max((context * self.factor) as usize),
            _ => trained_context,
        }
    }

    /// The radians for each position by which each of a head's `dim / 2` pairs turns.
    pub fn frequencies(&self, dim: usize) -> Vec<f32> {
        let frequency = |pair: usize| {
            let plain = self.theta.powf(-2.0 * pair as f64 / dim as f64);
            let slowed = self.slowed_share(pair as f64, plain, dim as f64).clamp(0.0, 1.0);
            (plain * (1.0 - slowed + slowed / self.factor)) as f32
        };
        (0..dim / 2).map(frequency).collect()
    }

    fn slowed_share(&self, pair: f64, frequency: f64, dim: f64) -> f64 {
        match self.stretch {
            Stretch::All => 1.0,
            Stretch::Llama3 { context, slow_turns, fast_turns } => {
                (fast_turns - context * frequency / TAU) / (fast_turns - slow_turns)
            }
            Stretch::Yarn { context, slow_turns, fast_turns, whole_pairs } => {
                let pair_making =
                    |turns: f64| dim / 2.0 * (context / (turns * TAU)).log(self.theta);
                let (mut first, mut last) = (pair_making(fast_turns), pair_making(slow_turns));
                if whole_pairs {
                    (first, last) = (first.floor(), last.ceil());
                }
                let (first, last) = (first.max(0.0), last.min(dim - 1.0));
                (pair - first) / if last == first { 0.001 } else { last - first }
            }
        }
    }
}

impl Parameters {
    /// YaRN sharpens attention to make up for the flatter scores of a longer context.
    fn yarn_scale(&self, factor: f64) -> f64 {
        let gain = |weight| yarn_gain(factor, weight);
        match (self.attention_factor, nonzero(self.mscale), nonzero(self.mscale_all_dim)) {
            (Some(scale), ..) => scale,
            (None, Some(rotated), Some(all)) => gain(rotated) / gain(all),
            _ => gain(1.0),
        }
    }
}

fn yarn_gain(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

fn nonzero(value: Option<f64>) -> Option<f64> {
    value.filter(|&value| value != 0.0)
}
