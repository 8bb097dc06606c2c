//! A full mesh of hosts, on which every process sends to every process and checks every byte.

use std::io::{BufRead, BufReader, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;
use std::time::Instant;

use rds::Socket;
use rds_proto::Transport;
use rds_tests::{Daemon, Member, Network, Process};

/// The first argument of a process of the mesh.
pub const MEMBER: &str = "mesh-member";

const HOSTS: u8 = 32;
const PROCESSES: u16 = 8;
const FIRST_PORT: u16 = 5000;
const MESSAGES_PER_PAIR: u8 = 4;

fn address(host: u8, process: u16) -> SocketAddr {
    (Ipv4Addr::new(198, 18, 0, host), FIRST_PORT + process).into()
}

fn message(from: SocketAddr, to: SocketAddr, number: u8) -> Vec<u8> {
    format!("{from} {to} {number} ").repeat(1 + 3 * usize::from(number)).into_bytes()
}

/// Binds, says so, waits for standard input to close, and then sends and receives.
pub fn take_part(host: u8, process: u16) -> std::io::Result<()> {
    let own = address(host, process);
    let socket = Socket::bind(own)?;
    println!("bound");
    std::io::stdin().read_to_end(&mut Vec::new())?;
    let everyone = (1..=HOSTS).flat_map(|host| (0..PROCESSES).map(move |p| address(host, p)));
    let mut next_from: std::collections::HashMap<_, u8> = everyone.map(|peer| (peer, 0)).collect();
    for number in 0..MESSAGES_PER_PAIR {
        for &peer in next_from.keys() {
            socket.send_to(&message(own, peer, number), peer)?;
        }
    }
    let mut buffer = [0; 1024];
    for _ in 0..next_from.len() * usize::from(MESSAGES_PER_PAIR) {
        let (length, peer) = socket.recv_from(&mut buffer)?;
        let next = next_from.get_mut(&peer).expect("a member of the mesh");
        assert_eq!(buffer[..length], message(peer, own, *next));
        *next += 1;
    }
    Ok(socket.flush()?)
}

pub fn run() {
    let (_network, hosts) = Network::with_hosts::<{ HOSTS as usize }>();
    let members = hosts.map(|host| Member::start(host, Daemon::builder()));
    let program = std::env::current_exe().expect("our own path");
    let mut processes = Vec::new();
    for (member, host) in members.iter().zip(1..=HOSTS) {
        for process in 0..PROCESSES {
            let mut command = member.daemon.client(&program);
            command.args([MEMBER, &host.to_string(), &process.to_string()]);
            processes.push(Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped())));
        }
    }
    for process in &mut processes {
        let said = BufReader::new(process.0.stdout.take().expect("a pipe")).lines().next();
        assert!(said.is_some_and(|line| line.is_ok()), "a process could not bind");
    }
    let start = Instant::now();
    processes.iter_mut().for_each(|process| drop(process.0.stdin.take()));
    assert!(processes.iter_mut().all(|process| process.wait().success()));
    let time = start.elapsed();
    let links = members.iter().map(|member| {
        let connections = member.host.sh("ss -Htn state established").lines().count();
        let sessions = member.daemon.status().sessions;
        assert_eq!(sessions.iter().filter(|s| s.transport == Transport::Tcp).count(), connections);
        connections
    });
    let links: std::collections::BTreeSet<_> = links.collect();
    let links = links.iter().map(usize::to_string).collect::<Vec<_>>().join(" or ");
    let messages = processes.len().pow(2) * usize::from(MESSAGES_PER_PAIR);
    println!(
        "| Links per host in a mesh of {HOSTS} hosts with {PROCESSES} processes each | {links}; \
         {messages} checked messages in {time:.1?} | {} |",
        HOSTS - 1
    );
}
