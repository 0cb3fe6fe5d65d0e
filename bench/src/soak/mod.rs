//! `soak`: `streams` keep a `cluster` busy while its workers are killed, a `monitor` watches its
//! memory and `/health`, and the verdict says whether the promises of docs/reliability.md held.

mod cluster;
mod monitor;
mod streams;

use std::cell::RefCell;
use std::num::NonZero;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use futures::future::join_all;
use tokio::time::{Instant, sleep_until};

use self::cluster::Cluster;
use self::monitor::{Memory, Probes};
use self::streams::{Tally, Workload};
use crate::client::Client;

/// Lines of progress in a run.
const REPORTS: u32 = 20;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    cluster: cluster::Flags,

    /// The router's API key
    #[arg(long, env = "LOCKSTEP_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    api_key: Option<String>,

    /// Streams that are open at any time
    #[arg(long, default_value = "1000")]
    streams: NonZero<usize>,

    /// Tokens in the longest stream
    #[arg(long, default_value = "64")]
    output_tokens: NonZero<usize>,

    /// Seconds for which new streams are opened
    #[arg(long, default_value = "600", value_parser = seconds)]
    duration: Duration,

    /// Seconds between kills
    #[arg(long, default_value = "60", value_parser = seconds)]
    kill_every: Duration,

    /// Seconds of silence after which a stream counts as lost, or start-up as failed
    #[arg(long, default_value = "600", value_parser = seconds)]
    patience: Duration,

    /// Milliseconds within which /health must always answer
    #[arg(long, default_value_t = 50)]
    health_limit: u64,

    /// Compares only the streams' lengths, for a device whose results depend on the batch
    #[arg(long)]
    inexact: bool,
}

pub async fn run(flags: Flags) -> Result<()> {
    let streams = flags.streams.get();
    let mut cluster = Cluster::start(&flags.cluster, streams)?;
    let connect = || Client::new(&cluster.url, flags.api_key.clone(), flags.patience);
    let (client, prober) = (connect()?, connect()?);
    cluster.wait_until_healthy(&client, flags.patience).await?;
    let workload = Workload::record(client, flags.output_tokens.get(), !flags.inexact).await?;

    let (probing, tally, start) = (Probes::start(prober), RefCell::default(), Instant::now());
    let end = start + flags.duration;
    let load = async {
        join_all((0..streams).map(|_| workload.keep_streaming(end, &tally))).await;
        Ok(())
    };
    let mut memory = Memory::of(cluster.router_id);
    let progress = async {
        for report in 1..=REPORTS {
            sleep_until(start + flags.duration * report / REPORTS).await;
            let seconds = start.elapsed().as_secs();
            println!("{seconds:4} s: {}; {}", tally.borrow(), memory.sample());
        }
        Ok(())
    };
    let (kills, (), ()) = tokio::try_join!(cluster.disrupt(flags.kill_every, end), load, progress)?;

    println!(
        "{streams} streams at a time for {:.0?}, with {kills} workers killed",
        start.elapsed()
    );
    let limit = Duration::from_millis(flags.health_limit);
    judge(&tally.into_inner(), &memory, &probing.finish(), limit)
}

fn judge(tally: &Tally, memory: &Memory, probes: &Probes, health_limit: Duration) -> Result<()> {
    println!("streams: {tally}\nmemory: {memory}\n/health: {probes}");
    tally.faults.iter().for_each(|fault| println!("fault: {fault}"));
    let misses = [
        (tally.lost > 0, "streams were lost"),
        (tally.wrong > 0, "streams were wrong"),
        (tally.finished == 0, "no stream finished"),
        (memory.has_grown(), "the router's memory grew"),
        (!probes.all_within(health_limit), "/health was slow or silent"),
    ];
    let misses: Vec<_> = misses.into_iter().filter_map(|(hit, miss)| hit.then_some(miss)).collect();
    ensure!(misses.is_empty(), misses.join("; "));
    println!("passed");
    Ok(())
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::from_secs(text.parse::<NonZero<u32>>()?.get().into()))
}
