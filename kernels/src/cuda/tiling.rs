//! Cuts a batch's attention into pieces of similar cost, enough of them to fill the device.
//!
//! The pieces travel in the step's message. A recorded launch has a block for the most pieces that
//! its batch size can have, so the cut follows the lengths from step to step.

use bytemuck::{Pod, Zeroable};

use crate::Span;

/// More pieces of one tile would cost more to merge than they save.
const MAX_SPLITS: usize = 128;
const WHOLE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    span_row: u32,
    first_query: u32,
    queries: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Piece {
    tile: Tile,
    slot: u32,
    span_position: u32,
    first_key: u32,
    end_key: u32,
    partial: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Merge {
    tile: Tile,
    first_partial: u32,
    partials: u32,
}

/// What one KV head has to do. All heads do the same.
#[derive(Default)]
pub struct Work {
    pub pieces: Vec<Piece>,
    pub merges: Vec<Merge>,
}

#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub group: usize,
    pub tile_queries: usize,
    /// Pieces are multiples of this many keys, but for a tile's last.
    pub round_keys: usize,
    /// A shorter piece would not pay for its merge.
    pub min_keys: usize,
    /// The pieces that fill the device.
    pub target: usize,
}

impl Tiling {
    /// Takes each span with its first row.
    pub fn cut(&self, spans: impl Iterator<Item = (usize, Span)>) -> Work {
        let tiles: Vec<_> = spans.flat_map(|(row, span)| self.tiles(row, span)).collect();
        let all_keys: usize = tiles.iter().map(|whole| whole.end_key as usize).sum();
        let fair_share = all_keys.div_ceil(self.target).max(self.min_keys);

        let (mut work, mut partial) = (Work::default(), 0);
        for whole in tiles {
            let keys = whole.end_key as usize;
            let splits = keys.div_ceil(fair_share).min(MAX_SPLITS);
            let length = keys.div_ceil(splits).next_multiple_of(self.round_keys);
            if length >= keys {
                work.pieces.push(whole);
                continue;
            }
            let partials = keys.div_ceil(length) as u32;
            work.merges.push(Merge { tile: whole.tile, first_partial: partial, partials });
            for first_key in (0..whole.end_key).step_by(length) {
                let end_key = whole.end_key.min(first_key + length as u32);
                work.pieces.push(Piece { first_key, end_key, partial, ..whole });
                partial += 1;
            }
        }
        // Blocks start in order, and the short ones fill the gaps at the end.
        work.pieces.sort_by_key(|piece| std::cmp::Reverse(piece.end_key - piece.first_key));
        work
    }

    fn tiles(&self, row: usize, span: Span) -> impl Iterator<Item = Piece> {
        let all = span.len * self.group;
        (0..all).step_by(self.tile_queries).map(move |first| {
            let queries = self.tile_queries.min(all - first);
            Piece {
                tile: Tile {
                    span_row: row as u32,
                    first_query: first as u32,
                    queries: queries as u32,
                },
                slot: span.slot as u32,
                span_position: span.start as u32,
                first_key: 0,
                end_key: (span.start + (first + queries).div_ceil(self.group)) as u32,
                partial: WHOLE,
            }
        })
    }

    /// The most pieces and merges that so many tiles can give. Only tiles above the fair share are
    /// split, so those are fewer than `target`, and so are the pieces that splitting adds.
    pub fn bounds(&self, tiles: usize) -> (usize, usize) {
        ((tiles + self.target).min(tiles * MAX_SPLITS), tiles.min(self.target))
    }

    /// The most pieces that wait for a merge, in any batch.
    pub fn max_partials(&self) -> usize {
        2 * self.target
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn pieces_cover_every_key_once_and_stay_within_their_bounds() {
        for seed in 0..300 {
            let mut rng = StdRng::seed_from_u64(seed);
            let (group, target) = (rng.random_range(1..70), rng.random_range(1..800));
            let tiling = Tiling { group, tile_queries: 16, round_keys: 16, min_keys: 64, target };
            let spans: Vec<_> = (0..rng.random_range(1..20))
                .map(|slot| {
                    let longest = 1 << rng.random_range(0..18);
                    (
                        3 * slot,
                        Span { slot, start: rng.random_range(0..longest), len: 1 + slot % 3 },
                    )
                })
                .collect();
            let work = tiling.cut(spans.iter().copied());

            let tiles: Vec<_> =
                spans.iter().flat_map(|&(row, span)| tiling.tiles(row, span)).collect();
            for whole in &tiles {
                let own = work.pieces.iter().filter(|piece| piece.tile == whole.tile);
                let end = own.fold(0, |reached, piece| {
                    assert_eq!(piece.first_key, reached, "seed {seed}");
                    piece.end_key
                });
                assert_eq!(end, whole.end_key, "seed {seed}");
            }
            let (pieces, merges) = tiling.bounds(tiles.len());
            assert!(work.pieces.len() <= pieces && work.merges.len() <= merges, "seed {seed}");
            let partials: u32 = work.merges.iter().map(|merge| merge.partials).sum();
            assert!(partials as usize <= tiling.max_partials(), "seed {seed}");
        }
    }
}
