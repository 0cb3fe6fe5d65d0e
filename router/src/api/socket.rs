//! The listening socket and its connections: room for thousands, and none kept for a dead client.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::serve::ListenerExt;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};

/// How long a client may take to send a body, or go without taking any of a reply.
pub const CLIENT_PATIENCE: Duration = Duration::from_secs(120);

pub async fn listen(host: &str, port: u16) -> Result<TcpListener> {
    // The usual soft limit is 1,024, and each connection is a file.
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")?;
    let listener = TcpListener::bind((host.trim_matches(['[', ']']), port)).await;
    let listener = listener.with_context(|| format!("cannot listen on {host}:{port}"))?;
    // The longest backlog that the system allows: a connection that overflows it waits a second.
    SockRef::from(&listener).listen(i32::MAX)?;
    Ok(listener)
}

/// Serves until `close`, and then until every reply has been written.
pub async fn serve(
    listener: TcpListener,
    routes: Router,
    close: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    tracing::info!("listening on http://{}", listener.local_addr()?);
    let listener = listener.tap_io(|connection| tune(connection));
    Ok(axum::serve(listener, routes).with_graceful_shutdown(close).await?)
}

pub fn tune(connection: &TcpStream) {
    // This fails only for a connection that has already ended.
    let _ = set_options(connection);
}

/// The kernel ends a connection whose client has vanished or stopped reading, as if it had left.
fn set_options(connection: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(connection);
    let probe_every = CLIENT_PATIENCE / 4;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(probe_every).with_interval(probe_every),
    )?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(CLIENT_PATIENCE))?;
    connection.set_nodelay(true)
}
