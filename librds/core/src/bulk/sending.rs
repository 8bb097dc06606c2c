//! The end of a bulk transfer that has the buffer.

use std::hash::{BuildHasher, Hasher, RandomState};
use std::sync::Arc;

use rds_proto::Transport;
use rds_proto::client::{Access, Extent, Terms};
use twox_hash::XxHash3_64;

use super::frame::{Announcement, Frame};
use super::side::{Conversation, Input, Side};
use super::{
    CHUNK_BYTES, PIECE_BYTES, SLICE_BYTES, STREAM_WINDOW_CHUNKS, WINDOW_CHUNKS, chunk_count,
    chunk_range, slot_start,
};
use crate::endpoint::Address;
use crate::error::{self, Result};
use crate::handle::Handle;
use crate::requests::Patience;
use crate::sys::{self, RegionMemory};
use crate::wait::Mode;

/// A transfer that has yet to be announced.
#[derive(Debug)]
pub struct BulkSender {
    conversation: Conversation,
    length: usize,
    /// None if the buffer is streamed.
    window: Option<RegionMemory>,
}

impl BulkSender {
    /// Prepares to send `length` bytes from `main`, the application's socket. The caller then sends the
    /// [announcement](BulkSender::announcement) there, and calls [`BulkSender::run`].
    pub fn open(main: Handle<'_>, length: usize, (host, _): Address) -> Result<Self> {
        let (side, id) = (Side::open(main)?, RandomState::new().hash_one(sys::now()));
        let conversation = Conversation::new(side, id, (host, 0), main.options().write_timeout());
        let (side, mut window) = (conversation.side.handle(), None);
        if length > 0 && side.binding().is_some_and(|it| it.transport == Transport::Rdma) {
            side.remote_memory().check_reach(host, false, Mode::Wait)?;
            let window_bytes = length.min(WINDOW_CHUNKS as usize * CHUNK_BYTES);
            window = Some(side.remote_memory().allocate(window_bytes, Patience::Endless)?);
        }
        Ok(Self { conversation, length, window })
    }

    /// What tells the receiver of the transfer.
    pub fn announcement(&self) -> Announcement {
        let port = self.conversation.side.handle().binding().map_or(0, |binding| binding.port);
        Announcement { id: self.conversation.id, port, length: self.length }
    }

    /// What can abort it.
    pub fn side(&self) -> Arc<Side> {
        Arc::clone(&self.conversation.side)
    }

    /// Returns once the receiver has all of `data`, which must have the announced length.
    pub fn run(mut self, data: &[u8]) -> Result<()> {
        assert_eq!(data.len(), self.length, "the buffer's length has changed");
        self.conversation.note_progress();
        let outcome = self.serve(data);
        self.conversation.conclude(outcome)
    }

    fn serve(&mut self, data: &[u8]) -> Result<()> {
        let (chunks, mut ready, mut done) = (chunk_count(data.len()), 0, 0);
        let (mut is_accepted, mut offer_serial) = (false, None);
        loop {
            match self.conversation.next(|_, _| Ok(()))? {
                Input::Frame(Frame::TooLong) => return Err(error::BULK_TOO_LONG),
                Input::Frame(Frame::Accept) if !is_accepted => {
                    is_accepted = true;
                    self.conversation.note_progress();
                    self.offer(&mut offer_serial)?;
                }
                Input::Frame(Frame::Stale) if is_accepted => self.offer(&mut offer_serial)?,
                Input::Frame(Frame::Done(count)) if count == chunks && ready == chunks => {
                    return Ok(());
                }
                Input::Frame(Frame::Done(count)) if done < count && count <= ready => {
                    done = count;
                    self.conversation.note_progress();
                }
                _ => {}
            }
            let ahead = if self.window.is_some() { WINDOW_CHUNKS } else { STREAM_WINDOW_CHUNKS };
            while is_accepted && ready < chunks.min(done + ahead) {
                self.hand_over(ready, data)?;
                ready += 1;
            }
        }
    }

    /// Puts the chunk with this `index` in the window, or streams it.
    fn hand_over(&self, index: u64, data: &[u8]) -> Result<()> {
        let range = chunk_range(index, data.len());
        let parts = |bytes| (0..).step_by(bytes).zip(data[range.clone()].chunks(bytes));
        let Some(window) = &self.window else {
            return parts(PIECE_BYTES).try_for_each(|(offset, piece)| {
                let (offset, checksum) =
                    ((range.start + offset) as u64, XxHash3_64::oneshot(piece));
                self.conversation.send_with(Frame::Piece { offset, checksum }, piece)
            });
        };
        let mut sum = XxHash3_64::new();
        for (offset, slice) in parts(SLICE_BYTES) {
            let start = slot_start(index, WINDOW_CHUNKS) + offset;
            window.span().slice(start, slice.len()).copy_from(slice);
            sum.write(slice);
        }
        self.conversation.send(Frame::Ready { index, checksum: sum.finish() })
    }

    /// Offers the window, in place of the offer with this `serial` number. A restart ends an offer.
    fn offer(&self, serial: &mut Option<u64>) -> Result<()> {
        let Some(region) = self.window.as_ref().map(RegionMemory::extent) else { return Ok(()) };
        let part = Extent { start: 0, length: region.length };
        let terms = Terms { region, part, access: Access::Read, once: false, atomics: false };
        let made = self.conversation.persist(|socket| {
            serial.map_or(Ok(()), |serial| socket.remote_memory().revoke(serial))?;
            socket.remote_memory().offer(terms, Patience::OfSend(Mode::Wait))
        })?;
        *serial = Some(made.serial);
        self.conversation.send(Frame::Offer(made.cookie))
    }
}
