//! The end of a bulk transfer that fetches the buffer.

use std::collections::VecDeque;
use std::hash::Hasher;
use std::sync::Arc;

use rds_proto::Host;
use rds_proto::client::{Completion, Cookie, Direction, Extent, Notify, Status, Transfer};
use rds_proto::memory::View;
use twox_hash::XxHash3_64;

use super::frame::{Announcement, Frame};
use super::side::{Conversation, Input, Side};
use super::{CHUNK_BYTES, READS, SLICE_BYTES, WINDOW_CHUNKS, chunk_count, chunk_range, slot_start};
use crate::error::{self, Result};
use crate::handle::Handle;
use crate::requests::Patience;
use crate::send::{Reach, Submission};
use crate::sys::RegionMemory;
use crate::wait::Mode;

/// A transfer that has been announced.
#[derive(Debug)]
pub struct BulkReceiver {
    conversation: Conversation,
    length: usize,
}

/// How far the chunks have come.
#[derive(Default)]
struct Fetch {
    cookie: Option<Cookie>,
    /// How many are in the buffer.
    done: u64,
    /// Those of the chunks that follow, as far as they are ready.
    checksums: VecDeque<u64>,
    /// How many of those are being read.
    reading: u64,
    /// Once a READ has failed, and until those behind it have ended: how.
    failure: Option<Status>,
}

impl BulkReceiver {
    /// Prepares to take what `sender` has announced to `main`, the application's socket.
    pub fn open(main: Handle<'_>, announcement: Announcement, sender: Host) -> Result<Self> {
        let Announcement { id, port, length } = announcement;
        let timeout = main.options().read_timeout();
        Ok(Self {
            conversation: Conversation::new(Side::open(main)?, id, (sender, port), timeout),
            length,
        })
    }

    /// What can abort it.
    pub fn side(&self) -> Arc<Side> {
        Arc::clone(&self.conversation.side)
    }

    /// Fills the start of `buffer`, and says how much. If it is too short, the sender fails too.
    pub fn run(mut self, buffer: &mut [u8]) -> Result<usize> {
        let Some(buffer) = buffer.get_mut(..self.length) else {
            return self.conversation.send(Frame::TooLong).and(Err(error::BULK_TOO_LONG));
        };
        let outcome = self.fetch(buffer);
        self.conversation.conclude(outcome).map(|()| self.length)
    }

    fn fetch(&mut self, buffer: &mut [u8]) -> Result<()> {
        if buffer.is_empty() {
            return self.conversation.send(Frame::Done(0));
        }
        self.conversation.send(Frame::Accept)?;
        if let Some(cookie) = self.take_stream(buffer)? {
            self.read_all(cookie, buffer)?;
        }
        self.conversation.flush();
        Ok(())
    }

    /// Fills `buffer` with what is streamed, unless the sender makes an offer instead.
    fn take_stream(&mut self, buffer: &mut [u8]) -> Result<Option<Cookie>> {
        let (mut filled, mut done) = (0, 0);
        while filled < buffer.len() {
            let input = self.conversation.next(|frame, bytes| {
                let Frame::Piece { offset, checksum } = frame else { return Ok(()) };
                let piece = buffer[filled..].get_mut(..bytes.len()).ok_or(error::BULK_DAMAGED)?;
                let is_sound = offset == filled as u64 && copy_and_sum(bytes, piece) == checksum;
                filled += piece.len();
                is_sound.then_some(()).ok_or(error::BULK_DAMAGED)
            })?;
            if let Input::Frame(Frame::Offer(cookie)) = input {
                return Ok(Some(cookie));
            }
            if done < chunk_count(filled) && filled == chunk_range(done, buffer.len()).end {
                done += 1;
                self.conversation.note_progress();
                self.conversation.send(Frame::Done(done))?;
            }
        }
        Ok(None)
    }

