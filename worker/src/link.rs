//! The connection to the router.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Result, anyhow};
use lockstep_proto::cluster::cluster_client::ClusterClient;
use lockstep_proto::cluster::{MAX_MESSAGE_BYTES, PING_EVERY, TOKEN_KEY};
use tonic::metadata::MetadataValue;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Longer than the router's, since giving up on it costs this node its loaded weights.
const PING_TIMEOUT: Duration = Duration::from_secs(20);

pub async fn connect(router: SocketAddr) -> Result<ClusterClient<Channel>> {
    let endpoint = Endpoint::from_shared(format!("http://{router}"))?;
    let endpoint = endpoint.http2_keep_alive_interval(PING_EVERY).keep_alive_timeout(PING_TIMEOUT);
    let channel = endpoint.connect_timeout(CONNECT_TIMEOUT).connect().await?;
    Ok(ClusterClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

pub fn with_token<T>(message: T, token: Option<&str>) -> Request<T> {
    let mut request = Request::new(message);
    if let Some(token) = token {
        request.metadata_mut().insert_bin(TOKEN_KEY, MetadataValue::from_bytes(token.as_bytes()));
    }
    request
}

/// The router's own words, without gRPC's trimmings.
pub fn words(status: Status) -> anyhow::Error {
    anyhow!(status.message().to_owned())
}

/// The address that this machine reaches the router from.
pub fn own_address(router: SocketAddr) -> Result<IpAddr> {
    let any: IpAddr =
        if router.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // Connecting a UDP socket picks a route and sends nothing.
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(router)?;
    Ok(socket.local_addr()?.ip())
}
