//! Plans and results to and from their protobuf form.

use anyhow::{Context, Error, Result};
use lockstep_proto::cluster as proto;
use lockstep_proto::cluster::change::Kind;

use crate::grammar::Grammar;
use crate::ids::{Epoch, PageId, Slot, StepId};
use crate::plan::{Admission, Advance, Change, SlotOutput, StepPlan, StepResult};
use crate::sampling::{Choice, Sampling};
use crate::steering::{Steering, Thinking};

/// Converts both ways between a struct and its message, where the fields have the same types.
macro_rules! mirror {
    ($name:ident: $($field:ident),*) => {
        impl From<$name> for proto::$name {
            fn from(value: $name) -> Self {
                Self { $($field: value.$field),* }
            }
        }

        impl From<proto::$name> for $name {
            fn from(value: proto::$name) -> Self {
                Self { $($field: value.$field),* }
            }
        }
    };
}

mirror!(Slot: index, generation);
mirror!(
    Sampling: temperature, top_k, top_p, min_p, frequency_penalty, presence_penalty,
    repetition_penalty, seed
);

impl From<StepPlan> for proto::StepPlan {
    fn from(plan: StepPlan) -> Self {
        let change = |(slot, change): (Slot, Change)| proto::Change {
            slot: Some(slot.into()),
            kind: Some(change.into()),
        };
        let advance = |advance: Advance| proto::Advance {
            slot: Some(advance.slot.into()),
            tokens: advance.tokens as u32,
        };
        Self {
            epoch: plan.id.epoch.0,
            step: plan.id.number,
            changes: plan.changes.into_iter().map(change).collect(),
            advances: plan.advances.into_iter().map(advance).collect(),
        }
    }
}

impl TryFrom<proto::StepPlan> for StepPlan {
    type Error = Error;

    fn try_from(plan: proto::StepPlan) -> Result<Self> {
        let change = |change: proto::Change| {
            Ok((slot(change.slot)?, change.kind.context("a change has no kind")?.try_into()?))
        };
        let advance = |advance: proto::Advance| {
            Ok(Advance { slot: slot(advance.slot)?, tokens: advance.tokens as usize })
        };
        Ok(Self {
            id: StepId { epoch: Epoch(plan.epoch), number: plan.step },
            changes: plan.changes.into_iter().map(change).collect::<Result<_>>()?,
            advances: plan.advances.into_iter().map(advance).collect::<Result<_>>()?,
        })
    }
}

impl From<Change> for Kind {
    fn from(change: Change) -> Self {
        match change {
            Change::Admit(admission) => Self::Admit(Box::new(proto::Admit {
                tokens: admission.tokens,
                prompt_len: admission.prompt_len as u32,
                cached: admission.cached as u32,
                sampling: Some(admission.sampling.into()),
                steering: Some(admission.steering.into()),
                stop_tokens: admission.stop_tokens,
                top_logprobs: admission.top_logprobs as u32,
                score_from: admission.score_from.map(|position| position as u32),
            })),
            Change::Map { first, pages } => Self::Map(proto::Map {
                first: first as u32,
                pages: pages.into_iter().map(|page| page.0).collect(),
            }),
            Change::Release => Self::Release(proto::Release {}),
        }
    }
}

impl TryFrom<Kind> for Change {
    type Error = Error;

    fn try_from(kind: Kind) -> Result<Self> {
        Ok(match kind {
            Kind::Admit(admit) => Self::Admit(Box::new(Admission {
                tokens: admit.tokens,
                prompt_len: admit.prompt_len as usize,
                cached: admit.cached as usize,
                sampling: admit.sampling.context("an admission has no sampling")?.into(),
                steering: admit.steering.unwrap_or_default().into(),
                stop_tokens: admit.stop_tokens,
                top_logprobs: admit.top_logprobs as usize,
                score_from: admit.score_from.map(|position| position as usize),
            })),
            Kind::Map(map) => Self::Map {
                first: map.first as usize,
                pages: map.pages.into_iter().map(PageId).collect(),
            },
            Kind::Release(_) => Self::Release,
        })
    }
}

impl From<Steering> for proto::Steering {
    fn from(steering: Steering) -> Self {
        let (biased_tokens, biases) = steering.bias.into_iter().unzip();
        let Thinking { start, end, budget } = steering.thinking.unwrap_or_default();
        Self {
            grammar: steering.grammar.map(|grammar| grammar.0.to_string()),
            biased_tokens,
            biases,
            min_new_tokens: steering.min_new_tokens as u32,
            thinking_start: start,
            thinking_end: end,
            thinking_budget: budget.map(|tokens| tokens as u64),
            reported: steering.reported,
        }
    }
}

impl From<proto::Steering> for Steering {
    fn from(steering: proto::Steering) -> Self {
        let (start, end) = (steering.thinking_start, steering.thinking_end);
        let budget = steering.thinking_budget.map(|tokens| tokens as usize);
        Self {
            grammar: steering.grammar.map(|text| Grammar(text.into())),
            bias: steering.biased_tokens.into_iter().zip(steering.biases).collect(),
            min_new_tokens: steering.min_new_tokens as usize,
            thinking: Some(Thinking { start, end, budget }).filter(|it| !it.end.is_empty()),
            reported: steering.reported,
        }
    }
}

impl From<StepResult> for proto::StepResult {
    fn from(result: StepResult) -> Self {
        let output = |output: SlotOutput| proto::SlotOutput {
            slot: Some(output.slot.into()),
            scored: convert(output.scored),
            sampled: convert(output.sampled),
            failure: output.failure,
        };
        Self {
            epoch: result.id.epoch.0,
            step: result.id.number,
            outputs: result.outputs.into_iter().map(output).collect(),
        }
    }
}

impl TryFrom<proto::StepResult> for StepResult {
    type Error = Error;

    fn try_from(result: proto::StepResult) -> Result<Self> {
        let output = |output: proto::SlotOutput| {
            Ok(SlotOutput {
                slot: slot(output.slot)?,
                scored: convert(output.scored),
                sampled: convert(output.sampled),
                failure: output.failure,
            })
        };
        Ok(Self {
            id: StepId { epoch: Epoch(result.epoch), number: result.step },
            outputs: result.outputs.into_iter().map(output).collect::<Result<_>>()?,
        })
    }
}

impl From<Choice> for proto::Choice {
    fn from(choice: Choice) -> Self {
        let (top_tokens, top_logprobs) = choice.top.into_iter().unzip();
        Self { token: choice.token, logprob: choice.logprob, top_tokens, top_logprobs }
    }
}

impl From<proto::Choice> for Choice {
    fn from(choice: proto::Choice) -> Self {
        let top = choice.top_tokens.into_iter().zip(choice.top_logprobs).collect();
        Self { token: choice.token, logprob: choice.logprob, top }
    }
}

fn slot(slot: Option<proto::Slot>) -> Result<Slot> {
    slot.map(Slot::from).context("a message names no slot")
}

fn convert<A: Into<B>, B>(items: Vec<A>) -> Vec<B> {
    items.into_iter().map(Into::into).collect()
}
