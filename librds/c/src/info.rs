//! The `RDS_INFO` tables, in the layouts of `<linux/rds.h>`, from what the daemon reports.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::c_int;
use rds_client::Handle;
use rds_client::admin::{Message, Queue, Request, Session, SessionState, Socket, Status};
use rds_proto::Transport;

use crate::errno::Result;
use crate::linux::*;
use crate::oracle::{RDS_INFO_CONN_PATHS, RDS6_INFO_CONN_PATHS};

const FLAG_SENDING: u8 = 1;
const FLAG_CONNECTING: u8 = 2;
const FLAG_CONNECTED: u8 = 4;

#[derive(Clone, Copy)]
enum Subject {
    Counters,
    Connections,
    Messages(Queue),
    Sockets,
    TcpSockets,
    RdmaConnections,
    Paths,
}

/// One table. An IPv4 table lists only IPv4; its IPv6 form lists both, with IPv4 mapped.
#[derive(Clone, Copy)]
pub struct Table {
    subject: Subject,
    is_v6: bool,
}

impl Table {
    pub fn of_option(option: c_int) -> Option<Self> {
        let subject = match option {
            RDS_INFO_COUNTERS => Subject::Counters,
            RDS_INFO_CONNECTIONS | RDS6_INFO_CONNECTIONS => Subject::Connections,
            RDS_INFO_SEND_MESSAGES | RDS6_INFO_SEND_MESSAGES => Subject::Messages(Queue::Unsent),
            RDS_INFO_RETRANS_MESSAGES | RDS6_INFO_RETRANS_MESSAGES => {
                Subject::Messages(Queue::Unacknowledged)
            }
            RDS_INFO_RECV_MESSAGES | RDS6_INFO_RECV_MESSAGES => Subject::Messages(Queue::Unread),
            RDS_INFO_SOCKETS | RDS6_INFO_SOCKETS => Subject::Sockets,
            RDS_INFO_TCP_SOCKETS | RDS6_INFO_TCP_SOCKETS => Subject::TcpSockets,
            RDS_INFO_IB_CONNECTIONS | RDS6_INFO_IB_CONNECTIONS => Subject::RdmaConnections,
            RDS_INFO_CONN_PATHS | RDS6_INFO_CONN_PATHS => Subject::Paths,
            _ => return None,
        };
        Some(Self {
            subject,
            is_v6: option >= RDS6_INFO_CONNECTIONS && option != RDS_INFO_CONN_PATHS,
        })
    }

    pub fn record_bytes(self) -> usize {
        let [v4, v6] = match self.subject {
            Subject::Counters => [40, 40],
            Subject::Connections => [42, 65],
            Subject::Messages(_) => [26, 50],
            Subject::Sockets => [28, 52],
            Subject::TcpSockets => [41, 64],
            Subject::RdmaConnections => [68, 92],
            // It always has room for 8 paths.
            Subject::Paths => [346, 346],
        };
        if self.is_v6 { v6 } else { v4 }
    }

    /// The records, end to end, from the daemon that `socket` belongs to.
    pub fn fetch(self, socket: Handle<'_>) -> Result<Vec<u8>> {
        let mut out = Records { table: self, bytes: Vec::new() };
        let status = || socket.query::<Status>(&Request::Status);
        let lists = |address: IpAddr| self.is_v6 || address.is_ipv4();
        let sessions = |status: &Status, transport: Option<Transport>| -> Vec<Session> {
            let wanted = |session: &&Session| transport.is_none_or(|t| session.transport == t);
            status.sessions.iter().filter(wanted).filter(|s| lists(s.local)).cloned().collect()
        };
        match self.subject {
            Subject::Counters => {
                status()?.counters.iter().for_each(|(name, &value)| out.counter(name, value));
            }
            Subject::Connections => {
                sessions(&status()?, None).iter().for_each(|session| out.connection(session));
            }
            Subject::Paths => {
                sessions(&status()?, None).iter().for_each(|session| out.paths(session))
            }
            Subject::Messages(queue) => {
                let messages: Vec<Message> = socket.query(&Request::Messages { queue })?;
                messages.iter().filter(|m| lists(m.local)).for_each(|m| out.message(m));
            }
            Subject::Sockets => {
                let listed = |socket: &&Socket| socket.address.map_or(self.is_v6, lists);
                status()?.sockets.iter().filter(listed).for_each(|socket| out.socket(socket));
            }
            Subject::TcpSockets => {
                let sessions = sessions(&status()?, Some(Transport::Tcp));
                let linked = sessions.iter().filter(|session| session.state == SessionState::Up);
                linked.for_each(|session| out.tcp_socket(session));
            }
            Subject::RdmaConnections => {
                let status = status()?;
                for session in sessions(&status, Some(Transport::Rdma)) {
                    out.rdma_connection(&session, &status);
                }
            }
        }
        Ok(out.bytes)
    }
}

