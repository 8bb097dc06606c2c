//! `rdsctl stress`: requests and their echoes, with every byte checked.
//!
//! The listening end only echoes. So the other end's check covers both directions, and any program
//! that echoes datagrams can be the peer, on rdsd or on Linux's RDS. A message that brings an offer
//! is not echoed; see [`cycle`].

mod cycle;
mod driver;
mod report;
mod workload;

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use rds::{Event, MAX_MESSAGE_BYTES, Received, Socket};
use rds_text::terminal::escape_controls;

use crate::daemon::{Daemon, Peer, Route};
use crate::interrupt::{INTERRUPT_CHECK_INTERVAL, Interrupt};
use crate::ping::is_transient;
use crate::pipe::retry_interrupted;
use crate::{print, words};
use driver::Driver;
use report::{Report, Stats};
use workload::{Sizes, Workload};

/// The largest socket buffer that any user may ask for.
const BUFFER_BYTES: usize = 4 << 20;
const DEFAULT_TIME: Duration = Duration::from_secs(10);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Where `rdsctl stress --listen` runs [default: both ends here, on loopback]
    #[arg(value_name = "PEER:PORT", value_parser = Peer::with_port)]
    peer: Option<Peer>,

    /// Be the end that echoes, until Ctrl-C or --time
    #[arg(short, long, value_name = "ADDRESS:PORT", value_parser = Peer::with_port)]
    #[arg(conflicts_with_all = ["peer", "from", "size", "depth", "sockets", "count", "rdma"])]
    listen: Option<Peer>,

    /// The local address [default: the one that the route to the peer has]
    #[arg(short = 'I', long, value_name = "ADDRESS")]
    from: Option<Peer>,

    /// The size of each message, or a range such as 0-1M to mix them
    #[arg(short, long, value_name = "BYTES[-BYTES]", default_value = "1K")]
    size: Sizes,

    /// Requests in flight on each socket
    #[arg(short, long, value_name = "N", default_value_t = 16)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=4096))]
    depth: u16,

    /// Offer memory that the peer reads and then writes back, one cycle at a time on each socket
    #[arg(long, conflicts_with = "depth")]
    rdma: bool,

    /// Sockets, each with its own thread
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    sockets: u16,

    /// How long to run [default: 10s, unless --count is given]
    #[arg(short, long, value_name = "TIME", value_parser = words::positive_duration)]
    time: Option<Duration>,

    /// Stop after this many requests from each socket
    #[arg(short, short_alias = 'n', long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// Fail if no reply comes for this long
    #[arg(short = 'W', long, value_name = "TIME", default_value = "30s")]
    #[arg(value_parser = words::positive_duration)]
    timeout: Duration,

    /// The type of service
    #[arg(short = 'Q', long, value_name = "N", default_value_t = 0)]
    tos: u8,
}

pub fn run(daemon: &Daemon, flags: &Flags) -> Result<()> {
    let stop = Interrupt::catch()?;
    if let Some(at) = &flags.listen {
        let socket = open(daemon, &at.candidates(), flags)?;
        print(format!("Echoing at {}.\n", socket.local_addr()?))?;
        let deadline = flags.time.map(|time| Instant::now() + time);
        let echoed =
            echo(&socket, || stop.is_raised() || deadline.is_some_and(|at| Instant::now() >= at))?;
        return print(format!("Echoed {}.\n", words::counted(echoed, "message")));
    }
    if let Some(peer) = &flags.peer {
        return drive(daemon, daemon.route(peer, flags.from.as_ref())?, flags, &stop);
    }
    let own = match &flags.from {
        Some(from) => from.candidates(),
        None => vec![daemon.route(&"127.0.0.1".parse().map_err(anyhow::Error::msg)?, None)?.local],
    };
    let socket = open(daemon, &own, flags)?;
    let (remote, done) = (socket.local_addr()?, Interrupt::default());
    thread::scope(|scope| {
        let echoer = scope.spawn(|| echo(&socket, || done.is_raised()));
        let driven = drive(daemon, Route { local: remote, remote }, flags, &stop);
        done.raise();
        joined(echoer).and(driven)
    })
}

fn joined<T>(thread: thread::ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a thread panicked"))?
}

fn open(daemon: &Daemon, addresses: &[SocketAddr], flags: &Flags) -> Result<Socket> {
    let socket = daemon.bind(addresses)?;
    socket.set_tos(flags.tos)?;
    socket.set_send_buffer_size(BUFFER_BYTES)?;
    socket.set_recv_buffer_size(BUFFER_BYTES)?;
    socket.set_read_timeout(Some(INTERRUPT_CHECK_INTERVAL))?;
    socket.set_write_timeout(Some(flags.timeout))?;
    Ok(socket)
}

