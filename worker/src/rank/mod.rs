//! A rank's process: it loads its shard, then does what the router says until the router goes.

mod guide;
mod line;
mod runner;
mod seats;

use std::convert::Infallible;
use std::net::IpAddr;
use std::process::ExitCode;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use lockstep_common::files::ModelFiles;
use lockstep_common::grammar::Grammars;
use lockstep_common::ids::PAGE_TOKENS;
use lockstep_common::model::ModelConfig;
use lockstep_common::settings::{Device, Settings};
use lockstep_common::telemetry;
use lockstep_kernels::Backend;
use lockstep_kernels::cpu::{self, Cpu};
use lockstep_kernels::cuda::{self, Cuda};
use lockstep_proto::cluster::rank_event::Event;
use lockstep_proto::cluster::rank_order::Order;
use lockstep_proto::cluster::{Offer, Open, Prepare, Ready};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use self::line::Line;
use self::runner::{Launched, Runner};
use crate::link::Route;
use crate::models::Source;
use crate::plan::{self, Memory};
use crate::shard::Layout;
use crate::weights;

/// The first argument of a rank's process.
const MARKER: &str = "rank";

/// The default KV pool on CPU, where other programs need the memory too.
const CPU_KV_BYTES: usize = 2 << 30;

/// Keeps a group that cannot form from trying again and again at full speed.
const REJOIN_PAUSE: Duration = Duration::from_millis(200);

/// What a supervisor tells a rank. The rest comes from the router.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub rank: usize,
    pub router: Route,
    pub files: ModelFiles,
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
    // Or `ps` would call it "exe", after the path that it was started by.
    let _ = std::fs::write("/proc/self/comm", format!("rank-{}", launch.rank));
    thread::Builder::new().name("lifeline".into()).spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        end_process()
    })?;
    let line = Line::open(&launch.router, launch.rank)?;
    let Err(error) = start(&launch, &line);
    // The router reports it, once for all ranks, and then hangs up.
    line.events.fail(None, &error);
    loop {
        line.next()?;
    }
}

/// An orderly exit could wait for ever on a stuck device.
fn end_process() {
    let _ = kill_process(getpid(), Signal::KILL);
}

fn start(launch: &Launch, line: &Line) -> Result<Infallible> {
    let started = Instant::now();
    let Order::Configure(given) = line.next()? else { bail!("the router sent no settings") };
    let settings: Settings = serde_json::from_str(&given.settings)?;
    telemetry::init(settings.log_level);
    let files = launch.files.clone();
    let config = ModelConfig::read(&files)?;

    let on_gpu = settings.device != Device::Cpu && cuda::gpu_count()? > 0;
    ensure!(on_gpu || settings.device != Device::Cuda, "--device cuda, but there is no GPU");
    let weights = weights::open(&files, &config, &settings)?;
    let setup = plan::setup(&config, &settings, launch.rank, weights.dtype(), on_gpu)?;
    let layout = Layout::new(&config, &settings, launch.rank);
    let source = Source { config: &config, weights: &*weights, layout };
    let grammars = Grammars::new(files.clone(), config.vocab);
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
        plan::ensure_fits(
            &config,
            &settings,
            launch.rank,
            Memory::Gpu(cuda::memory_bytes(launch.gpu)?),
        )?;
        let runner = Runner::load(Cuda::new(setup, options)?, source, grammars)?;
        drop(weights);
        loaded(format!("GPU {}", launch.gpu));
        obey(runner, "cuda", usize::MAX, line)
    } else {
        plan::ensure_fits(&config, &settings, launch.rank, Memory::Cpu(cpu::available_memory()))?;
        let cpu = Cpu::new(setup, launch.threads, launch.address)?;
        let device = format!("the CPU with {:?}", cpu.isa());
        let runner = Runner::load(cpu, source, grammars)?;
        drop(weights);
        loaded(format!("{device} and {} threads", launch.threads));
        let budget = settings.max_total_tokens.map_or(CPU_KV_BYTES, |_| usize::MAX);
        obey(runner, &device, budget, line)
    }
}

/// This thread launches steps and another waits for them, so the next plan never waits for a result.
fn obey<B: Backend>(
    mut runner: Runner<B>,
    device: &str,
    kv_bytes: usize,
    line: &Line,
) -> Result<Infallible> {
    let pages = runner.capacity(kv_bytes)?.min(u32::MAX as usize / PAGE_TOKENS) as u32;
    line.on_prepare.get_or_init(|| runner.interrupt());
    let (launched, unreported) = mpsc::channel::<Launched<B::Pending>>();
    let events = line.events.clone();
    thread::Builder::new().name("reporter".into()).spawn(move || {
        for step in unreported {
            let epoch = step.id.epoch.0;
            match step.wait() {
                Ok(result) => events.send(Event::Result(result.into())),
                Err(error) => events.fail(Some(epoch), &error),
            }
        }
    })?;

    // A failure ends the epoch for this rank, but it keeps its weights for the next.
    let mut in_epoch = false;
    loop {
        let (epoch, outcome) = match line.next()? {
            Order::Prepare(Prepare { epoch }) => {
                let (contact, device) = (runner.offer()?, device.to_owned());
                line.events.send(Event::Offer(Offer { epoch, contact, pages, device }));
                (epoch, Ok(()))
            }
            Order::Open(Open { epoch, contacts, pages }) => {
                let opened = runner
                    .open(&contacts, pages as usize)
                    .inspect_err(|_| thread::sleep(REJOIN_PAUSE));
                (epoch, opened.map(|()| line.events.send(Event::Ready(Ready { epoch }))))
            }
            Order::Plan(plan) if in_epoch => {
                let epoch = plan.epoch;
                (epoch, runner.launch(plan.try_into()?).map(|step| _ = launched.send(step)))
            }
            Order::Plan(_) => continue,
            Order::Configure(_) => bail!("the router sent its settings twice"),
        };
        in_epoch = outcome.inspect_err(|error| line.events.fail(Some(epoch), error)).is_ok();
    }
}
