//! The fields that every route shares: how to sample, when to stop, and how to decode.

use std::collections::BTreeMap;
use std::sync::Arc;

use lockstep_common::ids::Token;
use lockstep_common::sampling::Sampling;
use lockstep_common::steering::Steering;

use super::error::Result;
use super::fields::{Field, Fields, Unsupported};
use super::output::Decoding;
use super::structure::Structure;
use crate::text::Layout;

const MAX_N: usize = 128;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 1024;

const UNSUPPORTED: &[Unsupported] = &[("custom_params", &["{}"])];

#[derive(Clone)]
pub struct Options {
    /// Samples for each prompt.
    pub n: usize,
    /// Its own seed is unused: each sample gets one that is derived from `seed`.
    pub sampling: Sampling,
    pub seed: Option<u64>,
    /// Its grammar and thinking come from `structure`, once the prompt is known.
    pub steering: Steering,
    pub structure: Structure,
    /// The field that the steering's `min_new_tokens` came from.
    pub min_field: String,
    pub length: Length,
    pub stop_tokens: Vec<Token>,
    pub stop_patterns: Arc<[String]>,
    pub ignore_eos: bool,
    pub decoding: Decoding,
}

/// How long the output may be.
#[derive(Clone)]
pub enum Length {
    /// The client's own limit, from the named field. It must fit in the context.
    Asked(usize, String),
    /// A default, which gives way to the context.
    UpTo(usize),
}

impl Length {
    pub const REST_OF_CONTEXT: Self = Self::UpTo(usize::MAX);

    /// The limit in the named field, or else this one.
    pub fn unless_in(self, fields: &mut Fields, name: &str) -> Result<Self> {
        Ok(fields.read(name)?.map_or(self, |tokens| Self::Asked(tokens, fields.path(name))))
    }
}

impl Options {
    pub fn read(fields: &mut Fields, defaults: Sampling, length: Length) -> Result<Self> {
        fields.refuse(UNSUPPORTED)?;
        // It has no effect on the tokenizers that tokenizer.json describes.
        fields.take("spaces_between_special_tokens");
        let sampling = Sampling {
            temperature: fields.read_or("temperature", defaults.temperature)?,
            top_k: fields.take("top_k").map_or(Ok(defaults.top_k), top_k)?,
            top_p: fields.read_or("top_p", defaults.top_p)?,
            min_p: fields.read_or("min_p", defaults.min_p)?,
            frequency_penalty: fields.read_or("frequency_penalty", defaults.frequency_penalty)?,
            presence_penalty: fields.read_or("presence_penalty", defaults.presence_penalty)?,
            repetition_penalty: fields
                .read_or("repetition_penalty", defaults.repetition_penalty)?,
            seed: 0,
        };
        // Wide enough for both signed and unsigned seeds, of which the low 64 bits count.
        let seed = fields.read::<i128>("seed")?.or(fields.read("sampling_seed")?);
        let min_field = if fields.has("min_tokens") { "min_tokens" } else { "min_new_tokens" };
        let steering = Steering {
            bias: fields.read_or("logit_bias", BTreeMap::new())?.into_iter().collect(),
            min_new_tokens: fields.read_or(min_field, 0)?,
            ..Steering::default()
        };
        Ok(Self {
            n: fields.take("n").map_or(Ok(1), samples)?,
            sampling,
            seed: seed.map(|seed| seed as u64),
            steering,
            min_field: fields.path(min_field),
            structure: Structure::read(fields)?,
            length,
            stop_tokens: fields.take("stop_token_ids").map_or(Ok(Vec::new()), stop_tokens)?,
            stop_patterns: fields.take("stop_regex").map_or(Ok(Arc::default()), stops)?,
            ignore_eos: fields.read_or("ignore_eos", false)?,
            decoding: Decoding {
                stops: fields.take("stop").map_or(Ok(Arc::default()), stops)?,
                keep_stop: fields.read_or("no_stop_trim", false)?,
                skip_special_tokens: fields.read_or("skip_special_tokens", true)?,
                stands_alone: false,
                interval: fields.read("stream_interval")?,
                layout: Layout::default(),
            },
        })
    }
}

fn top_k(field: Field) -> Result<u32> {
    match field.parse::<i64>()? {
        -1 => Ok(0),
        top_k @ 1.. => Ok(top_k.try_into().unwrap_or(u32::MAX)),
        top_k => Err(field.invalid(format_args!("expected -1 for all, or 1 or more, not {top_k}"))),
    }
}

fn samples(field: Field) -> Result<usize> {
    match field.parse()? {
        n @ 1..=MAX_N => Ok(n),
        n => Err(field.invalid(format_args!("expected a number from 1 to {MAX_N}, not {n}"))),
    }
}

fn stop_tokens(field: Field) -> Result<Vec<Token>> {
    field.items(MAX_STOP_TOKENS)?.iter().map(Field::parse).collect()
}

fn stops(field: Field) -> Result<Arc<[String]>> {
    let stop = |field: &Field| {
        let stop: String = field.parse()?;
        field.at_most(stop.len(), MAX_STOP_BYTES, "bytes")?;
        if stop.is_empty() { Err(field.invalid("a stop string cannot be empty")) } else { Ok(stop) }
    };
    field.items(MAX_STOPS)?.iter().map(stop).collect()
}
