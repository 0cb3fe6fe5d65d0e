//! Mixtures of experts, and their fields in config.json.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::file::{Family, check_size};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Experts {
    pub routing: Routing,
    /// The inner width of a routed expert.
    pub width: usize,
    /// The inner width of the experts that every token visits. It may be zero.
    pub shared_width: usize,
    /// The layers that have experts instead of one MLP.
    pub layers: Vec<usize>,
}

/// How a token picks its experts. Both backends implement exactly this.
///
/// An expert's merit is its score plus its bias, and a group's is the sum of its best two. The
/// experts with the most merit in the groups with the most merit are chosen, best first and the
/// lowest index first among equals. Their weights come from their scores, without the bias.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Routing {
    pub scoring: Scoring,
    pub experts: usize,
    pub chosen: usize,
    /// Equal runs of consecutive experts.
    pub groups: usize,
    pub chosen_groups: usize,
    /// Whether the chosen scores are divided by their sum (plus 1e-20).
    pub normalised: bool,
    /// Multiplies the weights.
    pub scale: f32,
}

/// From the router's logits to scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scoring {
    /// Each on its own. Such checkpoints have a bias.
    Sigmoid,
    Softmax,
}

#[derive(Deserialize)]
pub(super) struct ExpertFields {
    n_routed_experts: Option<usize>,
    num_experts: Option<usize>,
    num_local_experts: Option<usize>,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    norm_topk_prob: Option<bool>,

    // DeepSeek's.
    n_shared_experts: Option<usize>,
    n_group: Option<usize>,
    topk_group: Option<usize>,
    routed_scaling_factor: Option<f32>,
    first_k_dense_replace: Option<usize>,
    moe_layer_freq: Option<usize>,
    scoring_func: Option<String>,
    topk_method: Option<String>,

    // Qwen's.
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
}

impl ExpertFields {
    /// None if no layer has experts.
    pub fn interpret(self, family: Family, layers: usize, unit: usize) -> Result<Option<Experts>> {
        let count = self.n_routed_experts.or(self.num_experts).or(self.num_local_experts);
        let plain = Routing {
            scoring: Scoring::Softmax,
            experts: check_size(
                "the number of experts",
                count.context("num_experts is missing")?,
                1,
            )?,
            chosen: self.num_experts_per_tok,
            groups: 1,
            chosen_groups: 1,
            normalised: self.norm_topk_prob.unwrap_or(false),
            scale: 1.0,
        };
        let width = check_size("moe_intermediate_size", self.moe_intermediate_size, unit)?;
        let experts = if family == Family::DeepseekV3 {
            Experts {
                routing: self.grouped(plain)?,
                width,
                shared_width: width.saturating_mul(self.n_shared_experts.unwrap_or(1)),
                layers: (self.first_k_dense_replace.unwrap_or(3)..layers).collect(),
            }
        } else {
            let (step, dense) =
                (self.decoder_sparse_step.unwrap_or(1), self.mlp_only_layers.unwrap_or_default());
            let sparse = |layer: &usize| (layer + 1).is_multiple_of(step) && !dense.contains(layer);
            Experts {
                routing: plain,
                width,
                shared_width: 0,
                layers: (0..layers).filter(sparse).collect(),
            }
        };
        let Routing { experts: count, chosen, groups, chosen_groups, .. } = experts.routing;
        let eligible = count / groups * chosen_groups;
        ensure!(
            (1..=eligible).contains(&chosen),
            "num_experts_per_tok is {chosen}, outside 1 to {eligible}"
        );
        Ok(Some(experts).filter(|experts| !experts.layers.is_empty()))
    }

    fn grouped(&self, plain: Routing) -> Result<Routing> {
        let (scoring, method) = (self.scoring_func.as_deref(), self.topk_method.as_deref());
        ensure!(matches!(scoring, None | Some("sigmoid")), "scoring_func must be \"sigmoid\"");
        ensure!(matches!(method, None | Some("noaux_tc")), "topk_method must be \"noaux_tc\"");
        ensure!(matches!(self.moe_layer_freq, None | Some(1)), "moe_layer_freq must be 1");
        let (groups, chosen_groups) = (self.n_group.unwrap_or(8), self.topk_group.unwrap_or(4));
        ensure!(
            plain.experts.is_multiple_of(groups),
            "n_group ({groups}) must divide the {} experts",
            plain.experts
        );
        ensure!(
            (1..=groups).contains(&chosen_groups),
            "topk_group is {chosen_groups}, outside 1 to {groups}"
        );
        Ok(Routing {
            scoring: Scoring::Sigmoid,
            groups,
            chosen_groups,
            normalised: self.norm_topk_prob.unwrap_or(true),
            scale: self.routed_scaling_factor.unwrap_or(2.5),
            ..plain
        })
    }
}
