//! The HTTP API as a client sees it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use serde::Deserialize;
use serde_json::{Value, json};
use ureq::Agent;

use crate::process::PATIENCE;

pub struct Client {
    agent: Agent,
    address: String,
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

/// Waits for the status of the reply on a connection.
pub fn status_of(connection: &TcpStream) -> u16 {
    let line = BufReader::new(connection).lines().next().unwrap().unwrap();
    line.split(' ').nth(1).unwrap().parse().unwrap()
}

impl Client {
    pub(crate) fn new(host: &str, port: u16) -> Self {
        let config = Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(*PATIENCE)).build().into();
        Self { agent, address: format!("{host}:{port}") }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn is_healthy(&self) -> bool {
        self.status("/health") == Some(200)
    }

    /// None if nothing answers.
    pub fn status(&self, path: &str) -> Option<u16> {
        Some(self.agent.get(self.url(path)).call().ok()?.status().as_u16())
    }

    pub fn get(&self, path: &str) -> Value {
        let mut reply = self.agent.get(self.url(path)).call().unwrap();
        assert_eq!(reply.status(), 200, "GET {path}");
        serde_json::from_reader(reply.body_mut().as_reader()).unwrap()
    }

    /// Posts any text as JSON, and returns the status and the body.
    pub fn send(&self, path: &str, body: &str) -> (u16, String) {
        let request = self.agent.post(self.url(path));
        let mut reply = request.content_type("application/json").send(body).unwrap();
        (reply.status().as_u16(), reply.body_mut().read_to_string().unwrap())
    }

    /// Posts on a connection that the test may read, leave unread, or close.
    pub fn connect(&self, path: &str, headers: &str, request: &Value) -> TcpStream {
        let (mut socket, body) = (TcpStream::connect(&self.address).unwrap(), request.to_string());
        let head = format!("Host: test\r\n{headers}Content-Length: {}", body.len());
        write!(socket, "POST {path} HTTP/1.1\r\n{head}\r\n\r\n{body}").unwrap();
        socket.set_read_timeout(Some(*PATIENCE)).unwrap();
        socket
    }

    /// Returns once the first token is there. The events end with `[DONE]`, or fail the test.
    pub fn stream(&self, path: &str, request: &Value) -> impl Iterator<Item = Value> + use<> {
        let call = self.agent.post(self.url(path)).content_type("application/json");
        let reply = call.send(request.to_string()).unwrap();
        assert_eq!(reply.status(), 200, "POST {path}");
        let lines = BufReader::new(reply.into_body().into_reader()).lines().map(Result::unwrap);
        let mut events = lines.filter_map(|line| Some(line.strip_prefix("data: ")?.to_owned()));
        std::iter::from_fn(move || {
            let event = events.next().expect("the stream ended without [DONE]");
            (event != "[DONE]").then(|| event.parse().unwrap())
        })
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
