//! Which part of each layer a rank holds. Shares are whole units, so they may be uneven or empty.

use std::ops::Range;

use lockstep_common::model::{Experts, GroupedAttention, ModelConfig};
use lockstep_common::settings::Settings;
use lockstep_common::split::share;
use lockstep_kernels::{Heads, Mixture, SCALE_COLUMNS};

/// A rank among those that divide something.
#[derive(Clone, Copy, Debug)]
pub struct Shard {
    pub rank: usize,
    pub ranks: usize,
}

impl Shard {
    /// This rank's part of `0..width`, in whole units. The last unit may be partial.
    pub fn units(self, width: usize, unit: usize) -> Range<usize> {
        let units = share(width.div_ceil(unit), self.ranks, self.rank);
        (units.start * unit).min(width)..(units.end * unit).min(width)
    }

    /// Forms equal teams of consecutive ranks. Returns the team's place, and the place in the team.
    fn teams(self, teams: usize) -> (Self, Self) {
        let size = self.ranks / teams;
        (
            Self { rank: self.rank / size, ranks: teams },
            Self { rank: self.rank % size, ranks: size },
        )
    }
}

/// Where a rank stands in each kind of parallelism.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Among all ranks, which divide the vocabulary and the MLPs.
    pub world: Shard,
    /// Its attention group, each of which has its own sequences.
    pub group: Shard,
    /// Within that group, which divides the heads.
    attention: Shard,
    /// The least inner width that a product's inputs can be cut at.
    unit: usize,
    min_expert_teams: usize,
}

/// A rank's heads, by their index in the model.
#[derive(Clone, Debug, PartialEq)]
pub struct HeadShard {
    pub queries: Range<usize>,
    pub kv: Range<usize>,
}

impl Layout {
    pub fn new(config: &ModelConfig, settings: &Settings, rank: usize) -> Self {
        let world = Shard { rank, ranks: settings.tp_size };
        let (group, attention) = world.teams(settings.attention_groups());
        let unit = if config.fp8 { SCALE_COLUMNS } else { 16 };
        Self { world, group, attention, unit, min_expert_teams: settings.ep_size }
    }

    /// The inner units of an MLP.
    pub fn inner(&self, width: usize) -> Range<usize> {
        self.world.units(width, self.unit)
    }

    /// Some of `count` things, each of which feeds `width` inputs of the output projection.
    pub fn attention_units(&self, count: usize, width: usize) -> Range<usize> {
        self.attention.units(count, if width.is_multiple_of(self.unit) { 1 } else { 2 })
    }

    /// Ranks take whole groups of a KV head and its queries. When ranks outnumber the groups,
    /// several divide one group's queries, and each keeps a copy of its KV head.
    pub fn heads(&self, model: &GroupedAttention) -> HeadShard {
        let (Shard { rank, ranks }, group) = (self.attention, model.heads / model.kv_heads);
        if ranks <= model.kv_heads || !model.head_dim.is_multiple_of(self.unit) {
            let kv = self.attention_units(model.kv_heads, group * model.head_dim);
            return HeadShard { queries: scale(&kv, group), kv };
        }
        let teams = (0..model.kv_heads).map(|head| share(ranks, model.kv_heads, head));
        let mut teams = teams.enumerate().filter(|(_, team)| team.contains(&rank));
        let (head, team) = teams.next().expect("every rank is in a team");
        let own = share(group, team.len(), rank - team.start);
        HeadShard {
            kv: head..head + usize::from(!own.is_empty()),
            queries: head * group + own.start..head * group + own.end,
        }
    }

    /// Teams divide the experts, and a team's ranks divide each expert's inner units. There are
    /// more teams than were asked for if some ranks would get no unit otherwise.
    ///
    /// Returns this rank's part of the mixture, and which inner units those are.
    pub fn experts(&self, model: &Experts, hidden: usize) -> (Mixture, Range<usize>) {
        let (ranks, units) = (self.world.ranks, model.width.div_ceil(self.unit));
        let mut choices = (self.min_expert_teams..ranks).step_by(self.min_expert_teams);
        let teams = choices.find(|&teams| ranks.is_multiple_of(teams) && ranks / teams <= units);
        let (team, member) = self.world.teams(teams.unwrap_or(ranks));
        let (own, inner) =
            (team.units(model.routing.experts, 1), member.units(model.width, self.unit));
        (Mixture { routing: model.routing, hidden, own, width: inner.len() }, inner)
    }
}

impl HeadShard {
    pub fn shape(&self, dim: usize) -> Heads {
        let group = self.queries.len().checked_div(self.kv.len()).unwrap_or(1);
        Heads { kv: self.kv.len(), group, dim }
    }
}

pub fn scale(range: &Range<usize>, factor: usize) -> Range<usize> {
    range.start * factor..range.end * factor
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_query_head_is_on_one_rank_with_its_kv_head() {
        for (heads, kv_heads) in [(9, 3), (7, 1), (32, 8), (4, 4), (28, 4)] {
            let model = GroupedAttention {
                heads,
                kv_heads,
                head_dim: 64,
                qkv_bias: false,
                output_bias: false,
                head_norms: false,
            };
            for (ranks, unit) in (1..=40).flat_map(|ranks| [(ranks, 16), (ranks, SCALE_COLUMNS)]) {
                let mut pairs = Vec::new();
                for rank in 0..ranks {
                    let world = Shard { rank, ranks };
                    let (group, attention) = world.teams(1);
                    let shard =
                        Layout { world, group, attention, unit, min_expert_teams: 1 }.heads(&model);
                    assert!(
                        shard.queries.is_empty() || (shard.queries.start * 64).is_multiple_of(unit)
                    );
                    let group = shard.shape(64).group;
                    let pair = |(local, query)| (query, shard.kv.start + local / group);
                    pairs.extend(shard.queries.clone().enumerate().map(pair));
                }
                let expected = (0..heads).map(|query| (query, query / (heads / kv_heads)));
                assert_eq!(pairs, expected.collect::<Vec<_>>(), "{heads} heads on {ranks} ranks");
            }
        }
    }
}
