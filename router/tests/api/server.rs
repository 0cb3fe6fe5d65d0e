//! Serves the routes on loopback. The test holds the engine's end of the handle.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::JoinHandle;
use std::time::Duration;

use clap::{Args, FromArgMatches};
use lockstep_common::ids::Token;
use lockstep_common::sampling::Choice;
use lockstep_common::settings::Settings;
use lockstep_router::api;
use lockstep_router::handle::{Client, Command, EngineHandle, Figures, Inbox, RequestId, State};
use lockstep_router::request::{Finish, Limits, Request, Update};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use ureq::http::Response;
use ureq::{Agent, Body};

use crate::model::{Model, VOCAB};

pub const CONTEXT: usize = 100;
/// Turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Server {
    pub inbox: Inbox,
    pub runtime: Runtime,
    address: SocketAddr,
    pub grpc_address: SocketAddr,
    agent: Agent,
}

/// A request as the engine has it.
pub struct Running {
    pub id: RequestId,
    pub request: Request,
    pub client: Client,
}

/// A call that is waiting for its reply.
pub struct Call(JoinHandle<Response<Body>>);

pub fn settings(flags: &str) -> Settings {
    let words = ["router", "--model-path", "tiny"].into_iter().chain(flags.split_whitespace());
    let flags = Settings::augment_args(clap::Command::new("router")).get_matches_from(words);
    Settings::from_arg_matches(&flags).unwrap()
}

impl Server {
    pub fn new() -> Self {
        Self::of(&Model::byte_level())
    }

    pub fn of(model: &Model) -> Self {
        Self::start(model, "")
    }

    pub fn with_flags(flags: &str) -> Self {
        Self::start(&Model::byte_level(), flags)
    }

    fn start(model: &Model, flags: &str) -> Self {
        let settings = settings(flags);
        let (engine, inbox) =
            EngineHandle::new(settings.max_running_requests + settings.max_queued_requests);
        inbox.state.send_replace(State::Serving(Limits { vocab: VOCAB, context: CONTEXT }));
        let text = model.load_with(&settings).unwrap();
        let app = api::App::new(engine, text, model.config().unwrap(), settings);

        let runtime = Runtime::new().unwrap();
        let [(address, listener), (grpc_address, grpc)] = [(); 2].map(|()| {
            let listener = runtime.block_on(api::listen("127.0.0.1", 0)).unwrap();
            (listener.local_addr().unwrap(), listener)
        });
        runtime.spawn(api::serve_grpc(grpc, app.clone(), std::future::pending()));
        runtime.spawn(api::serve(listener, api::routes(app), std::future::pending()));
        let agent = Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = agent.timeout_global(Some(PATIENCE)).build().into();
        Self { inbox, runtime, address, grpc_address, agent }
    }

    /// With a context that holds tools and their calls.
    pub fn roomy(model: &Model, flags: &str) -> Self {
        let server = Self::start(model, flags);
        server.inbox.state.send_replace(State::Serving(Limits { vocab: VOCAB, context: 4096 }));
        server
    }

    pub fn get(&self, path: &str) -> Call {
        let request = self.agent.get(format!("http://{}{path}", self.address));
        Call(std::thread::spawn(move || request.call().unwrap()))
    }

