//! Clients for tests that must stop, kill or trace a process. `RDSD_SOCKET` names the daemon.
//!
//! ```text
//! rds-test-client send|receive LOCAL REMOTE SIZE [COUNT]
//! ```
//!
//! It prints a line once bound, and then sends or checks the script of that stream. SIZE is a
//! number of bytes or `mixed`.

use std::net::SocketAddr;
use std::time::Duration;

use rds_proto::client::SOCKET_PATH_VARIABLE;
use rds_tests::Stack;
use rds_tests::traffic::{Sizes, Stream};

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [role, local, remote, size, count @ ..] = &arguments[..] else {
        panic!("usage: send|receive LOCAL REMOTE SIZE [COUNT]");
    };
    let [local, remote] =
        [local, remote].map(|text| text.parse::<SocketAddr>().expect("an address"));
    let sizes =
        if size == "mixed" { Sizes::Mixed } else { Sizes::Fixed(size.parse().expect("a size")) };
    let count = count.first().map_or(u64::MAX, |text| text.parse().expect("a count"));

    let daemon = std::env::var_os(SOCKET_PATH_VARIABLE).expect(SOCKET_PATH_VARIABLE);
    let socket = Stack::Rdsd(daemon.into()).bind(local);
    socket.set_timeouts(Duration::from_secs(300));
    println!("bound");
    match role.as_str() {
        "send" => Stream::new(sizes, local, remote).send(&socket, 0..count),
        "receive" => Stream::new(sizes, remote, local).receive(&socket, 0..count),
        other => panic!("no role {other}"),
    }
}
