//! The one thing that the scheduler accepts, and what it gives back.

use std::ops::Deref;

use lockstep_common::ids::Token;
use lockstep_common::sampling::{Choice, MAX_TOP_LOGPROBS, Sampling};
use lockstep_common::steering::{MAX_BIASES, Steering};

/// One sequence to generate, not yet checked.
#[derive(Clone, Debug, PartialEq)]
pub struct Draft {
    pub prompt: Vec<Token>,
    /// Zero only scores or caches the prompt.
    pub max_new_tokens: usize,
    /// Generating one of these ends the output. It is still delivered and counted.
    pub stop_tokens: Vec<Token>,
    pub sampling: Sampling,
    /// Its grammar must have been compiled once, since [`Request::check`] cannot do that.
    pub steering: Steering,
    /// How many of the likeliest tokens to report with each choice.
    pub top_logprobs: usize,
    /// Scores the prompt's tokens from this position on, which is from 1 to the last position.
    pub score_from: Option<usize>,
}

/// What the running cluster can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub vocab: usize,
    /// The most tokens in a prompt plus its output. So many always fit in the KV pool.
    pub context: usize,
}

/// A draft that is known to be within the limits.
#[derive(Clone, Debug, PartialEq)]
pub struct Request(Draft);

/// Why a draft was refused, in words for the client: the field at fault, a colon, and the cause.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl Invalid {
    /// The field and the cause, for a route that knows the field by another name.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once(": ").unwrap_or(("request", &self.0))
    }
}

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(Invalid(format!($($message)+)));
        }
    };
}

impl Request {
    /// The one validator. Nothing behind it checks a request again.
    pub fn check(mut draft: Draft, limits: Limits) -> Result<Self, Invalid> {
        let Limits { vocab, context } = limits;
        let (prompt, output) = (draft.prompt.len(), draft.max_new_tokens);
        require!(prompt > 0, "prompt: there must be at least one token");
        require!(
            prompt < context,
            "prompt: {prompt} tokens leave no room for output in the context of {context} tokens"
        );
        require!(
            output <= context - prompt,
            "max_new_tokens: {output} tokens after a prompt of {prompt} are beyond the context of \
             {context} tokens, which leaves room for {}",
            context - prompt
        );
        for (field, tokens) in [("prompt", &draft.prompt), ("stop_token_ids", &draft.stop_tokens)] {
            check_tokens(field, tokens, vocab)?;
        }
        let (top, most) = (draft.top_logprobs, MAX_TOP_LOGPROBS.min(vocab));
        require!(top <= most, "top_logprobs: expected at most {most}, not {top}");
        require!(
            draft.score_from.is_none_or(|position| (1..prompt).contains(&position)),
            "score_from: expected a position after the first of the prompt's {prompt} tokens"
        );
        check_steering(&draft, vocab)?;
        draft.sampling = check_sampling(draft.sampling, vocab)?;
        Ok(Self(draft))
    }

    /// Another sample of the same request.
    pub fn with_seed(&self, seed: u64) -> Self {
        Self(Draft { sampling: Sampling { seed, ..self.sampling }, ..self.0.clone() })
    }
}

pub fn check_tokens(field: &str, tokens: &[Token], vocab: usize) -> Result<(), Invalid> {
    let largest = tokens.iter().max().map_or(0, |&token| token as usize);
    require!(
        largest < vocab,
        "{field}: token id {largest} is outside the model's vocabulary of {vocab}"
    );
    Ok(())
}

fn check_steering(draft: &Draft, vocab: usize) -> Result<(), Invalid> {
    let Steering { grammar, bias, min_new_tokens, thinking, reported } = &draft.steering;
    let most = draft.max_new_tokens;
    require!(
        *min_new_tokens <= most,
        "min_new_tokens: {min_new_tokens} is beyond the limit of {most} tokens"
    );
    require!(
        grammar.is_none() || !draft.stop_tokens.is_empty(),
        "ignore_eos: structured output needs a token to end with"
    );
    require!(bias.len() <= MAX_BIASES, "logit_bias: expected at most {MAX_BIASES} tokens");
    require!(
        bias.iter().all(|(_, bias)| bias.abs() <= 100.0),
        "logit_bias: expected numbers from -100 to 100"
    );
    let mut biased: Vec<_> = bias.iter().map(|&(token, _)| token).collect();
    biased.sort_unstable();
    require!(biased.is_sorted_by(|a, b| a < b), "logit_bias: a token is listed twice");
    check_tokens("logit_bias", &biased, vocab)?;
    let room = MAX_TOP_LOGPROBS.min(vocab) - draft.top_logprobs;
    require!(
        reported.len() <= room,
        "token_ids_logprob: beside the top logprobs, there is room for {room} tokens"
    );
    check_tokens("token_ids_logprob", reported, vocab)?;
    if let Some(thinking) = thinking {
        require!(!thinking.end.is_empty(), "reasoning: the model has no tokens that end it");
        check_tokens("reasoning", &[&thinking.start[..], &thinking.end].concat(), vocab)?;
    }
    Ok(())
}

