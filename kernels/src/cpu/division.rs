//! Divides attention into tasks.
//!
//! Usually a task is some tokens of one sequence, with one KV head, over all their blocks of keys.
//! Two cases do better by working out some blocks early, in tasks of their own:
//!
//! - A few long sequences would leave threads idle, so each block becomes a task.
//! - Decoding sequences that share a prefix attend to it together. It is then read once, and their
//!   queries fill the tiles.

use std::ops::Range;

use lockstep_common::ids::{PAGE_TOKENS, PageId};

use super::block::{BLOCK, BLOCK_PAGES};
use super::kv::Geometry;
use super::sequences::{Own, Piece};
use super::tile::MAX_ROWS;

/// Queries in a task. They all use a block while it is in cache.
const TASK_QUERIES: usize = 96;

/// Fewer tasks than this for each thread do not keep the threads evenly busy.
const TASKS_PER_THREAD: usize = 3;

/// The most floats of early results that may wait to be merged.
const EARLY_FLOATS: usize = 8 << 20;

#[derive(Clone)]
pub struct Task<'a> {
    /// A part of [`Division::rows`].
    pub rows: Range<usize>,
    /// The first row's position. The others follow it.
    pub start: usize,
    pub head: usize,
    /// Up to the last block's.
    pub pages: &'a [PageId],
    pub blocks: Range<usize>,
    /// The early tasks that cover the blocks before those, and its first row's place among theirs.
    pub earlier: Range<usize>,
    pub place_in_earlier: usize,
}

pub struct Division<'a> {
    /// Lists of the batch's rows. The first is all of them.
    pub rows: Vec<usize>,
    pub early: Vec<Task<'a>>,
    /// These write the output.
    pub last: Vec<Task<'a>>,
}

impl<'a> Division<'a> {
    pub fn new(own: Own<'a>, geometry: Geometry, threads: usize) -> Self {
        let Geometry { heads, group, value_dim, .. } = geometry;
        let pieces = own.pieces((TASK_QUERIES / group.max(1) / MAX_ROWS * MAX_ROWS).max(MAX_ROWS));
        let task = |head, &Piece { row, span }: &Piece| Task {
            rows: row..row + span.len,
            start: span.start,
            head,
            pages: &own.sequences[span.slot].pages[..(span.start + span.len).div_ceil(PAGE_TOKENS)],
            blocks: 0..(span.start + span.len).div_ceil(BLOCK),
            earlier: 0..0,
            place_in_earlier: 0,
        };
        let last = (0..heads).flat_map(|head| pieces.iter().map(move |piece| task(head, piece)));
        let rows = 0..own.spans.iter().map(|span| span.len).sum();
        let mut division = Self { rows: rows.collect(), early: Vec::new(), last: last.collect() };

        let spare = division.last.len() / (TASKS_PER_THREAD * threads);
        let floats = |task: &Task| task.blocks.len() * task.rows.len() * group * value_dim;
        if spare > 1 {
            division.share_prefixes(pieces.len(), spare.min(MAX_ROWS));
        } else if spare == 0
            && threads > 1
            && division.last.iter().map(floats).sum::<usize>() <= EARLY_FLOATS
        {
            division.split_blocks();
        }
        division
    }

    fn split_blocks(&mut self) {
        for task in self.last.iter_mut().filter(|task| task.blocks.len() > 1) {
            let first = self.early.len();
            self.early.extend(task.blocks.clone().map(|block| task.over(block..block + 1)));
            (task.earlier, task.blocks) = (first..self.early.len(), 0..0);
        }
    }

    /// Each head has `per_head` tasks, and at most `team_size` of them join up.
    fn share_prefixes(&mut self, per_head: usize, team_size: usize) {
        // The blocks that lie wholly before a task's only row.
        let passed = |task: &Task<'a>| match task.rows.len() {
            1 => task.pages[..task.start / BLOCK * BLOCK_PAGES].as_chunks::<BLOCK_PAGES>().0,
            _ => &[],
        };
        let prefixes: Vec<_> = self.last[..per_head].iter().map(passed).collect();
        let mut order: Vec<_> =
            (0..per_head).filter(|&index| !prefixes[index].is_empty()).collect();
        order.sort_unstable_by_key(|&index| prefixes[index]);
        let relatives = order.chunk_by(|&a, &b| prefixes[a][0] == prefixes[b][0]);
        for team in relatives.flat_map(|all| all.chunks(team_size)).filter(|team| team.len() > 1) {
            let ends = prefixes[team[0]].iter().zip(prefixes[team[team.len() - 1]]);
            let shared = ends.take_while(|(first, last)| first == last).count();
            let rows = self.rows.len()..self.rows.len() + team.len();
            self.rows.extend(team.iter().map(|&index| self.last[index].rows.start));
            for tasks in self.last.chunks_mut(per_head) {
                let earlier = self.early.len()..self.early.len() + 1;
                self.early.push(Task { rows: rows.clone(), ..tasks[team[0]].over(0..shared) });
                for (place, &index) in team.iter().enumerate() {
                    let task = &mut tasks[index];
                    (task.blocks.start, task.earlier, task.place_in_earlier) =
                        (shared, earlier.clone(), place);
                }
            }
        }
    }
}

impl Task<'_> {
    fn over(&self, blocks: Range<usize>) -> Self {
        let pages = &self.pages[..self.pages.len().min(blocks.end * BLOCK_PAGES)];
        Self { pages, blocks, ..self.clone() }
    }
}
