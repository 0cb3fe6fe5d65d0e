//! What streaming costs the router, with the model's time taken out.
//!
//! The real binary runs on one core. This process plays its only rank and all of its clients. The
//! rank answers every step at once, so the router is the bottleneck, and tokens that wait for it
//! share an event. With `--paced`, the rank waits until the clients have the tokens of the step
//! before. Each token then costs a write: the dearest case, and the usual one with a real model.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use futures::future::try_join_all;
use lockstep_common::VERSION;
use lockstep_common::files::{ModelFiles, Need};
use lockstep_common::ids::{Slot, Token};
use lockstep_common::model::ModelConfig;
use lockstep_common::plan::{Change, SlotOutput, StepPlan, StepResult};
use lockstep_common::sampling::Choice;
use lockstep_common::settings::TOKEN_VARIABLE;
use lockstep_proto::cluster::cluster_client::ClusterClient;
use lockstep_proto::cluster::rank_event::Event;
use lockstep_proto::cluster::rank_order::Order;
use lockstep_proto::cluster::{MAX_MESSAGE_BYTES, NodeHello, Offer, RankEvent, RankHello, Ready};
use lockstep_router::text::Vocabulary;
use serde_json::{Value, json};
use sysinfo::{Pid, ProcessesToUpdate, System};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;

const RETRY: Duration = Duration::from_millis(50);

#[derive(Parser)]
struct Flags {
    /// Only its configuration and its tokenizer are used
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model_path: String,

    #[arg(long, default_value_t = 1000)]
    clients: usize,

    /// The tokens in each output
    #[arg(long, value_delimiter = ',', default_value = "128,2048")]
    lengths: Vec<usize>,

    /// Makes every token an event of its own
    #[arg(long)]
    paced: bool,

    /// `cargo bench` passes this
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let flags = Flags::parse();
    rlimit::increase_nofile_limit(u64::MAX)?;
    let files = ModelFiles::locate(&flags.model_path, Need::Description).await?;
    let model = ModelConfig::read(&files)?;
    let word = Vocabulary::load(&files, model.vocab)?.encode(" token", false)?[0];

