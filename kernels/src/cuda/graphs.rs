//! Decode steps, recorded once for each size and then replayed.
//!
//! NCCL wants all ranks to record a collective together, and then to replay that same recording. A
//! rank that recorded alone could wait for its peers for ever. So whatever picks a graph must be
//! the same on every rank.

use std::collections::HashMap;

use anyhow::{Context, Result};
use cudarc::driver::CudaGraph;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};

use super::Cuda;
use crate::Stage;

/// By the padded rows of the whole batch and of the own part. A stage may launch nothing.
pub type Graphs = HashMap<(Stage, [usize; 2]), Option<CudaGraph>>;

/// The size that a decode batch is padded to. From 32 rows on, that adds less than a quarter.
pub fn bucket(rows: usize) -> usize {
    let power = rows.next_power_of_two();
    power.min(rows.next_multiple_of((power / 8).max(8)))
}

impl Cuda {
    /// Records `operations` first, if the current batch is the first of its size.
    pub(super) fn replay(
        &mut self,
        stage: Stage,
        operations: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let own_rows = if stage == Stage::Forward { self.own.rows } else { 0 };
        let key = (stage, [self.whole.rows, own_rows]);
        if !self.graphs.contains_key(&key) {
            let graph = self.record(operations)?;
            self.graphs.insert(key, graph);
        }
        Ok(self.graphs[&key].iter().try_for_each(CudaGraph::launch)?)
    }

    fn record(
        &mut self,
        operations: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Option<CudaGraph>> {
        // The stricter mode would fail the thread that waits for the previous step.
        self.device
            .stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let outcome = operations(self);
        let graph = self.device.stream.end_capture(CUgraphInstantiate_flags(0));
        outcome?;
        graph.context("cannot record a CUDA graph")
    }
}
