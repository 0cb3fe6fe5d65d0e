//! Causal attention over pages, for prefill and decode alike.
//!
//! A sequence's keys are cut into blocks at fixed positions. A query attends to each block alone,
//! and the blocks' results are merged in order. Neither step depends on which other queries are
//! there or which thread does it, so a row gets the same bits however the work is divided.

use std::cell::RefCell;
use std::sync::OnceLock;

use super::block::{BlockSpace, Partial, Queries};
use super::division::{Division, Task};
use super::isa::Kernel;
use super::kv::{Geometry, Kv};
use super::memory::Rows;
use super::norm::scale_into;
use super::pool::Pool;
use super::sequences::Own;

#[derive(Default)]
struct Scratch {
    /// Holds a kernel's activations.
    queries: Vec<f32>,
    space: BlockSpace,
    block: Partial,
    merged: Partial,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

pub fn attend<K: Kernel>(pool: &mut Pool, own: Own, queries: &Rows, kv: &Kv, out: &mut Rows) {
    let Geometry { group, key_dim, value_dim, .. } = kv.geometry;
    let Division { rows, early, last } = Division::new(own, kv.geometry, pool.threads());
    // A query is one head of one token. These are its row, and its index among the row's heads.
    let places = |task: &Task| {
        let heads = task.head * group..(task.head + 1) * group;
        rows[task.rows.clone()]
            .iter()
            .flat_map(move |&row| heads.clone().map(move |head| (row, head)))
    };
    let partials = vec![OnceLock::new(); early.len()];

    // Leaves a task's result in `scratch.merged`.
    let compute = |tasks: &[Task], index: usize, scratch: &mut Scratch| {
        let (task, next) = (&tasks[index], tasks.get(index + 1).unwrap_or(&tasks[index]));
        let count = task.rows.len() * group;
        scratch.queries.resize(count * key_dim, 0.0);
        let packed = &mut bytemuck::cast_slice_mut(&mut scratch.queries)[..count * key_dim];
        K::enable(
            #[inline(always)]
            || {
                scratch.merged.reset(count, value_dim);
                for earlier in partials[task.earlier.clone()].iter().filter_map(OnceLock::get) {
                    scratch.merged.merge(earlier, task.place_in_earlier * group);
                }
                for (packed, (row, head)) in packed.chunks_exact_mut(key_dim).zip(places(task)) {
                    scale_into::<K>(&queries.row(row)[head * key_dim..], 1.0, packed);
                }
                let queries = Queries::<K> { packed, kv, task, next };
                for block in task.blocks.clone() {
                    queries.attend(block, &mut scratch.space, &mut scratch.block);
                    scratch.merged.merge(&scratch.block, 0);
                }
            },
        );
    };

    pool.run(early.len(), |index| {
        SCRATCH.with_borrow_mut(|scratch| {
            compute(&early, index, scratch);
            partials[index].get_or_init(|| scratch.merged.clone());
        });
    });
    let out = out.share::<K::Act>();
    pool.run(last.len(), |index| {
        SCRATCH.with_borrow_mut(|scratch| {
            compute(&last, index, scratch);
            K::enable(
                #[inline(always)]
                || {
                    for ((total, sums), (row, head)) in
                        scratch.merged.totals().zip(places(&last[index]))
                    {
                        // SAFETY: each head of each row is in one of the last tasks.
                        let out = unsafe { out.part(row, head * value_dim, value_dim) };
                        scale_into::<K>(sums, kv.factor() / total, out);
                    }
                },
            );
        });
    });
}