    let (http, rendezvous) = free_addresses()?;
    let mut router = Command::new("taskset")
        .args(["-c", "0", env!("CARGO_BIN_EXE_router"), "--model-path", &flags.model_path])
        .args(["--load-format", "dummy", "--log-level", "warning"])
        .args(["--port", &http.port().to_string(), "--dist-init-addr", &rendezvous.to_string()])
        .args(["--max-running-requests", &flags.clients.to_string()])
        .env_remove(TOKEN_VARIABLE)
        .stdin(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    let process = Pid::from_u32(router.id().context("the router has ended")?);
    // A permit for each token that has reached its client.
    let received = Arc::new(Semaphore::new(0));
    tokio::select! {
        status = router.wait() => bail!("the router has ended: {}", status?),
        outcome = rank(rendezvous, &model, word, flags.paced.then_some(&received)) => outcome,
        outcome = measure(&flags, http, process, &received) => outcome,
    }
}

fn free_addresses() -> Result<(SocketAddr, SocketAddr)> {
    let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let (first, second) = (bind()?, bind()?);
    Ok((first.local_addr()?, second.local_addr()?))
}

/// Joins as the only node and its only rank, and samples `word` every time.
async fn rank(
    router: SocketAddr,
    model: &ModelConfig,
    word: Token,
    pace: Option<&Semaphore>,
) -> Result<()> {
    let mut client = loop {
        match ClusterClient::connect(format!("http://{router}")).await {
            Ok(client) => break client.max_decoding_message_size(MAX_MESSAGE_BYTES),
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    };
    let (model, version) = (serde_json::to_string(model)?, VERSION.into());
    let mut node = client.enroll(NodeHello { model, version, ..NodeHello::default() }).await?;
    node.get_mut().message().await?;

    let (sender, events) = mpsc::unbounded_channel();
    let send = |event| sender.send(RankEvent { event: Some(event) });
    send(Event::Hello(RankHello::default()))?;
    let mut orders = client.attach(UnboundedReceiverStream::new(events)).await?.into_inner();
    let (mut gaps, mut on_their_way) = (HashMap::new(), 0);
    loop {
        let order = orders.message().await?.and_then(|order| order.order);
        send(match order.context("the router has hung up")? {
            Order::Configure(_) => continue,
            Order::Prepare(prepare) => {
                let (epoch, device) = (prepare.epoch, "cuda".into());
                Event::Offer(Offer { epoch, contact: Vec::new(), pages: 1 << 24, device })
            }
            Order::Open(open) => Event::Ready(Ready { epoch: open.epoch }),
            Order::Plan(plan) => {
                let result = step(plan.try_into()?, &mut gaps, word);
                if let Some(received) = pace {
                    received.acquire_many(on_their_way).await?.forget();
                }
                on_their_way = result.outputs.len() as u32;
                Event::Result(result.into())
            }
        })?;
    }
}

/// `gaps` has, for each slot, the tokens that lack KV.
fn step(plan: StepPlan, gaps: &mut HashMap<Slot, usize>, word: Token) -> StepResult {
    for (slot, change) in plan.changes {
        match change {
            Change::Admit(admission) => {
                _ = gaps.insert(slot, admission.tokens.len() - admission.cached)
            }
            Change::Release => _ = gaps.remove(&slot),
            Change::Map { .. } => {}
        }
    }
    let outputs = plan.advances.iter().filter_map(|advance| {
        let gap = gaps.get_mut(&advance.slot)?;
        *gap -= advance.tokens;
        (*gap == 0).then(|| {
            *gap = 1;
            let sampled = vec![Choice { token: word, logprob: -1.0, top: Vec::new() }];
            SlotOutput { slot: advance.slot, scored: Vec::new(), sampled, failure: None }
        })
    });
    StepResult { id: plan.id, outputs: outputs.collect() }
}

async fn measure(
    flags: &Flags,
    http: SocketAddr,
    router: Pid,
    received: &Arc<Semaphore>,
) -> Result<()> {
    let mut system = System::new();
    let mut cpu_seconds = || {
        system.refresh_processes(ProcessesToUpdate::Some(&[router]), true);
        system.process(router).map_or(f64::NAN, |it| it.accumulated_cpu_time() as f64 / 1e3)
    };
    while client(http, Call::all(1).remove(0), received.clone()).await.is_err() {
        tokio::time::sleep(RETRY).await;
    }
    println!(
        "{:<22} {:>7} {:>10} {:>14} {:>13}",
        "route", "length", "tokens/s", "tokens/CPU s", "CPU µs/token"
    );
    for &length in &flags.lengths {
        for call in Call::all(length) {
            let (started, cpu_before) = (Instant::now(), cpu_seconds());
            let start = |_| tokio::spawn(client(http, call.clone(), received.clone()));
            try_join_all((0..flags.clients).map(start).map(async |task| task.await?)).await?;
            let (wall, cpu) = (started.elapsed().as_secs_f64(), cpu_seconds() - cpu_before);
            let (path, tokens) = (call.path, (flags.clients * length) as f64);
            let (rate, cpu_rate, cost) = (tokens / wall, tokens / cpu, 1e6 * cpu / tokens);
            println!("{path:<22} {length:>7} {rate:>10.0} {cpu_rate:>14.0} {cost:>13.2}");
        }
    }
    Ok(())
}

#[derive(Clone)]
struct Call {
    path: &'static str,
    body: Value,
    /// Which of the reply's events each hold a token.
    token_events: Range<usize>,
}

impl Call {
    fn all(length: usize) -> Vec<Self> {
        let body = json!({
            "prompt": "Hello", "text": "Hello", "messages": [{"role": "user", "content": "Hello"}],
            "max_tokens": length, "sampling_params": {"max_new_tokens": length}, "stream": true,
        });
        // Chat's first event names the role.
        let routes = [("/v1/completions", 0), ("/v1/chat/completions", 1), ("/generate", 0)];
        let call =
            |(path, first)| Self { path, body: body.clone(), token_events: first..first + length };
        routes.map(call).into()
    }
}

async fn client(address: SocketAddr, call: Call, received: Arc<Semaphore>) -> Result<()> {
    let (path, body) = (call.path, call.body.to_string());
    let head = format!("Host: bench\r\nConnection: close\r\nContent-Length: {}", body.len());
    let mut socket = TcpStream::connect(address).await?;
    socket.write_all(format!("POST {path} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes()).await?;
    let (mut reply, mut line, mut events) = (BufReader::new(socket), Vec::new(), 0);
    let mut last_event = Vec::new();
    while reply.read_until(b'\n', &mut line).await? > 0 {
        if line.starts_with(b"data: {") {
            received.add_permits(usize::from(call.token_events.contains(&events)));
            events += 1;
            std::mem::swap(&mut last_event, &mut line);
        }
        line.clear();
    }
    let reached_its_length = String::from_utf8(last_event)?.contains(r#""length""#);
    ensure!(reached_its_length, "{path} ended early, after {events} events");
    Ok(())
}
