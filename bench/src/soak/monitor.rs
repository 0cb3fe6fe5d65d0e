//! Watches the router from outside: how fast `/health` answers, and how much memory it holds.

use std::fmt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use crate::client::Client;

const PROBE_EVERY: Duration = Duration::from_millis(100);

/// Memory is flat if its peak in the last quarter of a run is at most this many times its peak in
/// the first half.
const FLAT: f64 = 1.1;

#[derive(Default)]
pub struct Probes {
    /// In order of length, once probing has finished.
    latencies: Vec<Duration>,
    unanswered: usize,
    /// How long each stretch of 503s lasted.
    outages: Vec<Duration>,
}

pub struct Probing {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<Probes>,
}

impl Probes {
    /// Probes from a thread of its own, so that the load's own work is not in the figures.
    pub fn start(client: Client) -> Probing {
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.expect("a second runtime starts as the first did");
            let (mut probes, mut down_since) = (Self::default(), None);
            while stopped.recv_timeout(PROBE_EVERY) == Err(RecvTimeoutError::Timeout) {
                let asked = Instant::now();
                let Ok(status) = runtime.block_on(client.health()) else {
                    probes.unanswered += 1;
                    continue;
                };
                probes.latencies.push(asked.elapsed());
                match status.is_success() {
                    true => probes.outages.extend(down_since.take().map(|since| asked - since)),
                    false => _ = down_since.get_or_insert(asked),
                }
            }
            probes.latencies.sort();
            probes
        });
        Probing { stop, thread }
    }

    pub fn all_within(&self, limit: Duration) -> bool {
        self.unanswered == 0 && self.quantile(1.0) < limit
    }

    fn quantile(&self, share: f64) -> Duration {
        let index = (self.latencies.len().saturating_sub(1) as f64 * share).round() as usize;
        self.latencies.get(index).copied().unwrap_or_default()
    }
}

impl Probing {
    pub fn finish(self) -> Probes {
        drop(self.stop);
        self.thread.join().expect("probing does not panic")
    }
}

impl fmt::Display for Probes {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [median, p99, worst] = [0.5, 0.99, 1.0].map(|share| self.quantile(share));
        let (answered, Self { unanswered, outages, .. }) = (self.latencies.len(), self);
        write!(formatter, "median {median:.1?}, p99 {p99:.1?}, worst {worst:.1?} of {answered}; ")?;
        write!(formatter, "{unanswered} unanswered; 503 for {outages:.1?}")
    }
}

/// The router's resident memory over time, if it runs on this machine.
pub struct Memory {
    process: Option<Pid>,
    mebibytes: Vec<f64>,
}

impl Memory {
    pub fn of(process: Option<u32>) -> Self {
        Self { process: process.map(Pid::from_u32), mebibytes: Vec::new() }
    }

    /// Takes a sample, and says what it was.
    pub fn sample(&mut self) -> String {
        let (mut system, only) = (System::new(), ProcessesToUpdate::Some(self.process.as_slice()));
        system.refresh_processes_specifics(only, true, ProcessRefreshKind::nothing().with_memory());
        let Some(router) = self.process.and_then(|process| system.process(process)) else {
            return "the router's memory is unknown".into();
        };
        let mebibytes = router.memory() as f64 / f64::from(1 << 20);
        self.mebibytes.push(mebibytes);
        format!("the router holds {mebibytes:.0} MiB")
    }

    pub fn has_grown(&self) -> bool {
        let [early, late] = self.peaks();
        late > FLAT * early
    }

    fn peaks(&self) -> [f64; 2] {
        let (all, count) = (&self.mebibytes, self.mebibytes.len());
        [&all[..count / 2], &all[count * 3 / 4..]]
            .map(|part| part.iter().copied().fold(0.0, f64::max))
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if self.mebibytes.is_empty() {
            return formatter.write_str("not watched");
        }
        let [early, late] = self.peaks();
        write!(formatter, "at most {early:.0} MiB in the first half, {late:.0} in the last quarter")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warming_up_is_flat_and_a_steady_leak_is_not() {
        let has_grown = |at: fn(f64) -> f64| {
            let mebibytes = (1..=20).map(|sample| at(sample.into())).collect();
            Memory { process: None, mebibytes }.has_grown()
        };
        assert!(!has_grown(|sample| 100.0 + 20.0 * sample.min(6.0)));
        assert!(has_grown(|sample| 100.0 + 2.0 * sample));
    }
}
