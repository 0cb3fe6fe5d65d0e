//! How routes reach the engine, which runs the scheduler on a task of its own.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use futures::Stream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

use crate::request::{Finish, Limits, Request, Update};

pub const SHUTTING_DOWN: &str = "the server is shutting down";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub u64);

/// The channels need no bound of their own: every request holds a place, and has a bounded number
/// of updates.
pub enum Command {
    Submit {
        id: RequestId,
        request: Box<Request>,
        client: Client,
    },
    Cancel(RequestId),
    /// Ends the requests that answer to a name, or else all.
    Abort(Option<String>),
    /// Empties the prefix cache if there is no request, and says whether it did.
    Flush(oneshot::Sender<bool>),
    Inspect(oneshot::Sender<Figures>),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// Running or waiting.
    pub requests: usize,
    /// The steps that have ended since start-up.
    pub steps: u64,
    /// In one attention group's KV pool.
    pub pool_tokens: usize,
    /// Generated tokens a second, when there last were any.
    pub throughput: f64,
}

/// The engine's end of a [`Generation`]. It holds the request's place, so a client that is slow to
/// read a finished request keeps nobody out.
pub struct Client {
    /// The id that the client knows the request by. Others may have it too.
    name: String,
    updates: mpsc::UnboundedSender<Update>,
    place: OwnedSemaphorePermit,
}

impl Client {
    /// The samples of one call, `name_0`, `name_1` and so on, also answer to `name`.
    pub fn answers_to(&self, name: &str) -> bool {
        let numbered = self.name.rsplit_once('_');
        self.name == name
            || numbered.is_some_and(|(call, sample)| call == name && sample.parse::<u32>().is_ok())
    }

    /// A client that has gone has also sent a cancel.
    pub fn send(&self, update: Update) {
        let _ = self.updates.send(update);
    }

    /// Frees the place first, so that the client's next request finds it.
    pub fn finish(self, update: Update) {
        drop(self.place);
        let _ = self.updates.send(update);
    }
}

/// Why a call's requests were not taken.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the queue is full (--max-queued-requests)")]
    Full,
    #[error("this server holds at most {0} samples at once (--max-queued-requests)")]
    NeverFits(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Serving(Limits),
    /// Ranks were lost. Requests are taken, and wait for them.
    Recovering(Limits),
    /// Requests are refused, for this reason.
    Unavailable(&'static str),
}

impl State {
    /// What a request must keep within, or why none is taken.
    pub fn limits(self) -> Result<Limits, &'static str> {
        match self {
            Self::Serving(limits) | Self::Recovering(limits) => Ok(limits),
            Self::Unavailable(cause) => Err(cause),
        }
    }
}

/// The engine's ends of an [`EngineHandle`].
pub struct Inbox {
    pub commands: mpsc::UnboundedReceiver<Command>,
    pub state: watch::Sender<State>,
}

pub struct EngineHandle {
    commands: mpsc::UnboundedSender<Command>,
    state: watch::Receiver<State>,
    next_id: AtomicU64,
    capacity: usize,
    places: Arc<Semaphore>,
}

impl EngineHandle {
    /// The engine holds at most `capacity` requests, running or waiting.
    pub fn new(capacity: usize) -> (Self, Inbox) {
        let (command_sender, commands) = mpsc::unbounded_channel();
        let (state, state_receiver) = watch::channel(State::Unavailable("the model is not ready"));
        let handle = Self {
            commands: command_sender,
            state: state_receiver,
            next_id: AtomicU64::new(0),
            capacity,
            places: Arc::new(Semaphore::new(capacity)),
        };
        (handle, Inbox { commands, state })
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    pub fn states(&self) -> watch::Receiver<State> {
        self.state.clone()
    }

    /// None if the engine has stopped.
    pub async fn ask<T>(&self, question: fn(oneshot::Sender<T>) -> Command) -> Option<T> {
        let (sender, answer) = oneshot::channel();
        self.commands.send(question(sender)).ok()?;
        answer.await.ok()
    }

    pub fn abort(&self, name: Option<String>) {
        let _ = self.commands.send(Command::Abort(name));
    }

    /// Takes all of a call's requests, each with its name, or none.
    pub fn submit(&self, requests: Vec<(String, Request)>) -> Result<Vec<Generation>, Refusal> {
        if requests.len() > self.capacity {
            return Err(Refusal::NeverFits(self.capacity));
        }
        let places = self.places.clone().try_acquire_many_owned(requests.len() as u32);
        let mut places = places.map_err(|_| Refusal::Full)?;
        let places = std::iter::from_fn(|| places.split(1));
        Ok(requests.into_iter().zip(places).map(|(one, place)| self.start(one, place)).collect())
    }

    fn start(&self, (name, request): (String, Request), place: OwnedSemaphorePermit) -> Generation {
        let id = RequestId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let (sender, updates) = mpsc::unbounded_channel();
        let client = Client { name, updates: sender, place };
        // If the engine is gone, so is `client`, and the generation reports that.
        let _ = self.commands.send(Command::Submit { id, request: request.into(), client });
        Generation { id, updates, commands: self.commands.clone(), finished: false }
    }
}

/// A request's updates, up to and including one with a finish. Dropping it cancels the request.
pub struct Generation {
    id: RequestId,
    updates: mpsc::UnboundedReceiver<Update>,
    commands: mpsc::UnboundedSender<Command>,
    finished: bool,
}

impl Stream for Generation {
    type Item = Update;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Update>> {
        if self.finished {
            return Poll::Ready(None);
        }
        let update = std::task::ready!(self.updates.poll_recv(context)).unwrap_or_else(|| Update {
            finish: Some(Finish::Unavailable(SHUTTING_DOWN.into())),
            ..Update::default()
        });
        self.finished = update.finish.is_some();
        Poll::Ready(Some(update))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.finished {
            let _ = self.commands.send(Command::Cancel(self.id));
        }
    }
}
