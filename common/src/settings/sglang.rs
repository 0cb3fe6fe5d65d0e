//! SGLang's flags that set nothing here. One that cannot change an answer is accepted, and logged.
//! One that asks for something that Lockstep lacks stops start-up.

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use self::Takes::{Any, Many, Nothing, Only, Refused};

/// What may follow a flag, if it is to be accepted.
#[derive(Clone, Copy)]
enum Takes {
    Nothing,
    Any,
    Many,
    /// With no value listed, the flag takes a list, and any is refused.
    Only(&'static [&'static str]),
    /// A switch that is refused.
    Refused,
}

/// Flags, each with its aliases after it, and why they set nothing.
type Group = (&'static [(&'static str, Takes)], &'static str);

const GROUPS: &[Group] = &[
    (&[("trust-remote-code", Nothing)], "no code in a checkpoint is ever run"),
    (
        &[
            ("attention-backend", Any),
            ("prefill-attention-backend", Any),
            ("decode-attention-backend", Any),
            ("sampling-backend", Any),
            ("moe-runner-backend", Any),
            ("enable-flashinfer-mla", Nothing),
            ("enable-torch-compile", Nothing),
            ("torch-compile-max-bs", Any),
            ("disable-custom-all-reduce", Nothing),
            ("enable-p2p-check", Nothing),
        ],
        "Lockstep has its own kernels, and chooses among them",
    ),
    (&[("grammar-backend", Any)], "grammars always run on llguidance"),
    (
        &[
            ("cuda-graph-max-bs", Any),
            ("cuda-graph-max-bs-decode", Any),
            ("cuda-graph-max-bs-prefill", Any),
            ("cuda-graph-bs", Many),
        ],
        "decode graphs are recorded as batches need them",
    ),
    (&[("page-size", Any)], "the size of a KV page is fixed"),
    (
        &[("disable-overlap-schedule", Nothing), ("enable-mixed-chunk", Nothing)],
        "steps always overlap, and mix prefill with decode",
    ),
    (
        &[("schedule-policy", Only(&["fcfs", "lpm", "dfs-weight", "lof", "random"]))],
        "requests are served in order of arrival",
    ),
    (&[("dist-timeout", Any)], "the router waits for its nodes for as long as they take"),
    (&[("skip-server-warmup", Nothing)], "there is no warm-up request"),
    (&[("tokenizer-mode", Only(&["auto"]))], "the tokenizer is always tokenizer.json"),
    (&[("enable-metrics", Nothing)], "there is no /metrics route"),
    (
        &[("decode-log-interval", Any), ("log-level-http", Any), ("log-requests-level", Any)],
        "--log-level and --log-requests decide what is logged",
    ),
    (&[("pp-size pipeline-parallel-size", Only(&["1"]))], "there are no pipeline stages"),
    (
        &[
            ("speculative-algorithm", Only(&["none"])),
            ("speculative-draft-model-path speculative-draft-model", Any),
            ("speculative-num-steps", Any),
            ("speculative-eagle-topk", Any),
            ("speculative-num-draft-tokens", Any),
            ("speculative-token-map", Any),
        ],
        "there is no speculative decoding",
    ),
    (&[("enable-lora", Refused), ("lora-paths", Only(&[]))], "there are no LoRA adapters"),
];

/// A line for the log about each of these flags that was given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ignored(pub(super) Vec<String>);

impl Ignored {
    pub fn log(&self) {
        self.0.iter().for_each(|line| tracing::info!("{line}"));
    }
}

/// Each flag's name, its aliases, what it takes, and its group's reason.
fn flags() -> impl Iterator<Item = (&'static str, Vec<&'static str>, Takes, &'static str)> {
    GROUPS.iter().flat_map(|&(flags, reason)| {
        flags.iter().map(move |&(names, takes)| {
            let mut names: Vec<_> = names.split(' ').collect();
            (names.remove(0), names, takes, reason)
        })
    })
}

impl Args for Ignored {
    fn augment_args(command: Command) -> Command {
        command.args(flags().map(|(name, aliases, takes, _)| {
            let arg = Arg::new(name).long(name).aliases(aliases).hide(true);
            match takes {
                Nothing | Refused => arg.action(ArgAction::SetTrue),
                Many | Only([]) => arg.num_args(1..),
                Any | Only(_) => arg,
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Ignored {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let is_given = |name| matches.value_source(name) == Some(ValueSource::CommandLine);
        let lines = flags().filter(|&(name, ..)| is_given(name)).map(|(name, _, takes, reason)| {
            let value = || matches.get_one::<String>(name).map_or("", String::as_str);
            let refused = match takes {
                Refused => format!("--{name}"),
                Only(neutral) if !neutral.contains(&&*value().to_lowercase()) => {
                    format!("--{name} {:?}", value())
                }
                _ => return Ok(format!("--{name} has no effect: {reason}")),
            };
            let cause = format!("{refused} is not supported: {reason}");
            Err(clap::Error::raw(ErrorKind::InvalidValue, cause))
        });
        lines.collect::<Result<_, _>>().map(Self)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}