struct Records {
    table: Table,
    bytes: Vec<u8>,
}

fn as_v6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

fn transport_name(session: &Session) -> &'static str {
    match session.transport {
        Transport::Rdma => "infiniband",
        Transport::Tcp => "tcp",
        Transport::Local => "loopback",
    }
}

fn flags(session: &Session) -> u8 {
    match session.state {
        SessionState::Down => 0,
        SessionState::Connecting => FLAG_CONNECTING,
        SessionState::Up if session.queued_messages == 0 => FLAG_CONNECTED,
        SessionState::Up => FLAG_CONNECTED | FLAG_SENDING,
    }
}

impl Records {
    fn put(&mut self, field: impl AsRef<[u8]>) -> &mut Self {
        self.bytes.extend_from_slice(field.as_ref());
        self
    }

    fn address(&mut self, address: impl Into<Option<IpAddr>>) -> &mut Self {
        let address = address.into().map_or(Ipv6Addr::UNSPECIFIED, as_v6);
        if self.table.is_v6 {
            return self.put(address.octets());
        }
        self.put(address.to_ipv4_mapped().unwrap_or(Ipv4Addr::UNSPECIFIED).octets())
    }

    /// A string that always ends in a NUL.
    fn text<const BYTES: usize>(&mut self, text: &str) -> &mut Self {
        let mut field = [0; BYTES];
        field[..BYTES - 1].iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte);
        self.put(field)
    }

    /// The last field of some IPv4 records.
    fn tos_if_v4(&mut self, tos: u8) -> &mut Self {
        if self.table.is_v6 { self } else { self.put([tos]) }
    }

    /// Ends a record. What is left of it is about the kernel's own workings, and stays zero.
    fn end(&mut self) {
        self.bytes.resize(self.bytes.len().next_multiple_of(self.table.record_bytes()), 0);
    }

    fn counter(&mut self, name: &str, value: u64) {
        self.text::<32>(name).put(value.to_ne_bytes()).end();
    }

    fn connection(&mut self, session: &Session) {
        self.put(session.next_sequence.to_ne_bytes()).put(session.expected_sequence.to_ne_bytes());
        self.address(session.local).address(session.remote).text::<16>(transport_name(session));
        self.put([flags(session)]).tos_if_v4(session.tos).end();
    }

    /// A session has one path. Its three times and the reason for its last drop stay zero.
    fn paths(&mut self, session: &Session) {
        self.put(as_v6(session.local).octets()).put(as_v6(session.remote).octets());
        self.text::<16>(transport_name(session)).put([session.tos, 1]).put([0; 28]);
        self.put((session.redials as u32).to_ne_bytes()).put([0; 4]).put([flags(session)]).end();
    }

    fn message(&mut self, message: &Message) {
        self.put(message.sequence.to_ne_bytes()).put(message.length.to_ne_bytes());
        self.address(message.local).address(message.remote);
        self.put(message.local_port.to_be_bytes()).put(message.remote_port.to_be_bytes());
        self.put([0, message.tos]).end();
    }

    fn socket(&mut self, socket: &Socket) {
        self.put((socket.send_buffer_bytes as u32).to_ne_bytes());
        self.address(socket.address).address(socket.connected_address);
        self.put(socket.port.to_be_bytes()).put(socket.connected_port.to_be_bytes());
        self.put((socket.receive_buffer_bytes as u32).to_ne_bytes());
        self.put(socket.inode.to_ne_bytes()).end();
    }

    fn tcp_socket(&mut self, session: &Session) {
        self.address(session.local).put([0; 2]).address(session.remote).end();
    }

    fn rdma_connection(&mut self, session: &Session, status: &Status) {
        let device = status.devices.iter().find(|d| Some(&d.name) == session.device.as_ref());
        let device = device.filter(|_| session.state == SessionState::Up);
        // On RoCE a GID is the IP address. InfiniBand's are not in the status.
        let is_roce = device.is_some_and(|d| d.ports.iter().all(|p| p.link_layer == "ethernet"));
        let gid = |address| if is_roce { as_v6(address).octets() } else { [0; 16] };
        let depths = device.map_or([0; 2], |d| [d.send_queue_depth, d.receive_queue_depth]);
        self.address(session.local).address(session.remote);
        self.put(gid(session.local)).put(gid(session.remote));
        self.put(depths.map(u32::to_ne_bytes).concat()).put([0; 12]).put([session.tos]).end();
    }
}
