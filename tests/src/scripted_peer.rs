//! A TCP peer that sends whatever a test tells it to.

use std::io::{Read, Write};
use std::net::{IpAddr, TcpStream};
use std::time::Instant;

use rds_proto::wire::{
    Extension, Extensions, FEATURE_PACKING, FEATURE_TRANSFERS, HEADER_BYTES, Header, Hello,
    MAP_BYTES, TCP_PORT, flag,
};
use socket2::{Domain, Socket, Type};

use crate::{Host, PATIENCE, on_network};

/// The port that its messages come from.
pub const SOURCE_PORT: u16 = 7000;

/// One end of a TCP link.
#[derive(Debug)]
pub struct ScriptedPeer(pub TcpStream);

impl ScriptedPeer {
    /// Connects from one of `host`'s addresses, and says nothing yet.
    pub fn dial(host: &Host, from: IpAddr, to: IpAddr) -> Self {
        Self::dial_port(host, from, to, TCP_PORT)
    }

    /// The same to another port than that of RDS.
    pub fn dial_port(host: &Host, from: IpAddr, to: IpAddr, port: u16) -> Self {
        let (from, to) = (on_network(from, 0), on_network(to, port));
        let domain = Domain::for_address(to);
        let socket = host.enter(|| Socket::new(domain, Type::STREAM, None)).unwrap();
        socket.bind(&from.into()).unwrap();
        socket.connect(&to.into()).unwrap();
        Self::over(socket.into())
    }

    /// Takes over a connection, such as one that a daemon dialled.
    pub fn over(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(stream)
    }

    /// Exchanges the opening maps, as an rdsd of that incarnation or else as a kernel.
    pub fn greet(mut self, incarnation: Option<u64>) -> Self {
        let features = FEATURE_PACKING | FEATURE_TRANSFERS;
        let hello = incarnation.map(|incarnation| Hello { features, incarnation });
        self.exchange_maps(hello, &[0; MAP_BYTES]);
        self
    }

    /// Sends an opening map with any hello, and gives the daemon's.
    pub fn exchange_maps(&mut self, hello: Option<Hello>, map: &[u8]) -> (Header, Vec<u8>) {
        let extensions = Extensions::of(hello.map(Extension::Hello));
        let header = Header { flags: flag::CONGESTION_MAP, extensions, ..Header::default() };
        self.write(&frame(header, map));
        let opening = self.read_frame();
        assert_eq!(opening.0.flags, flag::CONGESTION_MAP, "a link opens with a map");
        opening
    }

    /// Writes, unless the daemon has hung up.
    pub fn write(&mut self, bytes: &[u8]) -> bool {
        self.0.write_all(bytes).is_ok()
    }

    /// Waits for the next frame, and gives its header and its payload.
    pub fn read_frame(&mut self) -> (Header, Vec<u8>) {
        let mut bytes = [0; HEADER_BYTES];
        self.0.read_exact(&mut bytes).expect("a frame");
        let header = Header::decode(&bytes).expect("a sound header");
        let mut payload = vec![0; header.length as usize];
        self.0.read_exact(&mut payload).expect("a payload");
        (header, payload)
    }

    /// The same, passing over maps and lone acks.
    pub fn read_message(&mut self) -> (Header, Vec<u8>) {
        let start = Instant::now();
        loop {
            let (header, payload) = self.read_frame();
            if !header.has(flag::CONGESTION_MAP) && !header.is_ack_only() {
                return (header, payload);
            }
            assert!(start.elapsed() < PATIENCE, "only maps and acks came");
        }
    }

    /// Reads until the daemon ends the link.
    #[track_caller]
    pub fn wait_for_hang_up(self) {
        crate::raw_client::wait_for_end(&self.0);
    }
}

/// The header of a message for `port`.
pub fn message(sequence: u64, port: u16) -> Header {
    Header { sequence, source_port: SOURCE_PORT, destination_port: port, ..Header::default() }
}

/// A header with the payload's length, and the payload.
pub fn frame(header: Header, payload: &[u8]) -> Vec<u8> {
    [&Header { length: payload.len() as u32, ..header }.encode(), payload].concat()
}
