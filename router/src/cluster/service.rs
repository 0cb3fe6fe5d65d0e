//! The gRPC service that workers and ranks call. It checks who they are and passes on what they say.

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use lockstep_common::VERSION;
use lockstep_common::settings::{Settings, TOKEN_VARIABLE};
use lockstep_proto::cluster::cluster_server::{Cluster, ClusterServer};
use lockstep_proto::cluster::rank_event::Event;
use lockstep_proto::cluster::{
    Assignment, MAX_MESSAGE_BYTES, NodeHello, RankEvent, RankOrder, TOKEN_KEY,
};
use subtle::ConstantTimeEq;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

/// The router's end of a stream to a worker or a rank.
pub type Outbox<T> = mpsc::UnboundedSender<Result<T, Status>>;

/// Says whether a caller may have its place.
pub type Verdict = oneshot::Sender<Result<(), Status>>;

pub enum News {
    Enrolled { node: usize, outbox: Outbox<Assignment>, verdict: Verdict },
    Attached { rank: usize, outbox: Outbox<RankOrder>, verdict: Verdict },
    Said { rank: usize, event: Event },
    NodeLeft { node: usize },
    RankLeft { rank: usize },
}

pub struct Service {
    pub settings: Arc<Settings>,
    pub token: Option<String>,
    pub news: mpsc::UnboundedSender<News>,
}

impl Service {
    pub fn into_server(self) -> ClusterServer<Self> {
        ClusterServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    fn authenticate<T>(&self, request: &Request<T>) -> Result<(), Status> {
        let Some(token) = &self.token else { return Ok(()) };
        let given = request.metadata().get_bin(TOKEN_KEY).and_then(|value| value.to_bytes().ok());
        match given.is_some_and(|given| given.ct_eq(token.as_bytes()).into()) {
            true => Ok(()),
            false => Err(Status::unauthenticated(format!("{TOKEN_VARIABLE} is missing or wrong"))),
        }
    }

    fn compare(&self, theirs: &HashMap<String, String>) -> Result<(), Status> {
        let ours = serde_json::to_value(&*self.settings).expect("settings are plain data");
        for (name, theirs) in theirs {
            let (flag, ours) = (name.replace('_', "-"), ours[name].to_string());
            if *theirs != ours {
                let cause = format!("--{flag} is {theirs} on this node, but {ours} on the router");
                return Err(Status::failed_precondition(cause));
            }
        }
        Ok(())
    }

    async fn ask(&self, news: impl FnOnce(Verdict) -> News) -> Result<(), Status> {
        let (verdict, answer) = oneshot::channel();
        let _ = self.news.send(news(verdict));
        answer.await.unwrap_or_else(|_| Err(Status::unavailable("the router is stopping")))
    }
}

#[tonic::async_trait]
impl Cluster for Service {
    type EnrollStream = BoxStream<'static, Result<Assignment, Status>>;
    type AttachStream = UnboundedReceiverStream<Result<RankOrder, Status>>;

    async fn enroll(
        &self,
        request: Request<NodeHello>,
    ) -> Result<Response<Self::EnrollStream>, Status> {
        self.authenticate(&request)?;
        let hello = request.into_inner();
        if hello.version != VERSION {
            let cause =
                format!("its version is {:?}, but the router's is {VERSION:?}", hello.version);
            return Err(Status::failed_precondition(cause));
        }
        self.compare(&hello.settings)?;
        let (node, (outbox, orders)) = (hello.node_rank as usize, mpsc::unbounded_channel());
        self.ask(|verdict| News::Enrolled { node, outbox: outbox.clone(), verdict }).await?;
        let news = self.news.clone();
        tokio::spawn(async move {
            outbox.closed().await;
            news.send(News::NodeLeft { node })
        });
        Ok(Response::new(UnboundedReceiverStream::new(orders).boxed()))
    }

    async fn attach(
        &self,
        request: Request<Streaming<RankEvent>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        self.authenticate(&request)?;
        let mut events = request.into_inner();
        let Some(RankEvent { event: Some(Event::Hello(hello)) }) = events.message().await? else {
            return Err(Status::invalid_argument("a rank must say hello first"));
        };
        let (rank, (outbox, orders)) = (hello.rank as usize, mpsc::unbounded_channel());
        self.ask(|verdict| News::Attached { rank, outbox, verdict }).await?;
        let news = self.news.clone();
        tokio::spawn(async move {
            while let Ok(Some(RankEvent { event: Some(event) })) = events.message().await {
                let _ = news.send(News::Said { rank, event });
            }
            news.send(News::RankLeft { rank })
        });
        Ok(Response::new(UnboundedReceiverStream::new(orders)))
    }
}
