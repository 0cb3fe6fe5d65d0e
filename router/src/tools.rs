//! Commands that take the server's flags, and need neither a GPU nor the weights.

use std::ffi::OsString;

use anyhow::Result;
use bytesize::ByteSize;
use clap::{Args, Parser};
use lockstep_common::files::{ModelFiles, Need};
use lockstep_common::model::ModelConfig;
use lockstep_common::settings::{self, Settings};
use lockstep_common::telemetry;
use lockstep_worker::plan;

use crate::Flags;

pub const HELP: &str = "\
Commands, which take the same flags:
  router plan             Prints what each rank would hold, and the tokens that fit
  router compile-kernels  Fills the CUDA kernel cache ahead of time";

#[derive(Parser)]
struct Tool<T: Args> {
    #[command(flatten)]
    own: T,
    #[command(flatten)]
    server: Flags,
}

#[derive(Args)]
struct Plan {
    /// The memory of one GPU
    #[arg(long, default_value = "80GiB")]
    gpu_memory: ByteSize,
}

#[derive(Args)]
struct Compile {
    /// The GPUs' compute capability, such as 80 for an A100 or 90 for an H100
    #[arg(long, default_value_t = 90)]
    compute_capability: u32,
}

/// Runs the command that `words` start with, if they start with one.
pub async fn run(words: Vec<OsString>) -> Option<Result<()>> {
    Some(match words.first()?.to_str()? {
        "plan" => {
            with_model(words, |own: Plan, model, settings| {
                plan::describe(model, settings, own.gpu_memory.as_u64() as usize)
            })
            .await
        }
        "compile-kernels" => {
            with_model(words, |own: Compile, model, settings| {
                let modules = plan::compile_kernels(model, settings, own.compute_capability)?;
                Ok(format!("The kernel cache has all {modules} modules."))
            })
            .await
        }
        _ => return None,
    })
}

async fn with_model<T: Args>(
    words: Vec<OsString>,
    tool: impl FnOnce(T, &ModelConfig, &Settings) -> Result<String>,
) -> Result<()> {
    let Tool { own, server: Flags { settings, .. } } = settings::parse(words)?.settings;
    telemetry::init(settings.log_level);
    settings.check()?;
    let files = ModelFiles::locate(&settings.model_path, Need::Description).await?;
    let model = ModelConfig::read(&files)?;
    settings.check_against(&model)?;
    println!("{}", tool(own, &model, &settings)?);
    Ok(())
}
