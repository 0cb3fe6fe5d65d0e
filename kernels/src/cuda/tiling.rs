//! Cuts a batch's attention into pieces of similar cost, enough of them to fill the device.
//!
//! The pieces travel in the step's message. A recorded launch has a block for the most pieces that
//! its batch size can have, so the cut follows the lengths from step to step.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use bytemuck::{Pod, Zeroable};

use crate::Span;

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
    /// One for each piece that waits for a merge, in the order of their `partial`.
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
    /// The pieces that the device works on at once.
    pub lanes: usize,
}

impl Tiling {
    /// Takes each span with its first row.
    pub fn cut(&self, spans: impl Iterator<Item = (usize, Span)>) -> Work {
        let mut tiles: Vec<_> = spans.flat_map(|(row, span)| self.tiles(row, span)).collect();
        // Blocks start in order, and the short ones fill the gaps at the end.
        tiles.sort_by_key(|tile| Reverse(tile.end_key));
        let least = self.min_keys.div_ceil(self.round_keys);
        // Each change of lane may add a piece.
        let all = tiles.iter().map(|tile| self.cost(tile)).sum::<usize>() + self.lanes - 1;
        let share = all.div_ceil(self.lanes).max(least + 1);
        if self.time(&tiles) <= share + least {
            return Work { pieces: tiles, merges: Vec::new() };
        }
        self.wrap(&tiles, share)
    }

    /// In rounds, with one for starting and finishing.
    fn cost(&self, piece: &Piece) -> usize {
        ((piece.end_key - piece.first_key) as usize).div_ceil(self.round_keys) + 1
    }

    /// When the last of `pieces` ends, if each takes the first lane that is free.
    fn time(&self, pieces: &[Piece]) -> usize {
        let mut lanes = BinaryHeap::from(vec![Reverse(0); self.lanes.min(pieces.len())]);
        for piece in pieces {
            lanes.peek_mut().expect("there is a lane").0 += self.cost(piece);
        }
        lanes.iter().map(|lane| lane.0).fold(0, usize::max)
    }

    /// Fills one lane after another to `share`, as words fill lines, and breaks the tiles at their
    /// ends. Launched in the order of their starts, the pieces then fall into just these places.
    fn wrap(&self, tiles: &[Piece], share: usize) -> Work {
        let (mut placed, mut merges, mut filled) = (Vec::new(), Vec::new(), 0);
        for whole in tiles {
            let (first, mut first_key) = (placed.len(), 0);
            while first_key < whole.end_key {
                let start = if filled + 1 < share { filled } else { 0 };
                let room = (share - start - 1) * self.round_keys;
                let end_key = (first_key as usize + room).min(whole.end_key as usize) as u32;
                let piece = Piece { first_key, end_key, ..*whole };
                placed.push((start, piece));
                (filled, first_key) = (start + self.cost(&piece), end_key);
            }
            if let own @ [_, _, ..] = &mut placed[first..] {
                let (first_partial, partials) = (merges.len() as u32, own.len() as u32);
                for ((_, piece), partial) in own.iter_mut().zip(first_partial..) {
                    piece.partial = partial;
                    merges.push(Merge { tile: whole.tile, first_partial, partials });
                }
            }
        }
        placed.sort_by_key(|&(start, _)| start);
        Work { pieces: placed.into_iter().map(|(_, piece)| piece).collect(), merges }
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

    /// The most pieces and merges that so many tiles can give, with a break between any two lanes.
    pub fn bounds(&self, tiles: usize) -> [usize; 2] {
        let breaks = self.lanes - 1;
        [tiles + breaks, tiles.min(breaks) + breaks]
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn pieces_cover_every_key_once_and_load_the_lanes_evenly() {
        for seed in 0..300 {
            let mut rng = StdRng::seed_from_u64(seed);
            let (group, lanes) = (rng.random_range(1..70), rng.random_range(1..800));
            let tiling = Tiling { group, tile_queries: 16, round_keys: 16, min_keys: 64, lanes };
            let spans: Vec<_> = (0..rng.random_range(1..40))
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
                let mut own = work.pieces.clone();
                own.retain(|piece| piece.tile == whole.tile);
                own.sort_by_key(|piece| piece.first_key);
                let end = own.iter().fold(0, |reached, piece| {
                    assert_eq!(piece.first_key, reached, "seed {seed}");
                    piece.end_key
                });
                assert_eq!(end, whole.end_key, "seed {seed}");
            }
            let [pieces, merges] = tiling.bounds(tiles.len());
            assert!(work.pieces.len() <= pieces && work.merges.len() <= merges, "seed {seed}");
            let even = tiles.iter().map(|tile| tiling.cost(tile)).sum::<usize>() / lanes;
            assert!(tiling.time(&work.pieces) <= even + 9, "seed {seed}");
        }
    }
}
