//! One long streamed call, to disturb in its middle and compare with an undisturbed one.

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::client::Client;
use crate::cluster::on_gpu;
use crate::fixture::Fixture;
use crate::weights::prompt;

pub const MODEL: &str = "llama3";
/// With these, one of the call's samples waits while the others run.
pub const FLAGS: &str = "--tp 2 --max-running-requests 2";
const SAMPLES: usize = 3;

/// The text and the logprobs of each sample.
#[derive(Default)]
pub struct Transcript([(String, Vec<f64>); SAMPLES]);

fn length() -> usize {
    if on_gpu() { 24 } else { 600 }
}

/// Starts the call, and returns at its first token.
pub fn begin(server: &Client) -> impl Iterator<Item = Value> + use<> {
    // A GPU's last bits depend on the batch. At this temperature they never decide a token, and it
    // is the logprobs that show what the model has computed.
    let temperature = if on_gpu() { 1000 } else { 1 };
    let request = json!({
        "prompt": prompt("transcript", 40), "n": SAMPLES, "max_tokens": length(), "ignore_eos": true,
        "temperature": temperature, "frequency_penalty": 0.2, "seed": 1, "logprobs": 0, "stream": true,
    });
    server.stream("/v1/completions", &request)
}

impl Transcript {
    pub fn of(events: impl Iterator<Item = Value>) -> Self {
        let mut whole = Self::default();
        for event in events {
            assert_eq!(event.get("error"), None);
            let choice = &event["choices"][0];
            let (text, logprobs) = &mut whole.0[choice["index"].as_u64().unwrap() as usize];
            text.push_str(choice["text"].as_str().unwrap());
            let more = choice["logprobs"]["token_logprobs"].as_array().unwrap();
            logprobs.extend(more.iter().map(|logprob| logprob.as_f64().unwrap()));
        }
        assert!(whole.0.iter().all(|(_, logprobs)| logprobs.len() == length()));
        whole
    }

    pub fn assert_matches(&self, events: impl Iterator<Item = Value>) {
        for ((text, logprobs), expected) in Self::of(events).0.iter().zip(&self.0) {
            assert_eq!(*text, expected.0);
            if on_gpu() {
                let errors: Vec<_> = logprobs.iter().zip(&expected.1).map(|(a, b)| a - b).collect();
                Fixture::named(MODEL)
                    .tolerance(Dtype::BF16, None)
                    .assert_covers("resumed", &errors);
            } else {
                assert_eq!(*logprobs, expected.1);
            }
        }
    }
}
