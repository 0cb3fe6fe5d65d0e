//! Every setting, declared once. Flags keep SGLang's names.

mod layers;
mod sglang;
#[cfg(test)]
mod tests;
mod values;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};

pub use self::layers::{Parsed, parse};
use self::sglang::Ignored;
pub use self::values::{
    Device, DtypeChoice, KvDtype, LoadFormat, LogLevel, Quantization, SamplingDefaults, Secret,
};
use self::values::{factor, fraction, in_seconds, positive, positive_or_off, seconds};
use crate::ids::PAGE_TOKENS;
use crate::model::ModelConfig;

/// The variable that holds the cluster's shared secret. It is no flag, so that `ps` cannot show it.
pub const TOKEN_VARIABLE: &str = "LOCKSTEP_CLUSTER_TOKEN";

pub fn cluster_token() -> Option<String> {
    std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.is_empty())
}

/// What the router decides for the whole cluster. Ranks get a copy, so nodes cannot disagree.
#[derive(Args, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// A model folder, or the name of a model on the Hugging Face hub
    #[arg(long, visible_alias = "model")]
    pub model_path: String,

    /// A folder or hub name for the tokenizer and the chat template [default: the model path]
    #[arg(long)]
    pub tokenizer_path: Option<String>,

    /// The model's name in the API [default: the model path]
    #[arg(long)]
    pub served_model_name: Option<String>,

    /// The address that HTTP and gRPC listen on
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,

    /// The port that HTTP listens on
    #[arg(long, default_value_t = 30000)]
    pub port: u16,

    /// The port of the public gRPC service [default: none is served]
    #[arg(long)]
    pub grpc_port: Option<u16>,

    /// The bearer token for all routes but the probes; LOCKSTEP_API_KEY hides it from ps
    #[arg(long, allow_hyphen_values = true)]
    #[serde(skip)]
    pub api_key: Option<Secret>,

    /// Where the model runs; auto takes CUDA where there is a GPU
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    pub device: Device,

    /// The type of the weights in memory; auto keeps the checkpoint's own
    #[arg(long, value_enum, default_value_t = DtypeChoice::Auto)]
    pub dtype: DtypeChoice,

    /// The type of the KV cache; auto is that of the activations
    #[arg(long, value_enum, default_value_t = KvDtype::Auto)]
    pub kv_cache_dtype: KvDtype,

    /// The format that the checkpoint must have; weights are never quantised while they load
    #[arg(long, value_enum)]
    pub quantization: Option<Quantization>,

    /// Where weights come from; dummy makes random ones and needs no weight files
    #[arg(long, value_enum, default_value_t = LoadFormat::Auto)]
    pub load_format: LoadFormat,

    /// Tensor-parallel ranks, over all nodes
    #[arg(long, visible_aliases = ["tp", "tensor-parallel-size"], default_value_t = 1, value_parser = positive)]
    pub tp_size: usize,

    /// Groups of ranks that divide the experts among them [default: as few as the widths allow]
    #[arg(long, visible_aliases = ["ep", "expert-parallel-size"], default_value_t = 1, hide_default_value = true, value_parser = positive)]
    pub ep_size: usize,

    /// Groups of ranks that each have their own requests and KV cache in attention [default: 1]
    #[arg(long, value_parser = positive)]
    pub attn_dp_size: Option<usize>,

    /// With --dp-size, the older spelling of --attn-dp-size
    #[arg(long)]
    pub enable_dp_attention: bool,

    /// Attention groups, with --enable-dp-attention
    #[arg(long, visible_aliases = ["dp", "data-parallel-size"], default_value_t = 1, value_parser = positive)]
    pub dp_size: usize,

    /// Nodes that the ranks are spread over
    #[arg(long, default_value_t = 1, value_parser = positive)]
    pub nnodes: usize,

    /// The host:port at which workers reach the router
    #[arg(long, visible_alias = "nccl-init-addr")]
    pub dist_init_addr: Option<String>,

    /// A PEM certificate chain for the host of --dist-init-addr, which puts that link under TLS
    #[arg(long, requires_all = ["cluster_tls_key", "dist_init_addr"])]
    #[serde(skip)]
    pub cluster_tls_cert: Option<PathBuf>,

    /// The PEM private key of --cluster-tls-cert
    #[arg(long, requires = "cluster_tls_cert")]
    #[serde(skip)]
    pub cluster_tls_key: Option<PathBuf>,

    /// The most tokens in a prompt plus its output [default: the model's]
    #[arg(long, value_parser = positive)]
    pub context_length: Option<usize>,

    /// Cuts a prompt or a length limit down to the context, instead of refusing the request
    #[arg(long)]
    pub allow_auto_truncate: bool,

    /// The most tokens that any request generates, whatever it asks for [default: the context]
    #[arg(long, value_parser = positive)]
    pub max_output_tokens: Option<usize>,

    /// The share of a GPU's memory that Lockstep fills with weights, workspace and KV
    #[arg(long, default_value_t = 0.9, value_parser = fraction)]
    pub mem_fraction_static: f64,

    /// Tokens in each attention group's KV pool [default: all that fit on a GPU, a modest pool on CPU]
    #[arg(long, value_parser = positive)]
    pub max_total_tokens: Option<usize>,

    /// Requests that run at once
    #[arg(long, default_value_t = 256, value_parser = positive)]
    pub max_running_requests: usize,

    /// Requests that are taken beyond --max-running-requests; more get a 503
    #[arg(long, default_value_t = 4096, value_parser = positive)]
    pub max_queued_requests: usize,

    /// Tokens in one step, or -1 for --max-prefill-tokens; longer prompts are split [default: 8192 on a GPU, 512 on CPU]
    #[arg(long, value_parser = positive_or_off)]
    pub chunked_prefill_size: Option<i32>,

    /// A cap on the tokens in one step [default: 16384 with --chunked-prefill-size -1]
    #[arg(long, value_parser = positive)]
    pub max_prefill_tokens: Option<usize>,

    /// Scales the room that admission keeps for future output; higher retracts less often
    #[arg(long, default_value_t = 1.0, value_parser = factor)]
    pub schedule_conservativeness: f64,

    /// Seconds that one step may take before its ranks are taken for stuck
    #[arg(long, default_value = "300", value_parser = seconds)]
    #[serde(with = "in_seconds")]
    pub watchdog_timeout: Duration,

    /// Seconds for which requests wait for lost ranks to come back
    #[arg(long, default_value = "900", value_parser = seconds)]
    #[serde(with = "in_seconds")]
    pub recovery_timeout: Duration,

    /// Seconds for which requests may go on after SIGTERM
    #[arg(long, default_value = "120", value_parser = seconds)]
    #[serde(with = "in_seconds")]
    pub drain_timeout: Duration,

    /// Computes every prompt afresh instead of reusing cached prefixes
    #[arg(long)]
    pub disable_radix_cache: bool,

    /// Launches decode kernels one by one instead of as CUDA graphs
    #[arg(long)]
    pub disable_cuda_graph: bool,

    /// A Jinja file to use in place of the model's chat template
    #[arg(long)]
    pub chat_template: Option<String>,

    /// The format of the model's tool calls [default: what the chat template shows]
    #[arg(long)]
    pub tool_call_parser: Option<String>,

    /// The format of the model's reasoning [default: what the chat template shows]
    #[arg(long)]
    pub reasoning_parser: Option<String>,

    /// Where chat takes unset sampling fields from: generation_config.json, or OpenAI's defaults
    #[arg(long, value_enum, default_value_t = SamplingDefaults::Model)]
    pub sampling_defaults: SamplingDefaults,

    /// Seeds the requests that bring no seed, by their order of arrival [default: random]
    #[arg(long)]
    pub random_seed: Option<i64>,

    /// The tokens that a stream gathers for each event after its first
    #[arg(long, default_value_t = 1, value_parser = positive)]
    pub stream_interval: usize,

    /// Makes each event of /generate hold only what is new, instead of everything so far
    #[arg(long)]
    pub incremental_streaming_output: bool,

    /// Adds the prompt tokens that came from the cache to OpenAI's usage
    #[arg(long)]
    pub enable_cache_report: bool,

    /// Logs each request and its outcome, with the start of its prompt and of its output
    #[arg(long)]
    pub log_requests: bool,

    /// The least severe messages to log
    #[arg(long, value_enum, ignore_case = true, default_value_t = LogLevel::Info)]
    pub log_level: LogLevel,

    #[command(flatten)]
    #[serde(skip)]
    pub ignored: Ignored,
}

