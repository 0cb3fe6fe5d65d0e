//! How routes reach the engine, which runs the scheduler on a task of its own.

use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};

use futures::Stream;
use tokio::sync::{mpsc, watch};

use crate::request::{Finish, Limits, Request, Update};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RequestId(pub u64);

/// The channels need no bound of their own: a connection has a bounded number of requests, and a
/// request a bounded number of updates.
pub enum Command {
    Submit { id: RequestId, request: Request, updates: mpsc::UnboundedSender<Update> },
    Cancel(RequestId),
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
}

impl EngineHandle {
    pub fn new() -> (Self, Inbox) {
        let (command_sender, commands) = mpsc::unbounded_channel();
        let (state, state_receiver) = watch::channel(State::Unavailable("the model is not ready"));
        let handle =
            Self { commands: command_sender, state: state_receiver, next_id: AtomicU64::new(0) };
        (handle, Inbox { commands, state })
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    pub fn submit(&self, request: Request) -> Generation {
        let id = RequestId(self.next_id.fetch_add(1, Ordering::Relaxed));
        let (sender, updates) = mpsc::unbounded_channel();
        // If the engine is gone, so is `sender`, and the generation reports that.
        let _ = self.commands.send(Command::Submit { id, request, updates: sender });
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
            finish: Some(Finish::Unavailable("the server is shutting down".into())),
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
