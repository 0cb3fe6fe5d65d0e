//! The connection to the router.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use lockstep_common::files::read_text;
use lockstep_proto::cluster::cluster_client::ClusterClient;
use lockstep_proto::cluster::{MAX_MESSAGE_BYTES, PING_EVERY, TOKEN_KEY};
use serde::{Deserialize, Serialize};
use tonic::metadata::MetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Status};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Longer than the router's, since giving up on it costs this node its loaded weights.
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// One way to reach the router.
#[derive(Clone, Serialize, Deserialize)]
pub struct Route {
    pub address: SocketAddr,
    /// As the user named it, which is what its certificate must be for.
    pub host: String,
    /// Who signed that certificate. Without one, there is no TLS.
    pub authority: Option<PathBuf>,
}

impl Route {
    pub fn endpoint(&self) -> Result<Endpoint> {
        let Self { address, host, authority } = self;
        let endpoint = match authority {
            None => Endpoint::from_shared(format!("http://{address}"))?,
            Some(path) => {
                let authority = Certificate::from_pem(read_text(path)?);
                let tls = ClientTlsConfig::new().ca_certificate(authority).domain_name(host);
                Endpoint::from_shared(format!("https://{address}"))?
                    .tls_config(tls.timeout(CONNECT_TIMEOUT))
                    .context("cannot use --cluster-tls-ca")?
            }
        };
        let endpoint =
            endpoint.http2_keep_alive_interval(PING_EVERY).keep_alive_timeout(PING_TIMEOUT);
        Ok(endpoint.connect_timeout(CONNECT_TIMEOUT))
    }
}

pub async fn connect(endpoint: Endpoint) -> Result<ClusterClient<Channel>> {
    let channel = endpoint.connect().await?;
    Ok(ClusterClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

/// Whether a connection failed because the other end is not who it should be, or speaks no TLS.
pub fn is_mistrust(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|cause| cause.kind() == io::ErrorKind::InvalidData)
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
