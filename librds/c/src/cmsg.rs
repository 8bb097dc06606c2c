//! Control messages: those that `sendmsg` is given and those that `recvmsg` fills in.

use std::ffi::c_void;

use libc::{EINVAL, c_int, cmsghdr};

use crate::errno::{Errno, Result};
use crate::user;

const HEADER_BYTES: usize = size_of::<cmsghdr>();
const WORD_BYTES: usize = size_of::<usize>();

/// One control message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cmsg<'a> {
    pub level: c_int,
    pub kind: c_int,
    pub data: &'a [u8],
}

/// The messages of a control buffer. A malformed one gives `EINVAL` and ends the list.
pub fn parse(mut buffer: &[u8]) -> impl Iterator<Item = Result<Cmsg<'_>>> {
    std::iter::from_fn(move || {
        let rest = std::mem::take(&mut buffer);
        let (length, fields) = rest.split_first_chunk()?;
        let (level, fields) = fields.split_first_chunk()?;
        let (kind, _) = fields.split_first_chunk()?;
        let length = usize::from_ne_bytes(*length);
        let Some(data) = rest.get(HEADER_BYTES..length) else { return Some(Err(Errno(EINVAL))) };
        buffer = rest.get(length.next_multiple_of(WORD_BYTES)..).unwrap_or_default();
        let (level, kind) = (c_int::from_ne_bytes(*level), c_int::from_ne_bytes(*kind));
        Some(Ok(Cmsg { level, kind, data }))
    })
}

/// The control buffer of a receive, being filled.
pub struct CmsgWriter {
    start: *mut c_void,
    room_bytes: usize,
    pub used_bytes: usize,
    /// `MSG_CTRUNC`.
    pub truncated: bool,
}

impl CmsgWriter {
    /// # Safety
    ///
    /// `start` must be null or have `room_bytes` writable bytes for as long as the writer is used.
    pub unsafe fn new(start: *mut c_void, room_bytes: usize) -> Self {
        let room_bytes = if start.is_null() { 0 } else { room_bytes };
        Self { start, room_bytes, used_bytes: 0, truncated: false }
    }

    /// Whether a message with `data_bytes` fits whole.
    pub fn has_room(&self, data_bytes: usize) -> bool {
        self.room_bytes - self.used_bytes >= HEADER_BYTES + data_bytes
    }

    /// Adds a message, cut short if it does not fit.
    pub fn put(&mut self, level: c_int, kind: c_int, data: &[u8]) -> Result<()> {
        let left = self.room_bytes - self.used_bytes;
        let length = left.min(HEADER_BYTES + data.len());
        self.truncated |= length < HEADER_BYTES + data.len();
        if length < HEADER_BYTES {
            return Ok(());
        }
        let place = self.start.wrapping_byte_add(self.used_bytes);
        // SAFETY: the `length` bytes at `place` lie in the room that `new` was promised.
        unsafe {
            user::write(place.cast(), length)?;
            user::write(place.byte_add(WORD_BYTES).cast(), [level, kind])?;
            user::write_bytes(place.byte_add(HEADER_BYTES), &data[..length - HEADER_BYTES])?;
        }
        self.used_bytes += left.min(length.next_multiple_of(WORD_BYTES));
        Ok(())
    }
}
