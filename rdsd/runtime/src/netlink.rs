//! Asks the kernel for the host's addresses and carriers, and hears of changes.
//!
//! `getifaddrs` will not do. It gives an address's label in place of its interface, and does not say
//! whether it is tentative.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_MULTIPART, NLM_F_REQUEST, NetlinkBuffer, NlasIterator,
    parse_ip, parse_string,
};
use rds_proto::Host;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The sizes of `nlmsghdr`, `ifaddrmsg` and `ifinfomsg`.
const HEADER_BYTES: usize = 16;
const PREAMBLE_BYTES: usize = 8;
const LINK_PREAMBLE_BYTES: usize = 16;
/// The kernel puts no more than this in one packet.
const PACKET_BYTES: usize = 32 << 10;

/// An address of one of this host's interfaces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Configured {
    pub host: Host,
    /// The length of its subnet's prefix.
    pub prefix_bits: u8,
    /// The interface's index.
    pub interface: u32,
    /// Only IPv4 has labels. One need not resemble the interface's name.
    pub label: Option<String>,
    /// Duplicate address detection has not passed it, so Linux lets nobody bind it.
    pub is_tentative: bool,
    /// It never will, because another host has it.
    pub is_duplicate: bool,
}

impl Configured {
    fn parse(payload: &[u8]) -> Option<Self> {
        let (&[family, prefix_bits, flags, _, index @ ..], attributes) =
            payload.split_first_chunk::<PREAMBLE_BYTES>()?;
        if ![libc::AF_INET, libc::AF_INET6].contains(&family.into()) {
            return None;
        }
        let attribute = |kind| {
            NlasIterator::new(attributes).ok()?.find(|it| it.kind() == kind).map(|it| it.value())
        };
        // On a point-to-point link, IFA_ADDRESS is the other end's.
        let ip = parse_ip(attribute(libc::IFA_LOCAL).or_else(|| attribute(libc::IFA_ADDRESS))?);
        let (interface, flags) = (u32::from_ne_bytes(index), u32::from(flags));
        Some(Self {
            host: Host::new(ip.ok()?, interface),
            prefix_bits,
            interface,
            label: attribute(libc::IFA_LABEL).and_then(|label| parse_string(label).ok()),
            is_tentative: flags & (libc::IFA_F_TENTATIVE | libc::IFA_F_OPTIMISTIC)
                == libc::IFA_F_TENTATIVE,
            is_duplicate: flags & libc::IFA_F_DADFAILED != 0,
        })
    }
}

/// What the kernel has listed.
pub struct Listing {
    pub addresses: Vec<Configured>,
    /// They changed meanwhile, so some may have been skipped.
    pub is_torn: bool,
}

fn open(groups: i32) -> io::Result<OwnedFd> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
    net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
    Ok(socket)
}

fn discard_all(socket: &OwnedFd) {
    // ENOBUFS only says that some were lost.
    while let Ok(_) | Err(Errno::NOBUFS) = net::recv(socket, &mut [0; 0], RecvFlags::TRUNC) {}
}

/// A socket that is readable when an interface or an address has changed.
pub struct Notices(OwnedFd);

impl Notices {
    pub fn open() -> io::Result<Self> {
        open(libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR).map(Self)
    }

    pub fn are_waiting(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    pub fn discard(&self) {
        discard_all(&self.0);
    }
}

impl AsFd for Notices {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A socket for questions. It is kept, so that they can be asked when descriptors have run out.
pub struct Kernel {
    socket: OwnedFd,
    packet: Vec<u8>,
}

impl Kernel {
    pub fn open() -> io::Result<Self> {
        Ok(Self { socket: open(0)?, packet: vec![0; PACKET_BYTES] })
    }

    pub fn list_addresses(&mut self) -> io::Result<Listing> {
        self.ask_for_addresses(NLM_F_DUMP, &[0; PREAMBLE_BYTES])
    }

