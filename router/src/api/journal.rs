//! `--log-requests`: a line when a sample starts and one when it ends. Clients' text is quoted, so
//! it cannot pass for a line of the log.

use super::error::ApiError;
use super::output::{Delta, Ending};
use crate::request::Request;
use crate::text::Vocabulary;

/// How much of a prompt or an output is shown.
const SHOWN_TOKENS: usize = 512;

/// A sample's entry. It logs the end when it is dropped, so it also tells of a client that left.
pub struct Entry {
    name: String,
    tokens: usize,
    text: String,
    outcome: String,
}

impl Entry {
    pub fn open(name: &str, request: &Request, vocabulary: &Vocabulary) -> Self {
        let (tokens, limit) = (request.prompt.len(), request.max_new_tokens);
        let text = vocabulary.decode(&request.prompt[..tokens.min(SHOWN_TOKENS)], false);
        let sampling = request.sampling;
        tracing::info!(
            "request {name:?} has {tokens} tokens, for up to {limit} more by {sampling:?}: {text:?}"
        );
        Self { name: name.to_owned(), tokens: 0, text: String::new(), outcome: "cancelled".into() }
    }

    pub fn note(&mut self, news: &Result<Delta, ApiError>) {
        let delta = match news {
            Ok(delta) => delta,
            Err(error) => return self.outcome = format!("failed, as {:?}", error.message),
        };
        if self.tokens < SHOWN_TOKENS {
            self.text += &delta.text;
        }
        self.tokens += delta.generated.len();
        if let Some(reason) = delta.ending.as_ref().map(Ending::reason) {
            self.outcome = reason.into();
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Self { name, tokens, text, outcome } = self;
        tracing::info!("request {name:?} ended ({outcome}) after {tokens} tokens: {text:?}");
    }
}
