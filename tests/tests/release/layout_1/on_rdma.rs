//! A second image, for what only an HCA gives: sessions on RDMA, one for each ToS. It is made in
//! guest 1, whose sockets have sent to a guest 2 that is not there yet.

use std::fs;

use nix::sys::signal::Signal;
use rds_tests::raw_client::RawClient;
use rds_tests::{Daemon, DaemonBuilder, Lab, NATIVE, Node, released, wait_until};
use serde_json::Value;

use super::scene::{Message, stored_status};
use crate::image::{self, Capture, Image};

const IMAGE: &str = "layout-1-rdma";
const TYPES_OF_SERVICE: [u8; 2] = [3, 5];
/// The lengths that each socket has sent. The last message is still in its send ring.
const LENGTHS: [usize; 3] = [10, 70_000, 20];

/// Each ToS has a port of its own in both guests.
fn port(tos: u8) -> u16 {
    4700 + u16::from(tos)
}

fn payload(tos: u8, length: usize) -> Vec<u8> {
    Message { source_port: port(tos), destination_port: port(tos), length }.payload()
}

#[test]
#[ignore = "it rewrites a checked-in image"]
fn make_the_image() {
    Lab::guests(1).with_native_node().run(|node| {
        // What a guest writes is thrown away, unless it is in the shared directory.
        let paths = ["tar.xz", "json"].map(|extension| {
            (image::checked_in(IMAGE, extension), node.shared_directory().join(extension))
        });
        if node.number() != NATIVE {
            make_in_guest(node);
            paths.iter().for_each(|(own, shared)| _ = fs::copy(own, shared).unwrap());
        }
        node.barrier("made");
        if node.number() == NATIVE {
            paths.iter().for_each(|(own, shared)| _ = fs::copy(shared, own).unwrap());
        }
    });
}

fn make_in_guest(node: &Node) {
    let capture = Capture::start("rdsd", DaemonBuilder::start);
    let sockets = TYPES_OF_SERVICE.map(|tos| {
        let socket = capture.daemon.stack().bind((node.ipv4(1), port(tos)).into());
        socket.rds().set_tos(tos).unwrap();
        (tos, socket)
    });
    for length in LENGTHS {
        if length == LENGTHS[2] {
            wait_until_logged(&capture.daemon, 2);
            capture.daemon.crash();
        }
        for (tos, socket) in &sockets {
            socket.send_to(&payload(*tos, length), (node.ipv4(2), port(*tos)).into()).unwrap();
        }
    }
    let image = capture.image();
    drop(capture);
    let (daemon, _clients) = image.hand_to(released::daemon());
    let daemon = daemon.start();
    wait_until_logged(&daemon, LENGTHS.len());
    image.save(IMAGE, &stored_status(&daemon));
}

fn wait_until_logged(daemon: &Daemon, messages: usize) {
    wait_until("the rings to be drained", || {
        let queued = daemon.status().sessions.into_iter().map(|session| session.queued_messages);
        queued.eq([messages as u64; 2])
    });
}

/// Has guest 1's daemon inherit the image.
pub fn hand_to(daemon: DaemonBuilder) -> (DaemonBuilder, Vec<RawClient>) {
    Image::load(IMAGE).hand_to(daemon)
}

/// Starts each guest's daemon, and checks that the image's messages reach guest 2.
pub fn check_recovery(node: &Node, daemon: DaemonBuilder) -> Daemon {
    if node.number() == 1 {
        let daemon = daemon.start();
        wait_until_logged(&daemon, LENGTHS.len());
        assert_eq!(stored_status(&daemon), image::facts::<Value>(IMAGE));
        // A message that came before its receiver was bound would be dropped.
        daemon.process.signal(Signal::SIGSTOP);
        node.barrier("the image is recovered");
        node.barrier("its receivers are bound");
        daemon.process.signal(Signal::SIGCONT);
        node.barrier("its messages are checked");
        return daemon;
    }
    node.barrier("the image is recovered");
    let daemon = daemon.start();
    let sockets = TYPES_OF_SERVICE.map(|tos| daemon.stack().bind((node.ipv4(2), port(tos)).into()));
    node.barrier("its receivers are bound");
    for (tos, socket) in TYPES_OF_SERVICE.into_iter().zip(&sockets) {
        for length in LENGTHS {
            assert!(*socket.rds().recv_in_place().unwrap() == payload(tos, length));
        }
    }
    let sessions = daemon.status().sessions;
    assert_eq!(sessions.iter().map(|session| session.tos).collect::<Vec<_>>(), TYPES_OF_SERVICE);
    node.barrier("its messages are checked");
    sockets.iter().for_each(|socket| socket.assert_empty());
    daemon
}
