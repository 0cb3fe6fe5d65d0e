//! A rank's process: it loads its shard, then does what the router says until the router goes.

mod line;
mod runner;
mod seats;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use lockstep_common::files::ModelFiles;
use lockstep_common::ids::PAGE_TOKENS;
use lockstep_common::model::ModelConfig;
use lockstep_common::settings::{Device, Settings};
use lockstep_common::telemetry;
use lockstep_kernels::cpu::Cpu;
use lockstep_kernels::cuda::{self, Cuda};
use lockstep_kernels::{Backend, Setup};
use lockstep_proto::cluster::rank_event::Event;
use lockstep_proto::cluster::rank_order::Order;
use lockstep_proto::cluster::{Offer, Ready};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use self::line::Line;
use self::runner::{Launched, Runner};
use crate::models::Source;
use crate::shard::Shard;
use crate::weights;

/// The first argument of a rank's process.
const MARKER: &str = "rank";

/// The default KV pool on CPU, where other programs need the memory too.
const CPU_KV_BYTES: usize = 2 << 30;

/// What a supervisor tells a rank. The rest comes from the router.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub rank: usize,
    pub router: SocketAddr,
    pub model_folder: PathBuf,
    pub gpu: usize,
    pub threads: usize,
    /// Where peers reach this rank.
    pub address: IpAddr,
}

impl Launch {
    pub fn arguments(&self) -> Result<[String; 2]> {
        Ok([MARKER.to_owned(), serde_json::to_string(self)?])
    }
}

/// A supervisor starts ranks by running its own executable again. If that is what this process is,
/// this runs the rank.
pub fn run_if_rank() -> Option<ExitCode> {
    let mut words = std::env::args_os().skip(1);
    let launch = words.next().filter(|word| word == MARKER).and(words.next())?;
    Some(telemetry::exit_code(run(launch.as_encoded_bytes())))
}

fn run(launch: &[u8]) -> Result<()> {
    let launch: Launch = serde_json::from_slice(launch)?;
    thread::Builder::new().name("lifeline".into()).spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        // An orderly exit could wait for ever on a stuck device.
        kill_process(getpid(), Signal::KILL)
    })?;
    let line = Line::open(launch.router, launch.rank)?;
    if let Err(error) = start(&launch, &line) {
        // The router reports it, once for all ranks. Staying keeps this exit from being the news.
        line.events.fail(&error);
        while line.next().is_some() {}
    }
    Ok(())
}

fn start(launch: &Launch, line: &Line) -> Result<()> {
    let started = Instant::now();
    let Some(Order::Configure(given)) = line.next() else { bail!("the router sent no settings") };
    let settings: Settings = serde_json::from_str(&given.settings)?;
    telemetry::init(settings.log_level);
    let files = ModelFiles::at(&launch.model_folder);
    let config = ModelConfig::read(&files)?;
    let same_model = config == serde_json::from_str(&given.model)?;
    ensure!(same_model, "{} differs from the router's", files.path("config.json").display());

    let on_gpu = settings.device != Device::Cpu && cuda::gpu_count()? > 0;
    ensure!(on_gpu || settings.device != Device::Cuda, "--device cuda, but there is no GPU");
    let weights = weights::open(&files, &settings)?;
    let setup = Setup {
        dtype: weights.dtype(),
        rank: launch.rank,
        ranks: settings.tp_size,
        vocab: config.vocab,
        max_rows: settings.step_tokens(on_gpu),
        max_slots: settings.max_running_requests,
        max_context: config.context(settings.context_length)?,
    };
    let shard = Shard { rank: setup.rank, ranks: setup.ranks };
    let source = Source { config: &config, weights: &*weights, shard };
    let loaded = |place: String| {
        let seconds = started.elapsed().as_secs_f32();
        tracing::info!(
            "rank {} loaded its {:?} weights on {place} in {seconds:.2} s",
            setup.rank,
            setup.dtype
        );
    };

    if on_gpu {
        let options = cuda::Options {
            ordinal: launch.gpu,
            memory_fraction: settings.mem_fraction_static,
            graphs: !settings.disable_cuda_graph,
        };
        let runner = Runner::load(Cuda::new(setup, options)?, source)?;
        drop(weights);
        loaded(format!("GPU {}", launch.gpu));
        obey(runner, "cuda", usize::MAX, line)
    } else {
        let cpu = Cpu::new(setup, launch.threads, launch.address)?;
        let place = format!("the CPU ({:?}, {} threads)", cpu.isa(), launch.threads);
        let runner = Runner::load(cpu, source)?;
        drop(weights);
        loaded(place);
        let budget = settings.max_total_tokens.map_or(CPU_KV_BYTES, |_| usize::MAX);
        obey(runner, "cpu", budget, line)
    }
}

/// This thread launches steps and another waits for them, so the next plan never waits for a result.
fn obey<B: Backend>(
    mut runner: Runner<B>,
    device: &str,
    kv_bytes: usize,
    line: &Line,
) -> Result<()> {
    let pages = runner.capacity(kv_bytes)?.min(u32::MAX as usize / PAGE_TOKENS) as u32;
    let (launched, unreported) = mpsc::channel::<Launched<B::Pending>>();
    let events = line.events.clone();
    thread::Builder::new().name("reporter".into()).spawn(move || {
        for step in unreported {
            match step.wait() {
                Ok(result) => events.send(Event::Result(result.into())),
                Err(error) => events.fail(&error),
            }
        }
    })?;

    while let Some(order) = line.next() {
        match order {
            Order::Prepare(prepare) => {
                let (contact, device) = (runner.offer()?, device.to_owned());
                line.events.send(Event::Offer(Offer {
                    epoch: prepare.epoch,
                    contact,
                    pages,
                    device,
                }));
            }
            Order::Open(open) => {
                runner.open(&open.contacts, open.pages as usize)?;
                line.events.send(Event::Ready(Ready { epoch: open.epoch }));
            }
            Order::Plan(plan) => {
                let step = runner.launch(plan.try_into()?)?;
                launched.send(step).ok().context("the reporter thread has ended")?;
            }
            Order::Configure(_) => bail!("the router sent its settings twice"),
        }
    }
    Ok(())
}