/// Also settles the ways of saying one thing, so that ranks see only one of them.
fn check_sampling(sampling: Sampling, vocab: usize) -> Result<Sampling, Invalid> {
    // Both of these divide logits, so both have the same floor.
    let (floor, repetition) = (Sampling::MIN_TEMPERATURE, sampling.repetition_penalty);
    for (field, value, range, in_words) in [
        ("temperature", sampling.temperature, 0.0..=f32::MAX, "from 0 up"),
        ("top_p", sampling.top_p, f32::MIN_POSITIVE..=1.0, "above 0 and at most 1"),
        ("min_p", sampling.min_p, 0.0..=1.0, "from 0 to 1"),
        ("frequency_penalty", sampling.frequency_penalty, -2.0..=2.0, "from -2 to 2"),
        ("presence_penalty", sampling.presence_penalty, -2.0..=2.0, "from -2 to 2"),
        ("repetition_penalty", repetition, floor..=2.0, "from 0.00001 to 2"),
    ] {
        require!(range.contains(&value), "{field}: expected a number {in_words}, not {value}");
    }
    Ok(if sampling.temperature < floor || sampling.top_k == 1 {
        Sampling { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, ..sampling }
    } else if sampling.top_k as usize >= vocab {
        Sampling { top_k: 0, ..sampling }
    } else {
        sampling
    })
}

impl Deref for Request {
    type Target = Draft;

    fn deref(&self) -> &Draft {
        &self.0
    }
}

/// What one step confirmed for one request. The last update, and no other, has a `finish`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update {
    /// The next scored prompt tokens. Each is delivered once, and all before any generated token.
    pub scored: Vec<Choice>,
    pub generated: Vec<Choice>,
    /// Prompt tokens that came from the prefix cache when the request was first admitted.
    pub cached_tokens: usize,
    /// How often the request has been retracted so far.
    pub retractions: usize,
    pub finish: Option<Finish>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finish {
    /// The last generated token is this stop token.
    Stop(Token),
    Length,
    /// Someone other than its client ended it.
    Aborted,
    /// The server could not go on with this request, for the reason given.
    Failed(String),
    /// The same, but the request is not at fault and may be sent again.
    Unavailable(String),
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(change: impl FnOnce(&mut Draft)) -> Result<Request, Invalid> {
        let mut draft = Draft {
            prompt: vec![1, 2, 19],
            max_new_tokens: 7,
            stop_tokens: vec![19],
            sampling: Sampling { temperature: 0.5, top_k: 5, top_p: 0.9, ..Sampling::GREEDY },
            steering: Steering::default(),
            top_logprobs: 20,
            score_from: Some(2),
        };
        change(&mut draft);
        Request::check(draft, Limits { vocab: 20, context: 10 })
    }

    #[test]
    fn a_step_beyond_any_limit_is_refused_by_name() {
        assert!(check(|_| {}).is_ok());
        let refuses = |field, change: fn(&mut Draft)| {
            assert_eq!(check(change).unwrap_err().parts().0, field);
        };
        refuses("prompt", |draft| draft.prompt.clear());
        refuses("prompt", |draft| draft.prompt[0] = 20);
        refuses("prompt", |draft| (draft.prompt, draft.max_new_tokens) = (vec![1; 10], 0));
        refuses("max_new_tokens", |draft| draft.max_new_tokens = 8);
        refuses("max_new_tokens", |draft| draft.max_new_tokens = usize::MAX);
        refuses("stop_token_ids", |draft| draft.stop_tokens.push(20));
        refuses("top_logprobs", |draft| draft.top_logprobs = 21);
        refuses("score_from", |draft| draft.score_from = Some(0));
        refuses("score_from", |draft| draft.score_from = Some(3));
        refuses("min_new_tokens", |draft| draft.steering.min_new_tokens = 8);
        refuses("logit_bias", |draft| draft.steering.bias = vec![(20, 1.0)]);
        refuses("logit_bias", |draft| draft.steering.bias = vec![(1, f32::NAN)]);
        refuses("logit_bias", |draft| draft.steering.bias = vec![(1, 1.0), (1, 2.0)]);
        refuses("token_ids_logprob", |draft| draft.steering.reported = vec![1]);
        refuses("top_p", |draft| draft.sampling.top_p = 0.0);
        refuses("repetition_penalty", |draft| draft.sampling.repetition_penalty = 1e-30);
    }

    #[test]
    fn every_float_is_finite_and_in_range() {
        let floats: [fn(&mut Sampling) -> &mut f32; 6] = [
            |sampling| &mut sampling.temperature,
            |sampling| &mut sampling.top_p,
            |sampling| &mut sampling.min_p,
            |sampling| &mut sampling.frequency_penalty,
            |sampling| &mut sampling.presence_penalty,
            |sampling| &mut sampling.repetition_penalty,
        ];
        for float in floats {
            for value in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -2.5] {
                assert!(check(|draft| *float(&mut draft.sampling) = value).is_err(), "{value}");
            }
        }
    }

    #[test]
    fn greedy_and_uncut_sampling_have_one_spelling_each() {
        let sampling = |change: fn(&mut Draft)| check(change).unwrap().sampling;
        assert_eq!(sampling(|draft| draft.sampling.temperature = 1e-6), Sampling::GREEDY);
        assert_eq!(sampling(|draft| draft.sampling.top_k = 1), Sampling::GREEDY);
        assert_eq!(sampling(|draft| draft.sampling.top_k = 20).top_k, 0);
        assert_eq!(sampling(|draft| draft.sampling.top_k = 19).top_k, 19);
    }
}
