//! The rate of 1 MiB WRITEs and READs on regions, to stand beside `ib_write_bw` and `ib_read_bw`,
//! and that of a bulk transfer, to stand beside those READs.
//!
//! ```text
//! rds-transfer-rate serve LOCAL_IP PEER_IP
//! rds-transfer-rate run   LOCAL_IP PEER_IP SECONDS
//! ```

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rds::{Access, MAX_TRANSFER_BYTES, Socket, Status, Transfer};
use rds_tests::bulk::{is_pattern, pattern};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const SERVER_PORT: u16 = 4700;
/// As perftest is given.
const DEPTH: u64 = 8;
const MAX_BULK_MEBIBYTES: usize = 1024;
/// On a slow link a bulk transfer is smaller, so that it takes about this many times as long as the READs.
const BULK_TIME_FACTOR: u32 = 5;

fn serve(socket: &Socket) -> Result {
    let region = socket.allocate_region(MAX_TRANSFER_BYTES)?;
    let offer = region.offer(.., Access::ReadWrite)?;
    let (_, client) = socket.recv_from(&mut [])?;
    socket.send_offer(&[], &offer, client)?;
    let mut length = [0; 8];
    socket.recv(&mut length)?;
    let data = pattern(usize::from_le_bytes(length));
    socket.send_to(&[], client)?;
    Ok(socket.send_bulk(&data, client)?)
}

/// Keeps [`DEPTH`] transfers under way for `time`, and gives how many ended in a second.
fn rate(
    socket: &Socket,
    transfer: &Transfer<'_>,
    server: SocketAddr,
    time: Duration,
) -> Result<f64> {
    let (start, mut started, mut ended) = (Instant::now(), 0, 0);
    loop {
        while started < ended + DEPTH && start.elapsed() < time {
            socket.send_transfer(&[], transfer.clone().silent(), server)?;
            started += 1;
        }
        if ended == started {
            return Ok(ended as f64 / start.elapsed().as_secs_f64());
        }
        match socket.recv_completion()?.status {
            Status::Success => ended += 1,
            failure => return Err(failure.into()),
        }
    }
}

fn run(socket: &Socket, server: SocketAddr, time: Duration) -> Result {
    let mut sent = vec![0; MAX_TRANSFER_BYTES];
    fastrand::fill(&mut sent);
    let (source, mut sink) =
        (socket.allocate_region(sent.len())?, socket.allocate_region(sent.len())?);
    source.copy_in(0, &sent);
    socket.send_to(&[], server)?;
    let offer = socket.recv_vectored(&mut [])?.offer.ok_or("no offer")?;
    let writes = rate(socket, &Transfer::write(&source, .., offer), server, time)?;
    let reads = rate(socket, &Transfer::read(&sink, .., offer), server, time)?;
    assert!(sink.get_mut() == Some(&mut sent), "what was read is not what was written");
    let bulk_seconds = (BULK_TIME_FACTOR * time).as_secs_f64();
    let mebibytes = ((reads * bulk_seconds) as usize).clamp(1, MAX_BULK_MEBIBYTES);
    let bulk = bulk_rate(socket, server, mebibytes)?;
    println!("writes_per_s={writes:.2} reads_per_s={reads:.2} bulk_mib_per_s={bulk:.2}");
    Ok(())
}

/// Has the server send one buffer, and gives the MiB in a second, with all that a transfer sets up.
fn bulk_rate(socket: &Socket, server: SocketAddr, mebibytes: usize) -> Result<f64> {
    // Not zeros, so that its pages are there already.
    let mut buffer = vec![1; mebibytes << 20];
    socket.send_to(&buffer.len().to_le_bytes(), server)?;
    socket.recv(&mut [])?;
    let start = Instant::now();
    socket.recv_bulk(&mut buffer)?;
    let rate = mebibytes as f64 / start.elapsed().as_secs_f64();
    assert!(is_pattern(&buffer), "what arrived is not what was sent");
    Ok(rate)
}

fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [role, local, peer, rest @ ..] = arguments.as_slice() else {
        return Err("usage: rds-transfer-rate serve|run LOCAL_IP PEER_IP [SECONDS]".into());
    };
    let (local, peer): (IpAddr, IpAddr) = (local.parse()?, peer.parse()?);
    if role == "serve" {
        return serve(&Socket::bind((local, SERVER_PORT))?);
    }
    let time = Duration::from_secs_f64(rest.first().map_or(Ok(1.0), |text| text.parse())?);
    run(&Socket::bind((local, 0))?, (peer, SERVER_PORT).into(), time)
}
