//! Puts load on a server from outside, as its clients would.

mod chat;
mod client;
mod soak;

use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::Parser;
use lockstep_common::telemetry;

/// Load tests and benchmarks for Lockstep.
#[derive(Parser)]
#[command(name = "lockstep-bench", version)]
enum Command {
    /// Talks to a server from the terminal
    Chat(chat::Flags),
    /// Holds many streams while workers are killed, and checks every one of them
    Soak(soak::Flags),
}

fn main() -> ExitCode {
    telemetry::exit_code(run(Command::parse()))
}

#[tokio::main(flavor = "current_thread")]
async fn run(command: Command) -> Result<()> {
    // Each stream is a file.
    rlimit::increase_nofile_limit(u64::MAX)?;
    let work = async {
        match command {
            Command::Chat(flags) => chat::run(flags).await,
            Command::Soak(flags) => soak::run(flags).await,
        }
    };
    // Dropping the work ends the processes that it has started.
    tokio::select! {
        () = telemetry::stop_signal()? => bail!("interrupted"),
        outcome = work => outcome,
    }
}
