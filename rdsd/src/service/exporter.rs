//! Prometheus metrics over HTTP.
//!
//! One thread asks for the status as any client would, so it shares nothing with the workers. What
//! scrapers can cost is bounded: connections, their time, and how often the status is taken.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rds_proto::admin::Status;
use rds_proto::metrics;

/// A new connection pushes out the oldest, so idle ones cannot keep a scraper away.
const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_BYTES: usize = 8192;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
const PAGE_LIFETIME: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Starts the thread. An address that cannot be bound yet is no reason to keep the daemon's clients
/// waiting, so the thread logs that and goes on trying.
pub fn serve_metrics(
    address: SocketAddr,
    status: impl Fn() -> io::Result<Status> + Send + 'static,
) -> io::Result<()> {
    let serve = move || {
        let mut exporter =
            Exporter { listener: bind(address), connections: VecDeque::new(), page: None };
        loop {
            if let Err(error) = exporter.turn(&status) {
                tracing::debug!("metrics: {error}");
                thread::sleep(RETRY_PAUSE);
            }
        }
    };
    thread::Builder::new().name("metrics".into()).spawn(serve).map(drop)
}

fn bind(address: SocketAddr) -> TcpListener {
    let mut complained = false;
    loop {
        match TcpListener::bind(address).and_then(|to| to.set_nonblocking(true).map(|()| to)) {
            Ok(listener) => {
                tracing::info!("serving metrics at http://{address}/metrics");
                return listener;
            }
            Err(error) if !std::mem::replace(&mut complained, true) => {
                tracing::error!("metrics.listen: cannot bind {address}, and will retry: {error}");
            }
            Err(_) => thread::sleep(RETRY_PAUSE),
        }
    }
}

struct Exporter {
    listener: TcpListener,
    connections: VecDeque<Connection>,
    page: Option<(Instant, Rc<str>)>,
}

struct Connection {
    stream: TcpStream,
    opened: Instant,
    request: Vec<u8>,
    /// The response, and the part of it that is still to be written.
    response: Option<(Rc<str>, std::ops::Range<usize>)>,
}

impl Exporter {
    fn turn(&mut self, status: &impl Fn() -> io::Result<Status>) -> io::Result<()> {
        self.wait()?;
        let page = &mut self.page;
        let mut current_page = || match page {
            Some((made, text)) if made.elapsed() < PAGE_LIFETIME => text.clone(),
            _ => {
                let text = match status() {
                    Ok(status) => response("200 OK", &metrics::render(&status)),
                    Err(error) => response("503 Service Unavailable", &format!("{error}\n")),
                };
                page.insert((Instant::now(), text)).1.clone()
            }
        };
        self.connections.retain_mut(|connection| {
            let unfinished = connection.advance(&mut current_page).is_err_and(|error| {
                matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
            });
            unfinished && connection.opened.elapsed() < CONNECTION_LIFETIME
        });
        let stream = match self.listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            accepted => accepted?.0,
        };
        stream.set_nonblocking(true)?;
        if self.connections.len() == MAX_CONNECTIONS {
            self.connections.pop_front();
        }
        let opened = Instant::now();
        self.connections.push_back(Connection { stream, opened, request: vec![], response: None });
        Ok(())
    }

    fn wait(&self) -> io::Result<()> {
        let mut sources = vec![PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)];
        sources.extend(self.connections.iter().map(|connection| {
            let wanted =
                connection.response.as_ref().map_or(PollFlags::POLLIN, |_| PollFlags::POLLOUT);
            PollFd::new(connection.stream.as_fd(), wanted)
        }));
        let millis_to_next_sweep = (!self.connections.is_empty()).then_some(1000u16);
        poll(&mut sources, PollTimeout::from(millis_to_next_sweep))?;
        Ok(())
    }
}

impl Connection {
    /// Succeeds once the whole response is written.
    fn advance(&mut self, page: &mut impl FnMut() -> Rc<str>) -> io::Result<()> {
        loop {
            match &mut self.response {
                Some((_, left)) if left.start == left.end => return Ok(()),
                Some((text, left)) => {
                    left.start += self.stream.write(&text.as_bytes()[left.clone()])?
                }
                None => {
                    let mut chunk = [0; 1024];
                    match self.stream.read(&mut chunk)? {
                        0 => return Err(ErrorKind::UnexpectedEof.into()),
                        length => self.request.extend(&chunk[..length]),
                    }
                    self.response = answer(&String::from_utf8_lossy(&self.request), page);
                }
            }
        }
    }
}

/// The response, once the request is whole.
fn answer(
    request: &str,
    page: &mut impl FnMut() -> Rc<str>,
) -> Option<(Rc<str>, std::ops::Range<usize>)> {
    let mut words = request.split([' ', '?']);
    let (method, path) = (words.next(), words.next());
    let text = match (method, path) {
        _ if request.len() > MAX_REQUEST_BYTES => response("431 Request Too Long", ""),
        _ if !request.contains("\n\r\n") && !request.contains("\n\n") => return None,
        (Some("GET" | "HEAD"), Some("/metrics")) => page(),
        (Some("GET" | "HEAD"), _) => response("404 Not Found", "The metrics are at /metrics.\n"),
        _ => response("501 Not Implemented", "Only GET and HEAD are served.\n"),
    };
    let length = if method == Some("HEAD") { text.find("\r\n\r\n")? + 4 } else { text.len() };
    Some((text, 0..length))
}

fn response(status: &str, body: &str) -> Rc<str> {
    let (kind, length) = (metrics::CONTENT_TYPE, body.len());
    format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\n\
         Connection: close\r\n\r\n{body}"
    )
    .into()
}
