//! Accepts connections, and limits their count and idle time.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use sluice_core::sys::os;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::connections::{Connection, EvictionQueue};

const MAX_CONNECTIONS: u64 = 2048;
/// File descriptors reserved for the store and the inbox.
const RESERVED_FILES: u64 = 128;
/// Also closes a connection that is idle between requests.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 64 * 1024;
const RETRY_DELAY: Duration = Duration::from_millis(50);
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

pub fn bind_socket(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Windows, this option would allow another program to take over the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    let listener = socket.listen(1024)?;
    let address = listener.local_addr()?;
    Ok((listener, address))
}

/// Raises the process's limit on open files, and returns the number of connections that it allows.
pub fn raise_connection_limit() -> usize {
    let file_limit = os::raise_open_file_limit(MAX_CONNECTIONS + RESERVED_FILES);
    file_limit.saturating_sub(RESERVED_FILES).max(file_limit / 2).min(MAX_CONNECTIONS) as usize
}

/// Dropping the future closes every connection.
pub async fn accept_connections(listener: TcpListener, router: Router, connection_limit: usize) -> Infallible {
    let (mut tasks, mut eviction_queue) = (JoinSet::new(), EvictionQueue::default());
    loop {
        if tasks.len() > connection_limit {
            if tasks.try_join_next().is_none() {
                eviction_queue.evict_one();
                let _ = timeout(RETRY_DELAY, tasks.join_next()).await;
            }
            continue;
        }
        tokio::select! {
            Some(_) = tasks.join_next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    let connection = Connection::default();
                    let task = tasks.spawn(handle_connection(stream, router.clone(), connection.clone()));
                    eviction_queue.insert(connection, task, tasks.len());
                }
                Err(error) => {
                    tracing::debug!("failed to accept a connection: {error}");
                    sleep(RETRY_DELAY).await;
                }
            },
        }
    }
}

async fn handle_connection(mut stream: TcpStream, router: Router, connection: Connection) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(connection.clone());
        router.call(request)
    });
    let _ = stream.set_nodelay(true);
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_READ_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .writev(false)
        // Clients such as `nc` close their write half as soon as they have sent the request.
        .half_close(true)
        .serve_connection(TokioIo::new(&mut stream), service)
        .await;
    // Closing with an unread body would reset the connection, and the client would not receive the rejection.
    let _ = stream.shutdown().await;
    let _ = timeout(LINGER_TIMEOUT, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}
