//! The HTTP API as a client sees it.

use serde::Deserialize;
use serde_json::{Value, json};
use ureq::Agent;

use crate::process::PATIENCE;

pub struct Client {
    agent: Agent,
    url: String,
}

/// A reply of `/generate`.
#[derive(Debug, Deserialize)]
pub struct Generation {
    pub text: String,
    pub output_ids: Vec<u32>,
    pub meta_info: Meta,
}

#[derive(Debug, Deserialize)]
pub struct Meta {
    pub finish_reason: Value,
    pub completion_tokens: usize,
    pub cached_tokens: usize,
    pub num_retractions: usize,
    #[serde(flatten)]
    pub logprobs: Logprobs,
}

#[derive(Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Logprobs {
    pub input_token_logprobs: Vec<Scored>,
    pub output_token_logprobs: Vec<Scored>,
    pub output_top_logprobs: Vec<Vec<Scored>>,
}

/// A logprob, which a prompt's first token lacks, the token, and its text if that was asked for.
#[derive(Debug, Deserialize, PartialEq)]
pub struct Scored(pub Option<f64>, pub u32, pub Option<String>);

/// A request to `/generate` for exactly `new_tokens` of the likeliest tokens, with their logprobs.
pub fn greedy(ids: &[u32], new_tokens: usize) -> Value {
    json!({
        "input_ids": ids,
        "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": true},
        "return_logprob": true,
        "logprob_start_len": -1,
        "top_logprobs_num": 2,
    })
}

/// A request that also wants its prompt's logprobs.
pub fn scoring(mut request: Value) -> Value {
    request["logprob_start_len"] = 0.into();
    request
}

impl Client {
    pub(crate) fn new(port: u16) -> Self {
        let config = Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(PATIENCE)).build().into();
        Self { agent, url: format!("http://127.0.0.1:{port}") }
    }

    pub fn is_healthy(&self) -> bool {
        let reply = self.agent.get(format!("{}/health", self.url)).call();
        reply.is_ok_and(|reply| reply.status() == 200)
    }

    pub fn get(&self, path: &str) -> Value {
        let mut reply = self.agent.get(format!("{}{path}", self.url)).call().unwrap();
        assert_eq!(reply.status(), 200, "GET {path}");
        serde_json::from_reader(reply.body_mut().as_reader()).unwrap()
    }

    /// Posts any text as JSON, and returns the status and the body.
    pub fn send(&self, path: &str, body: &str) -> (u16, String) {
        let request = self.agent.post(format!("{}{path}", self.url));
        let mut reply = request.content_type("application/json").send(body).unwrap();
        (reply.status().as_u16(), reply.body_mut().read_to_string().unwrap())
    }

    /// Posts a request that must succeed.
    pub fn post(&self, path: &str, request: &Value) -> Value {
        let (status, reply) = self.send(path, &request.to_string());
        assert_eq!(status, 200, "POST {path}: {reply}");
        serde_json::from_str(&reply).unwrap()
    }

    /// Posts a request that must get a 400 whose message names `cause`.
    pub fn assert_rejects(&self, path: &str, request: &Value, cause: &str) {
        let (status, reply) = self.send(path, &request.to_string());
        assert_eq!(status, 400, "{request} got {reply}");
        let reply: Value = serde_json::from_str(&reply).unwrap();
        let message = reply["error"]["message"].as_str().expect("an error has a message");
        assert!(message.contains(cause), "{message:?} does not name {cause:?}");
    }

    pub fn generate(&self, request: &Value) -> Generation {
        serde_json::from_value(self.post("/generate", request)).unwrap()
    }

    /// Sends requests made by [`greedy`] as one batch, so that they arrive together.
    pub fn generate_together(&self, requests: &[Value]) -> Vec<Generation> {
        let column = |field: &String| requests.iter().map(|one| one[field].clone()).collect();
        let fields = requests[0].as_object().unwrap().keys();
        let batch = fields.map(|field| (field, Value::Array(column(field)))).collect();
        let replies: Vec<_> = serde_json::from_value(self.post("/generate", &batch)).unwrap();
        assert_eq!(replies.len(), requests.len());
        replies
    }
}
