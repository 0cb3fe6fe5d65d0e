//! `/tokenize` and `/detokenize`.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use lockstep_common::ids::Token;
use serde::Serialize;
use serde_json::json;

use super::App;
use super::chat::Chat;
use super::error::{ApiError, Result};
use super::fields::{Field, Fields};
use super::job::{self, Job};
use super::reply::Route;
use crate::request::{Limits, check_tokens};
use crate::text::Vocabulary;

/// The most text in a reply. An id of three bytes can stand for hundreds.
const MAX_TEXT_BYTES: usize = 16 << 20;

/// A reply has a list wherever the call had one.
#[derive(Serialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    fn read(field: &Field, mut read: impl FnMut(&Field) -> Result<T>) -> Result<Self> {
        match field.is_batch() {
            true => job::batch(field)?.iter().map(read).collect::<Result<_>>().map(Self::Many),
            false => read(field).map(Self::One),
        }
    }
}

#[derive(Serialize)]
struct Tokenized {
    tokens: OneOrMany<Vec<Token>>,
    count: OneOrMany<usize>,
    max_model_len: usize,
}

pub async fn tokenize(State(app): State<Arc<App>>, call: Request) -> Result<Response> {
    let (body, limits) = (app.intake.read(call).await?, app.limits()?);
    // Clients count tokens to learn whether they fit, so the context must not refuse or cut them.
    let job = Job::new(app.clone(), Limits { context: usize::MAX, ..limits });
    let reply = app.blocking(move || {
        let tokens = encode(Fields::parse(&body)?, job)?;
        let count = match &tokens {
            OneOrMany::One(tokens) => OneOrMany::One(tokens.len()),
            OneOrMany::Many(lists) => OneOrMany::Many(lists.iter().map(Vec::len).collect()),
        };
        Ok(Json(Tokenized { tokens, count, max_model_len: limits.context }).into_response())
    });
    reply.await
}

fn encode(mut fields: Fields, mut job: Job) -> Result<OneOrMany<Vec<Token>>> {
    match (fields.take("prompt"), fields.has("messages")) {
        (Some(prompt), false) => {
            let add_special_tokens = fields.read_or("add_special_tokens", true)?;
            OneOrMany::read(&prompt, |field| {
                let tokens =
                    job.text.vocabulary.encode(&field.parse::<String>()?, add_special_tokens);
                tokens.map_err(|error| field.invalid(error))
            })
        }
        // The very prompt that chat would run, so the template alone adds special tokens.
        (None, true) => {
            fields.take("add_special_tokens");
            Chat::read(fields, &mut job, "")?;
            Ok(OneOrMany::One(job.first_prompt().to_vec()))
        }
        _ => Err(ApiError::invalid("prompt", "expected either prompt or messages")),
    }
}

pub async fn detokenize(State(app): State<Arc<App>>, call: Request) -> Result<Response> {
    let (body, text, vocab) = (app.intake.read(call).await?, app.text.clone(), app.model.vocab);
    let reply = app.blocking(move || {
        let mut fields = Fields::parse(&body)?;
        let (skip_special_tokens, mut room) =
            (fields.read_or("skip_special_tokens", true)?, MAX_TEXT_BYTES);
        let decoded = OneOrMany::read(&fields.require("tokens")?, |field| {
            let tokens = read_tokens(field, &text.vocabulary, vocab, &mut room)?;
            Ok(text.vocabulary.decode(&tokens, skip_special_tokens))
        })?;
        // vLLM's clients read the second key.
        Ok(Json(json!({"text": decoded, "prompt": decoded})).into_response())
    });
    reply.await
}

/// Takes the bytes of the tokens' text from `room`.
fn read_tokens(
    field: &Field,
    vocabulary: &Vocabulary,
    vocab: usize,
    room: &mut usize,
) -> Result<Vec<Token>> {
    let tokens: Vec<Token> = field.parse()?;
    check_tokens(&field.path, &tokens, vocab)
        .map_err(|invalid| field.invalid(invalid.parts().1))?;
    let bytes = tokens.iter().map(|&token| vocabulary.piece(token).bytes.len()).sum();
    let too_long = || field.invalid(format_args!("the text is over {MAX_TEXT_BYTES} bytes"));
    *room = room.checked_sub(bytes).ok_or_else(too_long)?;
    Ok(tokens)
}
