//! Changes addresses with one system call, so that the next call follows within microseconds.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};

/// The addresses of one interface.
#[derive(Debug)]
pub struct Interface {
    socket: OwnedFd,
    index: u32,
}

impl Interface {
    /// The one with that name in the calling thread's network namespace.
    pub fn named(name: &str) -> Self {
        let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, None).expect("netlink");
        Self { index: net::netdevice::name_to_index(&socket, name).expect(name), socket }
    }

    /// Adds an address, with no duplicate address detection.
    #[track_caller]
    pub fn add(&self, address: IpAddr) {
        self.change(libc::RTM_NEWADDR, libc::NLM_F_CREATE, address);
    }

    /// Removes one that [`Self::add`] has added.
    #[track_caller]
    pub fn remove(&self, address: IpAddr) {
        self.change(libc::RTM_DELADDR, 0, address);
    }

    #[track_caller]
    fn change(&self, kind: u16, flags: i32, address: IpAddr) {
        let (family, octets) = match address {
            IpAddr::V4(ip) => (libc::AF_INET, ip.octets().to_vec()),
            IpAddr::V6(ip) => (libc::AF_INET6, ip.octets().to_vec()),
        };
        let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let message = [
            &(28 + octets.len() as u32).to_ne_bytes()[..],
            [kind, flags, 0, 0, 0, 0].map(u16::to_ne_bytes).as_flattened(),
            &[family as u8, 8 * octets.len() as u8, libc::IFA_F_NODAD as u8, 0],
            &self.index.to_ne_bytes(),
            [4 + octets.len() as u16, libc::IFA_LOCAL].map(u16::to_ne_bytes).as_flattened(),
            &octets,
        ]
        .concat();
        net::send(&self.socket, &message, SendFlags::empty()).expect("a request");
        let mut ack = [0; 20];
        net::recv(&self.socket, &mut ack, RecvFlags::empty()).expect("an answer");
        assert_eq!(ack[16..], [0; 4], "the kernel refuses to change {address}");
    }
}
