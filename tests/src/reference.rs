//! What transformers computed, and how close to it a server must come.

use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use crate::client::{Client, Generation, Scored, greedy, scoring};
use crate::fixture::{self, Fixture};

/// Bounds on errors in logprobs: small multiples of transformers' own when it rounds as much.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Tolerance {
    mean: f64,
    worst: f64,
    /// The share of the errors that neither bound counts, since experts flip on near ties.
    #[serde(default)]
    outliers: f64,
}

impl Tolerance {
    pub fn assert_covers(self, what: &str, errors: &[f64]) {
        let mut sizes: Vec<_> = errors.iter().map(|error| error.abs()).collect();
        sizes.sort_by(f64::total_cmp);
        sizes.truncate(errors.len() - (self.outliers * errors.len() as f64).ceil() as usize);
        let (mean, worst) =
            (sizes.iter().sum::<f64>() / sizes.len() as f64, sizes[sizes.len() - 1]);
        println!("{what}: off by {mean:.5} on average and {worst:.5} at worst; {self:?}");
        assert!(mean <= self.mean && worst <= self.worst, "{what} differs from transformers");
    }
}

#[derive(Deserialize)]
pub(crate) struct ScoredText {
    ids: Vec<u32>,
    /// Of every token but the first.
    logprobs: Vec<f64>,
}

impl ScoredText {
    fn errors(&self, reply: &Generation) -> Vec<f64> {
        let scored = &reply.meta_info.logprobs.input_token_logprobs;
        assert_eq!(scored.iter().map(|entry| entry.1).collect::<Vec<_>>(), self.ids);
        assert_eq!(scored[0].0, None, "nothing predicts the first token");
        differences(&scored[1..], &self.logprobs)
    }
}

#[derive(Deserialize)]
pub(crate) struct Continuation {
    ids: Vec<u32>,
    /// The likeliest tokens at each step of greedy decoding, best first.
    steps: Vec<Vec<(u32, f64)>>,
}

impl Continuation {
    /// Compares step by step, until a near tie sends the reply down another path.
    fn errors(&self, reply: &Generation, tolerance: Tolerance) -> Vec<f64> {
        let logprobs = &reply.meta_info.logprobs;
        assert_eq!(logprobs.output_token_logprobs.len(), self.steps.len());
        let mut errors = Vec::new();
        for (step, expected) in self.steps.iter().enumerate() {
            let chosen = &logprobs.output_token_logprobs[step];
            let top = &logprobs.output_top_logprobs[step];
            assert_eq!((chosen.0, chosen.1), (top[0].0, reply.output_ids[step]));
            let by_rank: Vec<_> = expected[..top.len()].iter().map(|entry| entry.1).collect();
            errors.extend(differences(top, &by_rank));

            let (best, best_logprob) = expected[0];
            if chosen.1 != best {
                // A tie can take in more tokens than are listed, but only if it takes in the last.
                let listed = expected.iter().find(|entry| entry.0 == chosen.1);
                let (_, at_most) = listed.unwrap_or(&expected[expected.len() - 1]);
                if best_logprob - at_most >= tolerance.worst {
                    println!("chose {chosen:?} from {expected:?}");
                    errors.push(f64::INFINITY);
                }
                break;
            }
        }
        errors
    }
}

impl Fixture {
    /// Asserts that a server of this model agrees with transformers, in prefill and in decode.
    pub fn assert_parity(&self, server: &Client) {
        self.assert_parity_in(self.tensors[0].dtype, server);
    }

    /// The same, for a server that runs in another type than the checkpoint's.
    pub fn assert_parity_in(&self, dtype: Dtype, server: &Client) {
        self.assert_parity_within(self.tolerance(dtype, None), server);
    }

    pub fn assert_parity_within(&self, tolerance: Tolerance, server: &Client) {
        // All at once, so that steps mix prefill with decode.
        let decodes = self.continued.iter().map(|case| greedy(&case.ids, case.steps.len()));
        let prefills = self.scored.iter().map(|case| scoring(greedy(&case.ids, 1)));
        let replies = server.generate_together(&decodes.chain(prefills).collect::<Vec<_>>());
        let (decodes, prefills) = replies.split_at(self.continued.len());

        let errors = self.scored.iter().zip(prefills).flat_map(|(case, reply)| case.errors(reply));
        tolerance.assert_covers("prefill", &errors.collect::<Vec<_>>());
        let decodes = self.continued.iter().zip(decodes);
        let errors = decodes.flat_map(|(case, reply)| case.errors(reply, tolerance));
        tolerance.assert_covers("decode", &errors.collect::<Vec<_>>());
    }
}

/// A real model's greedy answers, each cut short of its first near tie.
#[derive(Deserialize)]
pub struct Chats {
    /// Its name on the hub.
    pub model: String,
    pub tolerance: Tolerance,
    pub chats: Vec<Chat>,
}

#[derive(Deserialize)]
pub struct Chat {
    pub messages: Value,
    /// The messages as the chat template renders them.
    pub prompt: String,
    pub prompt_ids: Vec<u32>,
    pub answer: String,
    pub answer_ids: Vec<u32>,
    pub logprobs: Vec<f64>,
    pub finish_reason: String,
}

impl Chats {
    pub fn smollm2() -> Self {
        fixture::read("smollm2.json")
    }
}

pub fn differences(got: &[Scored], expected: &[f64]) -> Vec<f64> {
    assert_eq!(got.len(), expected.len());
    got.iter().zip(expected).map(|(got, expected)| got.0.expect("a logprob") - expected).collect()
}
