//! From logits to choices, and their way back to the host.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use lockstep_common::ids::Token;
use lockstep_common::plan::STEPS_IN_FLIGHT;
use lockstep_common::sampling::{Choice, MAX_TOP_LOGPROBS};

use super::alarm::Witness;
use super::compile::Unit;
use super::device::{Device, Kernel, Module};
use super::memory::{Buffer, Pinned, Uploader};
use super::{Current, steering};
use crate::{Dtype, Pending, Pick, Setup, Steer};

const RUN_TOKENS: usize = 128;
const PEAK_BYTES: usize = 16;
const SURVEY_THREADS: usize = 256;
const CHOOSE_THREADS: usize = 1024;

pub fn unit() -> Unit {
    let defines = [
        ("RUN_TOKENS", RUN_TOKENS),
        ("SURVEY_THREADS", SURVEY_THREADS),
        ("CHOOSE_THREADS", CHOOSE_THREADS),
    ];
    // Logits are f32 whatever the weights are, so one build serves both types.
    Unit::new("sampling.cu", Dtype::Bf16, &defines)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    token: Token,
    logprob: f32,
}

pub struct Sampler {
    device: Arc<Device>,
    setup: Setup,
    survey: Kernel,
    choose: Kernel,
    /// `[ranks, picks, vocabulary share]` for the present round.
    pub logits: Buffer,
    steering: Buffer,
    /// Whether `steering` holds any steers, which a step without them must clear.
    is_steered: bool,
    scores: Buffer,
    peaks: Buffer,
    /// For each pick of the step, its token and then its likeliest ones.
    results: Buffer,
    /// A step owns the pinned buffer that its results arrive in, and gives it back when it is done.
    idle: (Sender<Pinned>, Receiver<Pinned>),
}

impl Sampler {
    /// The bytes of the logits, scores, peaks, results and steering.
    fn sizes(setup: &Setup) -> [usize; 5] {
        let (picks, runs) = (setup.picks_per_round(), setup.vocab.div_ceil(RUN_TOKENS));
        [
            setup.ranks * picks * setup.vocab_share() * size_of::<f32>(),
            picks * runs * RUN_TOKENS * size_of::<f32>(),
            picks * 2 * runs * PEAK_BYTES,
            setup.max_rows * (1 + MAX_TOP_LOGPROBS) * size_of::<Entry>(),
            steering::most_bytes(setup),
        ]
    }

    pub fn bytes(setup: &Setup) -> usize {
        Self::sizes(setup).iter().sum()
    }

    pub fn new(device: &Arc<Device>, setup: Setup, module: &Module) -> Result<Self> {
        let [logit_bytes, score_bytes, peak_bytes, result_bytes, steering_bytes] =
            Self::sizes(&setup);
        let idle = channel();
        for _ in 0..=STEPS_IN_FLIGHT {
            idle.0.send(Pinned::new(device, result_bytes)?).expect("the receiver is right here");
        }
        Ok(Self {
            device: device.clone(),
            setup,
            survey: module.kernel("survey")?,
            choose: module.kernel("choose")?,
            logits: Buffer::zeroed(device, logit_bytes)?,
            steering: Buffer::zeroed(device, steering_bytes)?,
            is_steered: false,
            scores: Buffer::new(device, score_bytes)?,
            peaks: Buffer::new(device, peak_bytes)?,
            results: Buffer::zeroed(device, result_bytes)?,
            idle,
        })
    }

    pub fn steer(&mut self, uploader: &mut Uploader, steers: &[Steer]) -> Result<()> {
        if std::mem::replace(&mut self.is_steered, !steers.is_empty()) || self.is_steered {
            uploader.send(&self.steering, [&steering::encode(steers)[..]])?;
        }
        Ok(())
    }

    pub fn choose(&self, step: Current, picks: std::ops::Range<usize>) -> Result<()> {
        let Self { steering, logits, scores, peaks, results, .. } = self;
        let (first, count, message) = (&picks.start, &picks.len(), &step.message);
        let (share, vocab) = (&self.setup.vocab_share(), &self.setup.vocab);
        self.survey.launch(
            [*count, vocab.div_ceil(SURVEY_THREADS / 32 * RUN_TOKENS)],
            SURVEY_THREADS,
            &[message, steering, logits, scores, peaks, first, count, share, vocab],
        )?;
        self.choose.launch(
            [*count, 1],
            CHOOSE_THREADS,
            &[message, steering, logits, scores, peaks, results, first, count, share, vocab],
        )
    }

    /// Queues the copy that ends a step.
    pub fn collect(&mut self, picks: &[Pick], witness: Witness) -> Result<InFlight> {
        let tops: Vec<_> = picks.iter().map(|pick| pick.top).collect();
        let mut results =
            self.idle.1.try_recv().or_else(|_| Pinned::new(&self.device, self.results.bytes))?;
        let entries = tops.len() + tops.iter().sum::<usize>();
        results.download(&self.results, entries * size_of::<Entry>())?;
        Ok(InFlight { results, witness, tops, idle: self.idle.0.clone() })
    }
}

pub struct InFlight {
    results: Pinned,
    witness: Witness,
    tops: Vec<usize>,
    idle: Sender<Pinned>,
}

impl Pending for InFlight {
    fn wait(mut self) -> Result<Vec<Choice>> {
        let mut entries = self.results.contents::<Entry>()?.iter();
        self.witness.check()?;
        let choice = |&top: &usize| {
            let Entry { token, logprob } = *entries.next().expect("there is room for every pick");
            let top = entries.by_ref().take(top).filter(|_| !logprob.is_nan());
            Choice { token, logprob, top: top.map(|entry| (entry.token, entry.logprob)).collect() }
        };
        let choices = self.tops.iter().map(choice).collect();
        // If the backend is gone, the buffer is simply freed.
        let _ = self.idle.send(self.results);
        Ok(choices)
    }
}
