//! The first packet each way on a connection to the daemon.

use super::Refusal;

/// The version of the client protocol and of the mapping's layout.
pub const PROTOCOL_VERSION: u16 = 1;
const MAGIC: [u8; 4] = *b"RDSD";

/// Why a client connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// This connection is to be a new RDS socket. The packet carries one descriptor, the client's
    /// own end, by which a later [`Role::Reattach`] is recognised.
    Attach = 1,
    /// The packet carries the descriptor of an existing socket, whose mapping the client lost in an
    /// `exec` or never had. The daemon answers as for an attach and closes this connection.
    Reattach = 2,
    /// An [`admin::Request`](crate::admin::Request) follows in the same packet.
    Admin = 3,
}

/// The client's first packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opening<'a> {
    /// Why the client connects.
    pub role: Role,
    /// The rest of the packet.
    pub body: &'a [u8],
}

fn frame(code: u16) -> [u8; 8] {
    let ([v0, v1], [c0, c1]) = (PROTOCOL_VERSION.to_le_bytes(), code.to_le_bytes());
    [MAGIC[0], MAGIC[1], MAGIC[2], MAGIC[3], v0, v1, c0, c1]
}

fn unframe(packet: &[u8]) -> Result<(u16, &[u8]), Refusal> {
    let rest = packet.strip_prefix(&MAGIC).ok_or(Refusal::Malformed)?;
    let (&[v0, v1, c0, c1], body) = rest.split_first_chunk().ok_or(Refusal::Malformed)?;
    if u16::from_le_bytes([v0, v1]) != PROTOCOL_VERSION {
        return Err(Refusal::Version);
    }
    Ok((u16::from_le_bytes([c0, c1]), body))
}

impl<'a> Opening<'a> {
    /// The longest packet that the daemon reads.
    pub const MAX_BYTES: usize = 1024;

    /// The bytes that go before the body.
    pub fn prefix(role: Role) -> [u8; 8] {
        frame(role as u16)
    }

    /// Reads a packet.
    pub fn decode(packet: &'a [u8]) -> Result<Self, Refusal> {
        let (code, body) = unframe(packet)?;
        let roles = [Role::Attach, Role::Reattach, Role::Admin];
        let role = roles.into_iter().find(|role| *role as u16 == code).ok_or(Refusal::Version)?;
        Ok(Self { role, body })
    }
}

/// The daemon's first packet. Success carries the descriptors.
///
/// A connection that ends before it has been answered was cut short by a restart: try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer(pub Result<(), Refusal>);

impl Answer {
    /// The length of the packet.
    pub const BYTES: usize = 8;

    /// The packet.
    pub fn encode(self) -> [u8; Self::BYTES] {
        frame(Refusal::encode(self.0))
    }

    /// Reads a packet.
    pub fn decode(packet: &[u8]) -> Self {
        Self(unframe(packet).and_then(|(code, _)| Refusal::decode(code)))
    }
}
