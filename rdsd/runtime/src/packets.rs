//! Reads a client's packets with care for the descriptors that they may carry, and answers them.
//!
//! Removing a packet closes its descriptors on the calling thread, which may block. Peeking does not.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rds_proto::client::{Answer, Refusal};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, RecvMsg, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, recvmsg, sockopt,
};

/// A connection with more than this left in it is emptied elsewhere.
const MAX_LEFTOVER_PACKETS: usize = 32;

/// The packet at the head of a connection. The end of the connection looks like an empty one.
pub struct Peeked {
    pub bytes: usize,
    pub has_descriptors: bool,
}

fn receive(
    connection: BorrowedFd<'_>,
    buffer: &mut [u8],
    control: &mut RecvAncillaryBuffer<'_>,
    flags: RecvFlags,
) -> io::Result<RecvMsg> {
    let flags = flags | RecvFlags::DONTWAIT | RecvFlags::TRUNC | RecvFlags::CMSG_CLOEXEC;
    let mut receive = || recvmsg(connection, &mut [IoSliceMut::new(buffer)], control, flags);
    // The kernel reports a reset once, before it gives the queued packets.
    Ok(receive().or_else(|errno| if errno == Errno::CONNRESET { receive() } else { Err(errno) })?)
}

fn is_control_cut(message: &RecvMsg) -> bool {
    message.flags.contains(ReturnFlags::CTRUNC)
}

/// Copies the start of the next packet to `buffer`, and leaves it queued.
pub fn peek(connection: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<Peeked> {
    let message = receive(connection, buffer, &mut Default::default(), RecvFlags::PEEK)?;
    Ok(Peeked { bytes: message.bytes, has_descriptors: is_control_cut(&message) })
}

/// Copies of the next packet's first few descriptors, and whether those are all that it has.
pub fn peek_descriptors(connection: BorrowedFd<'_>) -> io::Result<(Vec<OwnedFd>, bool)> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let message = receive(connection, &mut [], &mut control, RecvFlags::PEEK)?;
    let mut copies = Vec::new();
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = part {
            copies.extend(descriptors);
        }
    }
    Ok((copies, !is_control_cut(&message)))
}

/// Removes the next packet. The caller must hold a copy of each descriptor that it carries.
pub fn skip(connection: BorrowedFd<'_>) {
    let _ = receive(connection, &mut [], &mut Default::default(), RecvFlags::empty());
}

/// Whether any packet is queued, even an empty one. From now on each seems to have descriptors.
fn has_any(connection: BorrowedFd<'_>) -> bool {
    // Only credentials tell an empty packet from the end of the connection.
    sockopt::set_socket_passcred(connection, true).is_ok()
        && peek(connection, &mut []).is_ok_and(|packet| packet.has_descriptors)
}

/// Empties a connection that has been shut down, as far as that cannot block. Says whether it is empty.
pub fn discard_harmless(connection: BorrowedFd<'_>) -> bool {
    for _ in 0..MAX_LEFTOVER_PACKETS {
        match peek(connection, &mut []) {
            Ok(Peeked { bytes: 1.., has_descriptors: false }) => skip(connection),
            _ => break,
        }
    }
    !has_any(connection)
}

/// Empties a connection that has been shut down. It may block.
pub fn discard_all(connection: BorrowedFd<'_>) {
    while has_any(connection) {
        skip(connection);
    }
}

/// Sends the answer, and says whether it went. It does not if the client has gone.
pub fn answer(connection: BorrowedFd<'_>, result: Result<&[BorrowedFd<'_>], Refusal>) -> bool {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if let Ok(descriptors) = result {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let packet = Answer(result.map(drop)).encode();
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(connection, &[IoSlice::new(&packet)], &mut control, flags).is_ok()
}
