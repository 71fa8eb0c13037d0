//! Accepts connections, and bounds those that wait for their client.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::budget::{Budget, RETRY, Share};
use crate::stop::Stopper;

/// Connections that are idle, or whose request is still arriving. The queue bounds the others.
const MOST_WAITING: usize = 512;
const GRACE: Duration = Duration::from_millis(500);
const LONGEST_HEAD: usize = 64 << 10;
/// For a request's headers, from the connection's start or the last answer's end.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);

/// Every request carries its own as an extension.
pub struct Connection {
    pub client: SocketAddr,
    budget: Arc<Budget>,
    accepted: Instant,
    eviction: Arc<Notify>,
    share: Mutex<Option<Share>>,
}

/// While this lives, the connection waits for the server and is not evicted.
pub struct Answering(Arc<Connection>);

impl Connection {
    fn set_share(&self, share: Option<Share>) {
        *self.share.lock().unwrap_or_else(PoisonError::into_inner) = share;
    }

    /// Puts it last in the line for eviction.
    fn wait_for_client(&self) {
        self.set_share(Some(self.budget.share(1, self.accepted, self.eviction.clone())));
    }

    pub fn answering(self: Arc<Self>) -> Answering {
        self.set_share(None);
        Answering(self)
    }
}

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.wait_for_client();
    }
}

/// Returns after the stop, when the last connection has ended.
pub async fn serve(listener: TcpListener, router: Router, stopper: Stopper) {
    let budget = Budget::new(MOST_WAITING, GRACE);
    let mut tasks = JoinSet::new();
    loop {
        let (stream, client) = tokio::select! {
            accepted = accept(&listener, &budget) => accepted,
            () = stopper.stopped() => break,
        };
        while tasks.try_join_next().is_some() {}
        let connection = Connection {
            client,
            budget: budget.clone(),
            accepted: Instant::now(),
            eviction: Arc::default(),
            share: Mutex::default(),
        };
        connection.wait_for_client();
        tasks.spawn(serve_connection(stream, connection.into(), router.clone(), stopper.clone()));
    }
    drop(listener);
    while tasks.join_next().await.is_some() {}
}

async fn accept(listener: &TcpListener, budget: &Budget) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => {
                while !budget.make_room(1) {
                    tokio::time::sleep(RETRY).await;
                }
                return accepted;
            }
            Err(cause) if cause.kind() == std::io::ErrorKind::ConnectionAborted => {}
            // The limit on open files can be lower than ours.
            Err(_) if budget.evict_oldest() => tokio::task::yield_now().await,
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    }
}

async fn serve_connection(
    stream: TcpStream,
    connection: Arc<Connection>,
    router: Router,
    stopper: Stopper,
) {
    tune(&stream);
    let router = TowerToHyperService::new(router);
    let eviction = connection.eviction.clone();
    let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        connection.wait_for_client();
        request.extensions_mut().insert(connection.clone());
        router.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(LONGEST_HEAD);
    let mut exchange = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
    let finishing = async {
        // An error here is the client's, and only ends its connection.
        tokio::select! {
            biased;
            _ = exchange.as_mut() => return,
            () = stopper.stopped() => exchange.as_mut().graceful_shutdown(),
        }
        let _ = exchange.await;
    };
    tokio::select! {
        biased;
        () = eviction.notified() => {}
        () = finishing => {}
    }
}

/// Neither setting is needed for a right answer.
fn tune(stream: &TcpStream) {
    let _ = stream.set_nodelay(true);
    #[cfg(target_os = "linux")]
    let _ = rustix::net::sockopt::set_tcp_user_timeout(
        stream,
        crate::settings::CLIENT_TIMEOUT.as_millis() as u32,
    );
}
