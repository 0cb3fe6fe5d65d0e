//! The gRPC service that workers and ranks call. It checks their token and passes on what they say.

use std::sync::atomic::{AtomicU64, Ordering};

use lockstep_common::VERSION;
use lockstep_common::settings::TOKEN_VARIABLE;
use lockstep_proto::cluster::cluster_server::{Cluster, ClusterServer};
use lockstep_proto::cluster::rank_event::Event;
use lockstep_proto::cluster::{
    Configure, MAX_MESSAGE_BYTES, NodeHello, NodeOrder, RankEvent, RankHello, RankOrder, TOKEN_KEY,
    Version,
};
use subtle::ConstantTimeEq;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

type Orders<T> = UnboundedReceiverStream<Result<T, Status>>;

/// The router's end of one stream. Its id tells a caller from a predecessor in the same place.
pub struct Link<T> {
    pub id: u64,
    sender: mpsc::UnboundedSender<Result<T, Status>>,
}

impl<T> Link<T> {
    fn new() -> (Self, Orders<T>) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (sender, orders) = mpsc::unbounded_channel();
        (Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), sender }, orders.into())
    }

    /// A caller that has gone is reported as [`News`].
    pub fn send(&self, order: T) {
        let _ = self.sender.send(Ok(order));
    }

    pub fn end(&self, status: Status) {
        let _ = self.sender.send(Err(status));
    }

    pub async fn closed(&self) {
        self.sender.closed().await;
    }
}

pub enum News {
    Enrolled(NodeHello, Link<NodeOrder>),
    NodeLeft {
        link: u64,
    },
    Attached(RankHello, Link<RankOrder>),
    /// No event means that the rank has left.
    FromRank {
        rank: usize,
        link: u64,
        event: Option<Event>,
    },
}

pub struct Service {
    pub configure: Configure,
    pub token: Option<String>,
    pub news: mpsc::UnboundedSender<News>,
}

impl Service {
    pub fn into_server(self) -> ClusterServer<Self> {
        ClusterServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    fn authenticate<T>(&self, request: Request<T>) -> Result<T, Status> {
        let given = request.metadata().get_bin(TOKEN_KEY).and_then(|value| value.to_bytes().ok());
        let matches =
            |token: &String| given.is_some_and(|given| given.ct_eq(token.as_bytes()).into());
        match self.token.as_ref().is_none_or(matches) {
            true => Ok(request.into_inner()),
            false => Err(Status::unauthenticated(format!("{TOKEN_VARIABLE} is missing or wrong"))),
        }
    }
}

fn check_version(version: &str) -> Result<(), Status> {
    if version == VERSION {
        return Ok(());
    }
    let cause = format!("the worker's version is {version:?}, but the router's is {VERSION:?}");
    tracing::warn!("refused a worker: {cause}");
    Err(Status::failed_precondition(cause))
}

#[tonic::async_trait]
impl Cluster for Service {
    type EnrollStream = Orders<NodeOrder>;
    type AttachStream = Orders<RankOrder>;

    async fn describe(&self, request: Request<Version>) -> Result<Response<Configure>, Status> {
        check_version(&self.authenticate(request)?.version)?;
        Ok(Response::new(self.configure.clone()))
    }

    async fn enroll(
        &self,
        request: Request<NodeHello>,
    ) -> Result<Response<Self::EnrollStream>, Status> {
        let hello = self.authenticate(request)?;
        check_version(&hello.version)?;
        let (link, orders) = Link::new();
        let (id, sender, news) = (link.id, link.sender.clone(), self.news.clone());
        let _ = news.send(News::Enrolled(hello, link));
        tokio::spawn(async move {
            sender.closed().await;
            news.send(News::NodeLeft { link: id })
        });
        Ok(Response::new(orders))
    }

    async fn attach(
        &self,
        request: Request<Streaming<RankEvent>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let mut events = self.authenticate(request)?;
        let Some(RankEvent { event: Some(Event::Hello(hello)) }) = events.message().await? else {
            return Err(Status::invalid_argument("a rank must say hello first"));
        };
        let (link, orders) = Link::new();
        let (rank, id, news) = (hello.rank as usize, link.id, self.news.clone());
        let _ = news.send(News::Attached(hello, link));
        tokio::spawn(async move {
            while let Ok(Some(RankEvent { event: event @ Some(_) })) = events.message().await {
                let _ = news.send(News::FromRank { rank, link: id, event });
            }
            news.send(News::FromRank { rank, link: id, event: None })
        });
        Ok(Response::new(orders))
    }
}
