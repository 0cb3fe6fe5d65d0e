//! One rank's model on its device, and the steps that it takes.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lockstep_common::grammar::Grammars;
use lockstep_common::ids::{PAGE_TOKENS, StepId};
use lockstep_common::plan::{SlotOutput, StepPlan, StepResult};
use lockstep_kernels::{Backend, Interrupt, Pending, Stage};

use super::seats::{Receipt, Seats};
use crate::models::{Decoder, Source};
use crate::shard::Shard;

const PROGRESS_EVERY: Duration = Duration::from_secs(5);

pub struct Runner<B: Backend> {
    // Fields drop in order, and the device must outlive what is on it.
    model: Decoder<B>,
    pages: usize,
    group: Shard,
    seats: Seats,
    grammars: Grammars,
    /// The outputs of the last step that sampled for a guide which follows them.
    feedback: Option<mpsc::Receiver<Vec<SlotOutput>>>,
    ops: B,
}

/// A step that the device may still be working on.
pub struct Launched<P> {
    pub id: StepId,
    pending: P,
    receipt: Receipt,
    feedback: Option<mpsc::Sender<Vec<SlotOutput>>>,
    /// Only rank 0 tells the router its choices.
    reports: bool,
}

impl<B: Backend> Runner<B> {
    pub fn load(mut ops: B, source: Source, grammars: Grammars) -> Result<Self> {
        let (rank, layers, mut told) = (ops.setup().rank, source.config.layers, Instant::now());
        let model = Decoder::load(&mut ops, source, |loaded| {
            if told.elapsed() > PROGRESS_EVERY {
                tracing::info!("rank {rank} has loaded {loaded} of {layers} layers");
                told = Instant::now();
            }
        })?;
        let group = source.layout.group;
        Ok(Self {
            model,
            pages: 0,
            group,
            seats: Seats::new(0, group),
            grammars,
            feedback: None,
            ops,
        })
    }

    /// The KV pages that fit, up to what `budget` bytes or one whole context take, whichever is more.
    pub fn capacity(&mut self, budget: usize) -> Result<usize> {
        let (page_bytes, spare) =
            (self.model.page_bytes(&self.ops).max(1), self.ops.spare_bytes()?);
        ensure!(spare >= page_bytes, "the weights and workspace leave no memory for the KV cache");
        let one_context = self.ops.setup().max_context.div_ceil(PAGE_TOKENS);
        Ok((spare / page_bytes).min(one_context.max(budget / page_bytes)))
    }

    pub fn interrupt(&self) -> Interrupt {
        self.ops.interrupt()
    }

    pub fn offer(&mut self) -> Result<Vec<u8>> {
        self.ops.offer()
    }

    /// Starts an epoch, with no sequence seated.
    pub fn open(&mut self, offers: &[Vec<u8>], pages: usize) -> Result<()> {
        if pages != self.pages {
            self.pages = 0;
            self.model.attention.allocate_cache(&mut self.ops, pages)?;
            self.pages = pages;
        }
        self.seats = Seats::new(self.ops.setup().max_slots, self.group);
        self.feedback = None;
        self.ops.join(offers)
    }

    pub fn launch(&mut self, plan: StepPlan) -> Result<Launched<B::Pending>> {
        let Self { model, seats, ops, .. } = self;
        for (slot, change) in plan.changes {
            seats.apply(ops, slot, change)?;
        }
        let (batch, mut receipt) = seats.advance(&plan.advances)?;
        let rounds = batch.picks.len().div_ceil(ops.setup().picks_per_round());
        ops.begin(batch)?;
        ops.stage(Stage::Forward, |ops| model.forward(ops))?;

        // The device is busy with the forward pass while the host waits for tokens and makes masks.
        let mut feedback = None;
        if seats.follows_output(&receipt) {
            let (sender, receiver) = mpsc::channel();
            if let Some(earlier) = self.feedback.replace(receiver) {
                seats.learn(&earlier.recv().context("the step before this one failed")?);
            }
            feedback = Some(sender);
        }
        if rounds > 0 {
            ops.steer(seats.steer(&mut receipt, &self.grammars))?;
            ops.stage(Stage::Sample, |ops| {
                (0..rounds).try_for_each(|round| {
                    model.logits(ops, round)?;
                    ops.choose(round)
                })
            })?;
        }
        Ok(Launched {
            id: plan.id,
            pending: ops.submit()?,
            receipt,
            feedback,
            reports: ops.setup().rank == 0,
        })
    }
}

impl<P: Pending> Launched<P> {
    pub fn wait(self) -> Result<StepResult> {
        let outputs = self.receipt.distribute(self.pending.wait()?);
        if let Some(feedback) = self.feedback {
            let _ = feedback.send(outputs.clone());
        }
        Ok(StepResult { id: self.id, outputs: if self.reports { outputs } else { Vec::new() } })
    }
}