fn echo(socket: &Socket, finished: impl Fn() -> bool) -> Result<u64> {
    let (mut buffer, mut echoed) = (vec![0; MAX_MESSAGE_BYTES], 0);
    let mut transfers = cycle::TransferServer::default();
    while !finished() {
        match socket.recv_event(&mut buffer) {
            Ok(Event::Message(Received { length, source, offer, .. })) => {
                let message = &buffer[..length];
                match offer {
                    Some(offer) => transfers.serve(socket, message, offer, source),
                    None => retry_interrupted(|| socket.send_to(message, source))
                        .map(drop)
                        .map_err(Into::into),
                }
                .with_context(|| format!("cannot answer {source}"))?;
                echoed += 1;
            }
            Ok(Event::Completed(completion)) => transfers.complete(socket, completion)?,
            Ok(_) => {}
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(echoed)
}

/// Waits until the peer echoes. The caller keeps the returned socket open, because a new socket
/// could otherwise get the same port and receive a late echo.
fn wait_for_echo(daemon: &Daemon, route: Route, flags: &Flags, stop: &Interrupt) -> Result<Socket> {
    let socket = open(daemon, &[route.local], flags)?;
    let start = Instant::now();
    while start.elapsed() < flags.timeout && !stop.is_raised() {
        retry_interrupted(|| socket.send_to(&[], route.remote))?;
        match socket.recv(&mut []) {
            Ok(_) => return Ok(socket),
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(error.into()),
        }
    }
    socket.cancel(route.remote)?;
    match (route.remote, daemon.last_error_suffix(route)) {
        (to, why) if why.is_empty() => {
            bail!("no echo from {to}; run `rdsctl stress --listen {to}` there")
        }
        (to, why) => bail!("no echo from {to}{why}"),
    }
}

fn drive(daemon: &Daemon, mut route: Route, flags: &Flags, stop: &Interrupt) -> Result<()> {
    route.local.set_port(0);
    let probe = wait_for_echo(daemon, route, flags, stop)?;
    let sockets = (0..flags.sockets).map(|_| open(daemon, &[route.local], flags));
    let sockets = sockets.collect::<Result<Vec<_>>>()?;
    let socket_stats: Vec<Mutex<Stats>> = sockets.iter().map(|_| Mutex::default()).collect();
    let workload = Workload::new(flags.size);
    print(format!(
        "{} -> {} ({}): {}, {} in flight on each, {} of {}\n",
        route.local.ip(),
        route.remote,
        daemon.session(route).map_or(probe.transport(), |session| session.transport),
        words::counted(flags.sockets.into(), "socket"),
        if flags.rdma { 1 } else { flags.depth },
        if flags.rdma { "READs and WRITEs" } else { "messages" },
        flags.size,
    ))?;

    let mut report = Report::start()?;
    let end = flags
        .time
        .or(flags.count.is_none().then_some(DEFAULT_TIME))
        .map(|time| Instant::now() + time);
    let running = Mutex::new(sockets.len());
    thread::scope(|scope| {
        let start = |(socket, stats)| {
            let (workload, running) = (&workload, &running);
            scope.spawn(move || {
                let outcome = if flags.rdma {
                    cycle::drive(socket, route.remote, (workload, stats), flags, stop)
                } else {
                    Driver::new(socket, route.remote, workload, stats, flags).run(stop)
                };
                let mut running = running.lock();
                *running -= 1;
                if outcome.is_err() || *running == 0 {
                    stop.raise();
                }
                outcome
            })
        };
        let drivers: Vec<_> = sockets.iter().zip(&socket_stats).map(start).collect();
        let shown = show_progress(&mut report, &socket_stats, end, stop);
        stop.raise();
        let checked = drivers.into_iter().map(joined).fold(Ok(()), Result::and);
        checked
            .map_err(|error| {
                anyhow!("{error:#}{}", escape_controls(&daemon.last_error_suffix(route)))
            })
            .and(shown)
    })?;
    report.finish(&socket_stats)
}

fn show_progress(
    report: &mut Report,
    socket_stats: &[Mutex<Stats>],
    end: Option<Instant>,
    stop: &Interrupt,
) -> Result<()> {
    let mut next = Instant::now();
    loop {
        next += REPORT_INTERVAL;
        let last = end.filter(|&end| end <= next);
        if stop.sleep_until(last.unwrap_or(next)) {
            return Ok(());
        }
        report.line(socket_stats)?;
        if last.is_some() {
            return Ok(());
        }
    }
}
