//! Causal attention over pages, for prefill and decode alike.
//!
//! A sequence's keys are cut into blocks at fixed positions. A query attends to each block alone,
//! and the blocks' results are merged in order. Neither step depends on which other queries are
//! there or which thread does it, so a row gets the same bits however its prompt was chunked.

use std::cell::RefCell;
use std::sync::OnceLock;

use lockstep_common::ids::PAGE_TOKENS;

use super::block::{BLOCK, Partial, Queries};
use super::isa::{Kernel, Pairs};
use super::kv::{Geometry, Kv};
use super::memory::Rows;
use super::norm::scale_into;
use super::pool::Pool;
use super::sequences::{Own, Piece, Sequence};
use super::tile::MAX_ROWS;
use crate::Span;

/// Queries in a task. They all use a block while it is in cache.
const TASK_QUERIES: usize = 96;

/// With fewer tasks than this for each thread, their blocks are shared out instead.
const TASKS_PER_THREAD: usize = 4;

/// The most floats of block results that may wait to be merged.
const SPLIT_FLOATS: usize = 8 << 20;

#[derive(Default)]
struct Scratch {
    /// Holds a kernel's activations.
    queries: Vec<f32>,
    unpacked: Vec<Pairs>,
    block: Partial,
    merged: Partial,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// The queries of one piece that share one KV head. A query is one head of one token.
#[derive(Clone, Copy)]
struct Task {
    piece: Piece,
    head: usize,
}

impl Task {
    fn blocks(&self) -> usize {
        (self.piece.span.start + self.piece.span.len).div_ceil(BLOCK)
    }

    /// A query's row, and its index among the row's heads.
    fn place(&self, query: usize, group: usize) -> (usize, usize) {
        (self.piece.row + query / group, self.head * group + query % group)
    }

    #[inline(always)]
    fn queries<'a, K: Kernel>(
        &self,
        rows: &Rows,
        sequences: &'a [Sequence],
        kv: &'a Kv,
        scratch: &'a mut Vec<f32>,
    ) -> Queries<'a, K> {
        let (Span { slot, start, len }, Geometry { group, key_dim, .. }) =
            (self.piece.span, kv.geometry);
        scratch.resize(len * group * key_dim, 0.0);
        let packed = &mut bytemuck::cast_slice_mut(scratch)[..len * group * key_dim];
        for (query, packed) in packed.chunks_exact_mut(key_dim).enumerate() {
            let (row, head) = self.place(query, group);
            scale_into::<K>(&rows.row(row)[head * key_dim..], 1.0, packed);
        }
        let pages = &sequences[slot].pages[..(start + len).div_ceil(PAGE_TOKENS)];
        Queries { packed, start, kv, head: self.head, pages }
    }
}

pub fn attend<K: Kernel>(pool: &mut Pool, own: Own, queries: &Rows, kv: &Kv, out: &mut Rows) {
    let Geometry { heads, group, value_dim, .. } = kv.geometry;
    let pieces = own.pieces((TASK_QUERIES / group.max(1) / MAX_ROWS * MAX_ROWS).max(MAX_ROWS));
    let tasks = (0..heads).flat_map(|head| pieces.iter().map(move |&piece| Task { piece, head }));
    let tasks: Vec<_> = tasks.collect();

    // Runs one block of a task if given one, and else all of them.
    let run = |task: &Task, only: Option<usize>, scratch: &mut Scratch| {
        K::enable(
            #[inline(always)]
            || {
                let queries = task.queries::<K>(queries, own.sequences, kv, &mut scratch.queries);
                let first = only.unwrap_or(0);
                for block in first..only.map_or(task.blocks(), |block| block + 1) {
                    let out = if block == first { &mut scratch.merged } else { &mut scratch.block };
                    queries.attend(block, &mut scratch.unpacked, out);
                    if block > first {
                        scratch.merged.merge(&scratch.block);
                    }
                }
            },
        );
    };
    let out = out.share::<K::Act>();
    let finish = |task: &Task, merged: &Partial| {
        K::enable(
            #[inline(always)]
            || {
                for (query, (total, sums)) in merged.totals().enumerate() {
                    let (row, head) = task.place(query, group);
                    // SAFETY: each head of each row is in one task.
                    let out = unsafe { out.part(row, head * value_dim, value_dim) };
                    scale_into::<K>(sums, kv.factor() / total, out);
                }
            },
        );
    };

    if !should_split(&tasks, pool.threads(), group * value_dim) {
        return pool.run(tasks.len(), |task| {
            SCRATCH.with_borrow_mut(|scratch| {
                run(&tasks[task], None, scratch);
                finish(&tasks[task], &scratch.merged);
            });
        });
    }
    let most = tasks.iter().map(Task::blocks).max().unwrap_or(0);
    let partials = vec![OnceLock::new(); tasks.len() * most];
    pool.run(partials.len(), |index| {
        let (task, block) = (&tasks[index / most], index % most);
        if block < task.blocks() {
            SCRATCH.with_borrow_mut(|scratch| {
                run(task, Some(block), scratch);
                partials[index].get_or_init(|| scratch.merged.clone());
            });
        }
    });
    pool.run(tasks.len(), |task| {
        let mut blocks = partials[task * most..][..most].iter().filter_map(OnceLock::get);
        let mut merged = blocks.next().cloned().unwrap_or_default();
        blocks.for_each(|block| merged.merge(block));
        finish(&tasks[task], &merged);
    });
}

/// A few long sequences would leave threads idle.
fn should_split(tasks: &[Task], threads: usize, floats_per_token: usize) -> bool {
    let floats = |task: &Task| task.blocks() * task.piece.span.len * floats_per_token;
    threads > 1
        && tasks.len() < TASKS_PER_THREAD * threads
        && tasks.iter().any(|task| task.blocks() > 1)
        && tasks.iter().map(floats).sum::<usize>() <= SPLIT_FLOATS
}
