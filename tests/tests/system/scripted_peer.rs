//! A TCP peer that sends whatever a test tells it to.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};

use rds_proto::wire::{
    Extension, Extensions, FEATURE_PACKING, FEATURE_TRANSFERS, HEADER_BYTES, Header, Hello,
    MAP_BYTES, TCP_PORT, flag,
};
use rds_tests::{Host, PATIENCE};
use socket2::{Domain, Socket, Type};

/// The port that its messages come from.
pub const SOURCE_PORT: u16 = 7000;

pub struct ScriptedPeer(pub TcpStream);

impl ScriptedPeer {
    /// Connects from one of `host`'s addresses, and says nothing yet.
    pub fn dial(host: &Host, from: IpAddr, to: IpAddr) -> Self {
        let socket = host.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
        socket.bind(&SocketAddr::new(from, 0).into()).unwrap();
        socket.connect(&SocketAddr::new(to, TCP_PORT).into()).unwrap();
        Self::over(socket.into())
    }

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
        let extensions = Extensions::of(hello.map(Extension::Hello));
        let map = Header { flags: flag::CONGESTION_MAP, extensions, ..Header::default() };
        self.write(&frame(map, &[0; MAP_BYTES]));
        assert_eq!(self.read_frame().0.flags, flag::CONGESTION_MAP, "a link opens with a map");
        self
    }

    /// Writes, unless the daemon has hung up.
    pub fn write(&mut self, bytes: &[u8]) -> bool {
        self.0.write_all(bytes).is_ok()
    }

    pub fn read_frame(&mut self) -> (Header, Vec<u8>) {
        let mut bytes = [0; HEADER_BYTES];
        self.0.read_exact(&mut bytes).expect("a frame");
        let header = Header::decode(&bytes).expect("a sound header");
        let mut payload = vec![0; header.length as usize];
        self.0.read_exact(&mut payload).expect("a payload");
        (header, payload)
    }

    #[track_caller]
    pub fn wait_for_hang_up(self) {
        rds_tests::raw_client::wait_for_end(&self.0);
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