impl Settings {
    pub fn served_model(&self) -> &str {
        self.served_model_name.as_ref().unwrap_or(&self.model_path)
    }

    pub fn tokenizer(&self) -> &str {
        self.tokenizer_path.as_ref().unwrap_or(&self.model_path)
    }

    pub fn attention_groups(&self) -> usize {
        self.attn_dp_size.unwrap_or(self.dp_size)
    }

    /// The most rows in one step. A CPU's steps are kept short so that streams stay smooth.
    pub fn step_tokens(&self, on_gpu: bool) -> usize {
        let chunk = match self.chunked_prefill_size.map(usize::try_from) {
            None if on_gpu => 8192,
            None => 512,
            Some(Ok(tokens)) => tokens,
            // Buffers are made at start-up, so even an unchunked step has a size.
            Some(Err(_)) => self.max_prefill_tokens.unwrap_or(16384),
        };
        chunk.min(self.max_prefill_tokens.unwrap_or(chunk)).max(self.attention_groups())
    }

    /// Refuses settings that contradict the model.
    pub fn check_against(&self, model: &ModelConfig) -> Result<()> {
        ensure!(
            self.quantization.is_none() || model.fp8,
            "--quantization fp8 needs an FP8 checkpoint; weights are never quantised while they load"
        );
        Ok(())
    }

