//! What is known of a request: only confirmed tokens, which survive a retraction.

use lockstep_common::ids::Token;
use lockstep_common::plan::{Admission, SlotOutput};

use crate::request::{Finish, Request, Update};

pub struct Sequence {
    request: Request,
    /// The prompt, then the output so far.
    pub tokens: Vec<Token>,
    /// The first prompt position that is still to be scored, or the prompt's length.
    next_scored: usize,
    /// Set at the first admission.
    cached_tokens: Option<usize>,
    pub retractions: usize,
    /// How often ranks were lost over it since it last made progress.
    pub losses: usize,
}

impl Sequence {
    pub fn new(request: Request) -> Self {
        Self {
            tokens: request.prompt.clone(),
            next_scored: request.score_from.unwrap_or(request.prompt.len()),
            cached_tokens: None,
            retractions: 0,
            losses: 0,
            request,
        }
    }

    /// The most tokens that it can come to.
    pub fn size(&self) -> usize {
        self.request.prompt.len() + self.request.max_new_tokens
    }

    /// Samples still to take. A request for no output takes one too, which marks its prompt's end.
    pub fn samples_left(&self) -> usize {
        self.request.prompt.len() + self.request.max_new_tokens.max(1) - self.tokens.len()
    }

    /// The tokens whose KV may come from the cache: those before the first row that must give logits.
    pub fn reusable(&self) -> &[Token] {
        &self.tokens[..self.score_from().unwrap_or(self.tokens.len()) - 1]
    }

    fn score_from(&self) -> Option<usize> {
        (self.next_scored < self.request.prompt.len()).then_some(self.next_scored)
    }

    pub fn admission(&mut self, cached: usize) -> Admission {
        self.cached_tokens.get_or_insert(cached);
        Admission {
            tokens: self.tokens.clone(),
            prompt_len: self.request.prompt.len(),
            cached,
            sampling: self.request.sampling,
            steering: self.request.steering.clone(),
            stop_tokens: self.request.stop_tokens.clone(),
            top_logprobs: self.request.top_logprobs,
            score_from: self.score_from(),
        }
    }

    /// An update with no news.
    pub fn update(&self) -> Update {
        Update {
            cached_tokens: self.cached_tokens.unwrap_or(0),
            retractions: self.retractions,
            ..Update::default()
        }
    }

    /// Takes in a step's output, up to the token that ends the request.
    pub fn confirm(&mut self, output: SlotOutput) -> Update {
        let mut update = self.update();
        self.losses = 0;
        let is_nan =
            output.scored.iter().chain(&output.sampled).any(|choice| choice.logprob.is_nan());
        if let Some(cause) =
            output.failure.or_else(|| is_nan.then(|| "the model's logits are not finite".into()))
        {
            update.finish = Some(Finish::Failed(cause));
            return update;
        }
        self.next_scored += output.scored.len();
        update.scored = output.scored;
        for choice in output.sampled {
            let (token, is_last) = (choice.token, self.samples_left() == 1);
            update.finish = is_last.then_some(Finish::Length);
            if self.request.max_new_tokens > 0 {
                self.tokens.push(token);
                update.generated.push(choice);
                if self.request.stop_tokens.contains(&token) {
                    update.finish = Some(Finish::Stop(token));
                }
            }
            if update.finish.is_some() {
                break;
            }
        }
        update
    }
}
