//! `--rdma`: the offer, READ, offer, WRITE cycle, with every byte checked.
//!
//! The driving end offers a buffer of data, which the listening end READs. It then offers an empty
//! buffer, into which the listening end WRITEs the data back. Each offer comes with a request: `R`
//! or `W`, and then the length as 4 little-endian bytes. The message that follows the transfer
//! repeats the request. If the transfer fails, the answer is a text that says why.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rds::{Access, Completion, Cookie, MAX_TRANSFER_BYTES, Region, Socket, Status, Transfer};
use rds_text::terminal::escape_controls;

use super::Flags;
use super::driver::{compare, receive};
use super::report::Stats;
use super::workload::Workload;
use crate::interrupt::Interrupt;
use crate::pipe::retry_interrupted;

/// Offers start anywhere in this many bytes, so that few are aligned.
const SKEW_BYTES: usize = 4096;
/// The most drivers whose data is held between their READ and their WRITE. When another comes, the
/// oldest is assumed to have gone.
const MAX_HELD: usize = 128;

/// Runs cycles on one socket until the count or `stop`.
pub fn drive(
    socket: &Socket,
    peer: SocketAddr,
    (workload, stats): (&Workload, &Mutex<Stats>),
    flags: &Flags,
    stop: &Interrupt,
) -> Result<()> {
    let room_bytes = workload.longest_bytes().max(1) + SKEW_BYTES;
    let (source, mut sink) =
        (socket.allocate_region(room_bytes)?, socket.allocate_region(room_bytes)?);
    let mut random = fastrand::Rng::new();
    for number in (0..flags.count.unwrap_or(u64::MAX)).take_while(|_| !stop.is_raised()) {
        let bytes = Some(workload.message(&mut random)).filter(|it| !it.is_empty()).unwrap_or(b"1");
        let [from, to] = [(); 2].map(|()| random.usize(..SKEW_BYTES));
        source.copy_in(from, bytes);
        let started = Instant::now();
        for (kind, region, start, access) in
            [(b'R', &source, from, Access::Read), (b'W', &sink, to, Access::Write)]
        {
            let offer = region.offer_once(start..start + bytes.len(), access)?;
            let request = [&[kind][..], &(bytes.len() as u32).to_le_bytes()].concat();
            retry_interrupted(|| socket.send_offer(&request, &offer, peer))?;
            let mut answer = [0; 256];
            let length = receive(socket, peer, &mut answer, number, flags.timeout)?;
            if answer[..length] != request {
                let why = String::from_utf8_lossy(&answer[..length]);
                bail!("cycle {number} failed at the peer: {}", escape_controls(&why));
            }
            offer.revoke()?;
        }
        let cycle = started.elapsed();
        let returned = sink.get_mut().context("the region is still in use")?;
        compare(number, bytes, &returned[to..to + bytes.len()])?;
        stats.lock().record(bytes.len(), cycle);
    }
    Ok(())
}

/// The listening end.
#[derive(Default)]
pub struct TransferServer {
    spare: Vec<Region>,
    /// What has been read from each driver and not yet written back, oldest first.
    held: VecDeque<(SocketAddr, Region)>,
    /// The transfers in progress, by token: the driver of each, and the region to reuse after it.
    in_progress: HashMap<u64, (SocketAddr, Option<Region>)>,
    last_token: u64,
}

impl TransferServer {
    /// Starts the transfer that a request asks for, or tells its sender why not.
    pub fn serve(
        &mut self,
        socket: &Socket,
        request: &[u8],
        offer: Cookie,
        from: SocketAddr,
    ) -> Result<()> {
        if let Err(error) = self.start(socket, request, offer, from) {
            retry_interrupted(|| socket.send_to(format!("{error:#}").as_bytes(), from))?;
        }
        Ok(())
    }

    fn start(
        &mut self,
        socket: &Socket,
        request: &[u8],
        offer: Cookie,
        from: SocketAddr,
    ) -> Result<()> {
        let &[kind @ (b'R' | b'W'), a, b, c, d] = request else { bail!("that is no request") };
        let range = ..u32::from_le_bytes([a, b, c, d]) as usize;
        let held = self.held.iter().position(|(driver, _)| *driver == from);
        ensure!(held.is_some() || kind == b'R', "nothing was read that could be written back");
        let index = held.or((self.held.len() == MAX_HELD).then_some(0));
        let reused = index.and_then(|index| self.held.remove(index)).map(|(_, region)| region);
        let region = match reused.or_else(|| self.spare.pop()) {
            Some(region) => region,
            None => socket.allocate_region(MAX_TRANSFER_BYTES)?,
        };
        self.last_token += 1;
        let transfer = if kind == b'R' { Transfer::read } else { Transfer::write };
        let transfer = transfer(&region, range, offer).token(self.last_token);
        retry_interrupted(|| socket.send_transfer(request, transfer.clone(), from))?;
        if kind == b'R' {
            self.held.push_back((from, region));
            self.in_progress.insert(self.last_token, (from, None));
        } else {
            self.in_progress.insert(self.last_token, (from, Some(region)));
        }
        Ok(())
    }

    /// Handles a transfer's completion, and tells its driver if it failed.
    pub fn complete(&mut self, socket: &Socket, completion: Completion) -> Result<()> {
        let (driver, region) =
            self.in_progress.remove(&completion.token).context("a stray completion")?;
        self.spare.extend(region);
        if completion.status != Status::Success {
            retry_interrupted(|| socket.send_to(completion.status.to_string().as_bytes(), driver))?;
        }
        Ok(())
    }
}
