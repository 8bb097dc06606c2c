//! Prometheus metrics over HTTP.
//!
//! One thread asks for the status as any client would, so it shares nothing with the workers. Three
//! limits bound what scrapers can cost: the number of connections, how long each may last, and how
//! often the status is taken.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rds_proto::admin::Status;
use rds_text::metrics;

/// A new connection pushes out the oldest, so idle ones cannot keep a scraper away.
const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_BYTES: usize = 8192;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
const PAGE_LIFETIME: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Starts the thread. If the address cannot be bound yet, the thread logs that and keeps trying,
/// so that the daemon's clients do not have to wait for it.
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
    let mut logged = false;
    loop {
        match TcpListener::bind(address).and_then(|to| to.set_nonblocking(true).map(|()| to)) {
            Ok(listener) => {
                tracing::info!("serving metrics at http://{address}/metrics");
                return listener;
            }
            Err(error) if !std::mem::replace(&mut logged, true) => {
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
    response: Option<(Rc<str>, Range<usize>)>,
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
                    self.response = answer(&self.request, page);
                }
            }
        }
    }
}

/// The response and the range of it to send, or `None` while the request is incomplete.
fn answer(bytes: &[u8], page: &mut impl FnMut() -> Rc<str>) -> Option<(Rc<str>, Range<usize>)> {
    let lines = bytes.iter().filter(|&&byte| byte == b'\n').count();
    let mut headers = vec![httparse::EMPTY_HEADER; lines];
    let mut request = httparse::Request::new(&mut headers);
    // No header affects the response, so a malformed one is no reason to refuse.
    let parsed = httparse::ParserConfig::default()
        .ignore_invalid_headers_in_requests(true)
        .parse_request(&mut request, bytes);
    let path = request.path.and_then(|target| target.split('?').next());
    let text = match (parsed, request.method, path) {
        _ if bytes.len() > MAX_REQUEST_BYTES => response("431 Request Too Long", ""),
        (Err(error), ..) => response("400 Bad Request", &format!("{error}\n")),
        (Ok(httparse::Status::Partial), ..) => return None,
        (_, Some("GET" | "HEAD"), Some("/metrics")) => page(),
        (_, Some("GET" | "HEAD"), _) => response("404 Not Found", "The metrics are at /metrics.\n"),
        _ => response("501 Not Implemented", "Only GET and HEAD are served.\n"),
    };
    let is_head = request.method == Some("HEAD");
    let length = if is_head { text.find("\r\n\r\n")? + 4 } else { text.len() };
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

#[cfg(test)]
mod tests {
    use super::*;

    fn status_of(request: &str) -> Option<String> {
        let (text, _) = answer(request.as_bytes(), &mut || response("200 OK", ""))?;
        text.split(' ').nth(1).map(String::from)
    }

    #[test]
    fn a_request_is_answered_only_when_it_is_whole() {
        let request = "GET /metrics?a=b HTTP/1.1\r\nHost: a\r\n\r\n";
        assert!((0..request.len()).all(|length| status_of(&request[..length]).is_none()));
        assert_eq!(status_of(request).unwrap(), "200");
    }

    #[test]
    fn odd_requests_get_the_right_status() {
        let with_headers = |count| format!("GET /metrics HTTP/1.1\n{}\n", "a:\n".repeat(count));
        let cases = [
            ("GET /metrics HTTP/1.0\n\n".into(), "200"),
            ("GET /metrics HTTP/1.1\r\nno colon\r\n\r\n".into(), "200"),
            (with_headers(2000), "200"),
            (with_headers(3000), "431"),
            ("GET /metrics SPDY\r\n\r\n".into(), "400"),
        ];
        for (request, status) in cases {
            assert_eq!(status_of(&request).unwrap(), status, "{request:.40}");
        }
    }
}