    fn read_all(&mut self, cookie: Cookie, buffer: &mut [u8]) -> Result<()> {
        let landing_bytes = buffer.len().min(READS as usize * CHUNK_BYTES);
        let remote = self.conversation.side.handle().remote_memory();
        let landing = remote.allocate(landing_bytes, Patience::Endless)?;
        let mut fetch = Fetch { cookie: Some(cookie), ..Fetch::default() };
        let chunks = chunk_count(buffer.len());
        while fetch.done < chunks {
            let ready = fetch.done + fetch.checksums.len() as u64;
            match self.conversation.next(|_, _| Ok(()))? {
                Input::Frame(Frame::Offer(cookie)) => fetch.cookie = Some(cookie),
                Input::Frame(Frame::Ready { index, checksum })
                    if index == ready && index < chunks.min(fetch.done + WINDOW_CHUNKS) =>
                {
                    fetch.checksums.push_back(checksum);
                }
                Input::Completion(completion) => {
                    self.take(completion, &mut fetch, &landing, buffer)?
                }
                Input::Frame(_) => {}
            }
            while let Some(cookie) = fetch.cookie.filter(|_| fetch.failure.is_none())
                && fetch.reading < READS.min(fetch.checksums.len() as u64)
            {
                self.read(fetch.done + fetch.reading, cookie, &landing)?;
                fetch.reading += 1;
            }
        }
        Ok(())
    }

    fn read(&self, index: u64, cookie: Cookie, landing: &RegionMemory) -> Result<()> {
        let length = chunk_range(index, self.length).len() as u32;
        let transfer = Transfer {
            direction: Direction::Read,
            region: landing.extent(),
            part: Extent { start: slot_start(index, READS) as u32, length },
            key: cookie.key(),
            address: u64::from(cookie.address()) + slot_start(index, WINDOW_CHUNKS) as u64,
            silent: true,
            atomic: None,
        };
        let submission =
            Submission { transfer: Some(transfer), token: index, notify: Notify::Always };
        let (to, attached) = (Some(self.conversation.other), (None, Some(submission)));
        // The other end has made an offer, so it has remote memory.
        let send = |it: Handle<'_>| {
            it.sender().send_reaching(0, to, Reach::Known, Mode::Wait, attached, |_, _| {})
        };
        self.conversation.persist(send).map(drop)
    }

    /// Takes a chunk that has been read. After a failure, it and those behind it are read again.
    fn take(
        &mut self,
        Completion { token, status, .. }: Completion,
        fetch: &mut Fetch,
        landing: &RegionMemory,
        buffer: &mut [u8],
    ) -> Result<()> {
        fetch.reading -= 1;
        if fetch.failure.is_none() {
            fetch.failure = match status {
                // A later one may end first, if it fails.
                Status::Success if token == fetch.done => {
                    let chunk = &mut buffer[chunk_range(token, self.length)];
                    let slot = landing.span().slice(slot_start(token, READS), chunk.len());
                    let sum = copy_and_sum(slot.view(), chunk);
                    // The key may have passed to another offer.
                    (fetch.checksums.front() != Some(&sum)).then_some(Status::RemoteError)
                }
                failure => Some(failure),
            };
        }
        match fetch.failure {
            None => {
                fetch.checksums.pop_front();
                fetch.done += 1;
                self.conversation.note_progress();
                self.conversation.send(Frame::Done(fetch.done))
            }
            Some(_) if fetch.reading > 0 => Ok(()),
            Some(failure) => {
                fetch.failure = None;
                if failure == Status::RemoteError {
                    fetch.cookie = None;
                    self.conversation.send(Frame::Stale)?;
                }
                self.conversation.pause()
            }
        }
    }
}

/// Fills `target` from `source`, which is as long, and gives the checksum of what it then holds.
fn copy_and_sum(source: View<'_>, target: &mut [u8]) -> u64 {
    let mut sum = XxHash3_64::new();
    for (offset, slice) in (0..).step_by(SLICE_BYTES).zip(target.chunks_mut(SLICE_BYTES)) {
        source.slice(offset, slice.len()).copy_to(slice);
        sum.write(slice);
    }
    sum.finish()
}