    /// Refuses settings that contradict each other.
    pub fn check(&self) -> Result<()> {
        let Self { tp_size, dp_size, ep_size, nnodes, .. } = *self;
        let groups = self.attention_groups();
        let groups_flag = self.attn_dp_size.map_or("--dp-size", |_| "--attn-dp-size");
        ensure!(
            tp_size >= nnodes,
            "--tp-size {tp_size} leaves some of --nnodes {nnodes} without a rank"
        );
        ensure!(
            dp_size == 1 || self.enable_dp_attention,
            "--dp-size {dp_size} needs --enable-dp-attention; whole replicas are not supported"
        );
        ensure!(
            dp_size == 1 || dp_size == groups,
            "--dp-size {dp_size} contradicts --attn-dp-size {groups}"
        );
        for (flag, size) in [(groups_flag, groups), ("--ep-size", ep_size)] {
            ensure!(
                tp_size.is_multiple_of(size),
                "{flag} {size} does not divide --tp-size {tp_size}"
            );
        }
        ensure!(
            self.max_running_requests >= groups,
            "--max-running-requests is below {groups_flag}"
        );
        ensure!(
            self.max_total_tokens.is_none_or(|tokens| tokens >= PAGE_TOKENS),
            "--max-total-tokens must be at least one page, {PAGE_TOKENS}"
        );
        let sizes = [
            ("--chunked-prefill-size", self.step_tokens(true), 1 << 20),
            ("--max-running-requests", self.max_running_requests, 1 << 16),
            ("--tp-size", tp_size, 1 << 10),
        ];
        for (flag, size, most) in sizes {
            ensure!(size <= most, "{flag} {size} is beyond the limit of {most}");
        }
        let fits_a_header =
            |key: &str| !key.is_empty() && key.bytes().all(|b| b.is_ascii_graphic());
        ensure!(
            self.api_key.as_ref().is_none_or(|key| fits_a_header(&key.0)),
            "--api-key must be one or more ASCII characters, with no space or line break"
        );
        Ok(())
    }
}

/// What each node decides for itself.
#[derive(Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeSettings {
    /// The first GPU that this node's ranks use
    #[arg(long, default_value_t = 0)]
    pub base_gpu_id: usize,

    /// CPU threads for each rank [default: the node's cores, divided among its ranks]
    #[arg(long, value_parser = positive)]
    pub threads: Option<usize>,

    /// The address at which CPU ranks on other nodes reach this node's [default: the one that it
    /// reaches the router from]
    #[arg(long)]
    pub advertise_addr: Option<std::net::IpAddr>,

    /// The PEM certificate of the authority that signed the router's --cluster-tls-cert
    #[arg(long)]
    pub cluster_tls_ca: Option<PathBuf>,

    /// A TOML or YAML file of settings
    #[arg(long)]
    pub config: Option<PathBuf>,
}
