//! Which part of each layer a rank holds. Shares are whole units, so they may be uneven or empty.

use std::ops::Range;

use lockstep_common::model::Attention;
use lockstep_common::split::share;
use lockstep_kernels::Heads;

#[derive(Clone, Copy, Debug)]
pub struct Shard {
    pub rank: usize,
    pub ranks: usize,
}

/// A rank's heads, by their index in the model.
#[derive(Clone, Debug, PartialEq)]
pub struct HeadShard {
    pub queries: Range<usize>,
    pub kv: Range<usize>,
}

impl Shard {
    /// This rank's part of `0..width`, in whole units. The last unit may be partial.
    pub fn units(self, width: usize, unit: usize) -> Range<usize> {
        let units = share(width.div_ceil(unit), self.ranks, self.rank);
        (units.start * unit).min(width)..(units.end * unit).min(width)
    }

    /// Ranks take whole groups of a KV head and its queries. When ranks outnumber the groups,
    /// several divide one group's queries, and each keeps a copy of its KV head.
    pub fn heads(self, model: &Attention) -> HeadShard {
        let group = model.heads / model.kv_heads;
        if self.ranks <= model.kv_heads {
            let kv = self.units(model.kv_heads, 1);
            return HeadShard { queries: scale(&kv, group), kv };
        }
        let teams = (0..model.kv_heads).map(|head| share(self.ranks, model.kv_heads, head));
        let mut teams = teams.enumerate().filter(|(_, team)| team.contains(&self.rank));
        let (head, team) = teams.next().expect("every rank is in a team");
        let own = share(group, team.len(), self.rank - team.start);
        HeadShard {
            kv: head..head + usize::from(!own.is_empty()),
            queries: head * group + own.start..head * group + own.end,
        }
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
            let model = Attention {
                heads,
                kv_heads,
                head_dim: 64,
                qkv_bias: false,
                output_bias: false,
                head_norms: false,
            };
            for ranks in 1..=40 {
                let mut pairs = Vec::new();
                for rank in 0..ranks {
                    let shard = Shard { rank, ranks }.heads(&model);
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