    pub fn get_as(&self, authorization: &str, path: &str) -> Call {
        let request = self.agent.get(format!("http://{}{path}", self.address));
        let request = request.header("Authorization", authorization);
        Call(std::thread::spawn(move || request.call().unwrap()))
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Call {
        self.post_as("application/json", path, body.to_string())
    }

    pub fn post_as(&self, kind: &str, path: &str, body: String) -> Call {
        let request = self.agent.post(format!("http://{}{path}", self.address)).content_type(kind);
        Call(std::thread::spawn(move || request.send(body).unwrap()))
    }

    /// Posts on a connection that the test can close.
    pub fn connect(&self, path: &str, body: Value) -> TcpStream {
        let body = body.to_string();
        let mut socket = self.announce(path, body.len());
        socket.write_all(body.as_bytes()).unwrap();
        socket
    }

    /// Sends only the head of a call whose body has `bytes`.
    pub fn announce(&self, path: &str, bytes: usize) -> TcpStream {
        let mut socket = TcpStream::connect(self.address).unwrap();
        write!(socket, "POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {bytes}\r\n\r\n")
            .unwrap();
        socket
    }

    pub fn wait<T>(&self, work: impl Future<Output = T>) -> T {
        let work = async { tokio::time::timeout(PATIENCE, work).await };
        self.runtime.block_on(work).expect("it never ended")
    }

    /// Answers the next command, which asks for the engine's figures.
    pub fn show(&mut self, figures: Figures) {
        let Command::Inspect(answer) = self.command() else { panic!("expected an inspection") };
        answer.send(figures).unwrap();
    }

    pub fn command(&mut self) -> Command {
        let command = async { tokio::time::timeout(PATIENCE, self.inbox.commands.recv()).await };
        self.runtime.block_on(command).expect("no command came").unwrap()
    }

    /// The next request. Cancellations before it are passed over.
    pub fn submitted(&mut self) -> Running {
        loop {
            if let Command::Submit { id, request, client } = self.command() {
                return Running { id, request: *request, client };
            }
        }
    }

    pub fn cancelled(&mut self) -> RequestId {
        let Command::Cancel(id) = self.command() else { panic!("expected a cancellation") };
        id
    }

    /// The request that a call makes, and its reply when the model goes on with `tokens`.
    pub fn exchange(&mut self, path: &str, body: Value, tokens: &[Token]) -> (Request, Value) {
        let call = self.post(path, body);
        let running = self.submitted();
        running.answer(tokens);
        (running.request, call.ok())
    }
}

impl Running {
    /// Token 97 has the logprob -97, and its alternatives are 97, 98 and so on.
    fn choice(&self, token: Token) -> Choice {
        let reported = self.request.steering.reported.iter().copied();
        let top = (token..).take(self.request.top_logprobs).chain(reported);
        let top = top.map(|token| (token, -(token as f32)));
        Choice { token, logprob: -(token as f32), top: top.collect() }
    }

    pub fn send(&self, tokens: &[Token], finish: Option<Finish>) {
        let generated = tokens.iter().map(|&token| self.choice(token)).collect();
        let update = Update { generated, finish, cached_tokens: 2, ..Update::default() };
        self.client.send(update);
    }

    /// Scores the prompt a token at a time, then generates all of `tokens` in one update.
    pub fn answer(&self, tokens: &[Token]) {
        let prompt = &self.request.prompt;
        for &token in &prompt[self.request.score_from.unwrap_or(prompt.len())..] {
            let update = Update { scored: vec![self.choice(token)], ..Update::default() };
            self.client.send(update);
        }
        let stop = tokens.last().filter(|token| self.request.stop_tokens.contains(token));
        self.send(tokens, Some(stop.map_or(Finish::Length, |&token| Finish::Stop(token))));
    }
}

impl Call {
    /// The status, and the body if it is JSON.
    pub fn reply(self) -> (u16, Value) {
        let mut response = self.0.join().unwrap();
        assert_eq!(response.status() == 503, response.headers().contains_key("retry-after"));
        let body = response.body_mut().read_to_string().unwrap();
        (response.status().as_u16(), body.parse().unwrap_or_default())
    }

    pub fn ok(self) -> Value {
        let (status, body) = self.reply();
        assert_eq!(status, 200, "{body}");
        body
    }

    /// Events as they arrive, with `[DONE]` as a string. Any other kind of line fails the test.
    pub fn events(self) -> impl Iterator<Item = Value> {
        let response = self.0.join().unwrap();
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
        lines.filter(|line| !line.is_empty()).map(|line| match line.strip_prefix("data: ") {
            Some("[DONE]") => json!("[DONE]"),
            data => data.expect("a line that is not data").parse().unwrap(),
        })
    }
}

/// `base` with the fields of `more` added.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}
