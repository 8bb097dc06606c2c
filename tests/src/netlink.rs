//! What tests do through netlink, where `ip` would be too slow or cannot help.

use std::net::IpAddr;
use std::os::fd::OwnedFd;

use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// Keeps the kernel from telling a process of changes to interfaces and addresses.
#[track_caller]
pub fn withhold_notices(pid: u32) {
    let process = Pid::from_raw(pid as i32).expect("a process id");
    let process = pidfd_open(process, PidfdFlags::empty()).expect("the process");
    let subscription = |entry: std::fs::DirEntry| {
        let number = entry.file_name().to_str()?.parse().ok()?;
        let socket = pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).ok()?;
        let address = SocketAddrNetlink::try_from(net::getsockname(&socket).ok()?).ok()?;
        (address.groups() & libc::RTMGRP_LINK as u32 != 0).then_some((socket, address))
    };
    let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).expect("its descriptors");
    let (socket, address) = descriptors.flatten().find_map(subscription).expect("a subscription");
    net::bind(socket, &SocketAddrNetlink::new(address.pid(), 0)).expect("ending it");
}

/// Changes the addresses of one interface with one system call, so that the next call follows
/// within microseconds.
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
