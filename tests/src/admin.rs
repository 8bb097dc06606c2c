//! Connections to a daemon's socket, made without librds or rdsctl.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rds_proto::admin::Request;
use rds_proto::client::{Answer, Opening, Role};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::{PATIENCE, uninterrupted};

/// Connects, and says nothing yet.
pub fn connect(path: &Path) -> io::Result<Socket> {
    let connection = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
    connection.set_read_timeout(Some(PATIENCE))?;
    connection.set_write_timeout(Some(PATIENCE))?;
    let address = SockAddr::unix(path)?;
    uninterrupted(|| connection.connect(&address))?;
    Ok(connection)
}

/// Sends one packet with up to 16 descriptors.
pub fn send(connection: &Socket, packet: &[u8], descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    assert!(descriptors.is_empty() || control.push(SendAncillaryMessage::ScmRights(descriptors)));
    let parts = [IoSlice::new(packet)];
    uninterrupted(|| rustix::net::sendmsg(connection, &parts, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Reads the daemon's answer and the files that come with it. A refusal is the error's source.
pub fn answer(connection: &Socket) -> io::Result<Vec<File>> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let mut packet = [0; Answer::BYTES];
    let parts = &mut [IoSliceMut::new(&mut packet)];
    let receive = || rustix::net::recvmsg(connection, parts, &mut control, RecvFlags::CMSG_CLOEXEC);
    let length = uninterrupted(receive)?.bytes;
    if length == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            files.extend(descriptors.map(File::from));
        }
    }
    Answer::decode(&packet[..length]).0.map_err(io::Error::other)?;
    Ok(files)
}

/// Makes an admin request and parses the reply.
pub fn request<T: DeserializeOwned>(path: &Path, request: &Request) -> io::Result<T> {
    let connection = connect(path)?;
    send(
        &connection,
        &[&Opening::prefix(Role::Admin), &*serde_json::to_vec(request)?].concat(),
        &[],
    )?;
    let reply = answer(&connection)?.pop().expect("a reply comes in a memfd");
    let mut json = vec![0; reply.metadata()?.len() as usize];
    reply.read_exact_at(&mut json, 0)?;
    Ok(serde_json::from_slice(&json).expect("a reply in the documented form"))
}