    /// Whether an IPv6 address can be bound. It takes the same time however many there are.
    pub fn has_ipv6(&mut self, host: Host) -> bool {
        let IpAddr::V6(ip) = host.ip() else { return false };
        let preamble = [[libc::AF_INET6 as u8, 0, 0, 0], host.scope().to_ne_bytes()];
        let attribute = [20, libc::IFA_ADDRESS].map(u16::to_ne_bytes);
        let question = [preamble.as_flattened(), attribute.as_flattened(), &ip.octets()].concat();
        self.ask_for_addresses(0, &question)
            .is_ok_and(|found| found.addresses.iter().any(|it| !it.is_tentative))
    }

    pub fn interface_index(&self, name: &str) -> Option<u32> {
        // The kernel would drop a colon and all that follows it.
        net::netdevice::name_to_index(&self.socket, name).ok().filter(|_| !name.contains(':'))
    }

    /// Whether an interface is up and has a carrier. If it cannot be asked, it is taken to be.
    pub fn has_carrier(&mut self, interface: u32) -> bool {
        let both = libc::IFF_UP | libc::IFF_LOWER_UP;
        self.interface_flags(interface).is_none_or(|flags| flags & both == both)
    }

    /// Whether an interface exists, and has been set down.
    pub fn is_set_down(&mut self, interface: u32) -> bool {
        self.interface_flags(interface).is_some_and(|flags| flags & libc::IFF_UP == 0)
    }

    fn interface_flags(&mut self, interface: u32) -> Option<i32> {
        let (question, mut flags) = ([[0; 4], interface.to_ne_bytes(), [0; 4], [0; 4]], None);
        let take = |answer: &[u8]| {
            flags = answer.first_chunk::<LINK_PREAMBLE_BYTES>().map(|it| it.as_chunks().0[2]);
        };
        self.ask([libc::RTM_GETLINK, libc::RTM_NEWLINK], 0, question.as_flattened(), take).ok()?;
        flags.map(i32::from_ne_bytes)
    }

    fn ask_for_addresses(&mut self, flags: u16, question: &[u8]) -> io::Result<Listing> {
        let mut addresses = Vec::new();
        let take = |answer: &[u8]| addresses.extend(Configured::parse(answer));
        let is_torn = self.ask([libc::RTM_GETADDR, libc::RTM_NEWADDR], flags, question, take)?;
        Ok(Listing { addresses, is_torn })
    }

    /// Gives each answer to `take`, and says whether things changed meanwhile. The kernel makes each
    /// packet before our last call returns, so this never waits.
    fn ask(
        &mut self,
        [question_type, answer_type]: [u16; 2],
        flags: u16,
        question: &[u8],
        mut take: impl FnMut(&[u8]),
    ) -> io::Result<bool> {
        discard_all(&self.socket);
        let length = ((HEADER_BYTES + question.len()) as u32).to_ne_bytes();
        let kind = [question_type, NLM_F_REQUEST | flags].map(u16::to_ne_bytes);
        let request = [&length, kind.as_flattened(), &[0; 8], question].concat();
        retry_on_intr(|| net::send(&self.socket, &request, SendFlags::empty()))?;
        let mut is_torn = false;
        loop {
            let (bytes, _) = net::recv(&self.socket, &mut self.packet[..], RecvFlags::empty())?;
            let mut rest = &self.packet[..bytes];
            while !rest.is_empty() {
                let message = NetlinkBuffer::new(rest).map_err(io::Error::other)?;
                is_torn |= message.flags() & NLM_F_DUMP_INTR != 0;
                if message.message_type() != answer_type {
                    // Both the end of a list and a refusal begin with 0 or a negative errno.
                    return match message.payload().first_chunk().map(|&it| i32::from_ne_bytes(it)) {
                        Some(code @ ..0) => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok(is_torn),
                    };
                }
                take(message.payload());
                if message.flags() & NLM_F_MULTIPART == 0 {
                    return Ok(is_torn);
                }
                rest = rest.get(message.length().next_multiple_of(4) as usize..).unwrap_or(&[]);
            }
        }
    }
}
