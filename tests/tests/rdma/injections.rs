//! What real devices do and Soft-RoCE does not, injected by the strict device under checked traffic.

use std::thread;

use rds::Access;
use rds_tests::{Daemon, Node, checks, wait_until};

use crate::devices::Victim;

pub fn suffer(victim: &Victim<'_>) {
    the_list_of_devices_fails(victim);
    registering_takes_long(victim);
    a_route_takes_long(victim);
    a_chain_is_partly_posted_and_slowly_flushed(victim);
    the_device_fails(victim);
}

fn the_list_of_devices_fails(victim @ Victim { daemon, .. }: &Victim<'_>) {
    let links = daemon.counter("links_established");
    for fault in ["emfile", "short-list"] {
        daemon.device().inject(fault).wait_for_hits(2);
    }
    victim.resumes_on("rxe0");
    assert_eq!(daemon.counter("links_established"), links, "{}", daemon.log());
}

/// There is a socket for each worker, so the link's worker is among those that are asked.
fn registering_takes_long(Victim { daemon, end, pinger, remote }: &Victim<'_>) {
    let local = pinger.rds().local_addr().unwrap().ip();
    let sockets = [0; 2].map(|port| daemon.stack().bind((local, port).into()));
    let regions = sockets.each_ref().map(|socket| socket.rds().allocate_region(4096).unwrap());
    // A first send asks the daemon for a route, and would wait behind the offer.
    sockets.iter().for_each(|socket| checks::ping_from(socket, *remote));
    thread::scope(|scope| {
        let injection = daemon.device().inject("slow-registration");
        let offering =
            regions.each_ref().map(|it| scope.spawn(|| drop(it.offer(.., Access::Read).unwrap())));
        injection.wait_for_hits(1);
        sockets.iter().for_each(|socket| checks::ping_from(socket, *remote));
        end.wait_for_progress();
        assert!(!offering.iter().any(|thread| thread.is_finished()));
    });
}

/// Only this end has anything to send with that type of service, so only it dials.
fn a_route_takes_long(Victim { daemon, end, pinger, remote }: &Victim<'_>) {
    let injection = daemon.device().inject("slow-route");
    let local = pinger.rds().local_addr().unwrap().ip();
    let options = rds::Socket::options().daemon(daemon.socket_path());
    let socket = options.bind((local, 0)).unwrap();
    socket.set_tos(0x6a).unwrap();
    socket.set_read_timeout(Some(rds_tests::PATIENCE)).unwrap();
    socket.send_to(&[], (*remote, 0)).unwrap();
    injection.wait_for_hits(1);
    checks::ping(&daemon.stack(), local, *remote);
    end.wait_for_progress();
    drop(injection);
    socket.recv(&mut []).expect("the pong");
    // Code 1 stands for 10 µs.
    let paths = daemon.device().paths();
    assert_eq!(paths[0], "level 0, class 104, RNR timer code 1");
    assert_eq!(paths[paths.len() - 1], "level 10, class 106, RNR timer code 1");
}

fn a_chain_is_partly_posted_and_slowly_flushed(victim @ Victim { daemon, .. }: &Victim<'_>) {
    let (errors, _slow) = (daemon.counter("link_errors"), daemon.device().inject("slow-flush"));
    daemon.device().inject("partial-post").wait_for_hits(1);
    wait_until("the link to fail", || daemon.counter("link_errors") > errors);
    victim.resumes_on("rxe0");
}

fn the_device_fails(victim @ Victim { daemon, .. }: &Victim<'_>) {
    let injection = daemon.device().inject("fatal");
    wait_until("the device to be given up", || daemon.status().devices.is_empty());
    victim.stops();
    assert!(daemon.log().contains("rxe0: it reported a fatal error"), "{}", daemon.log());
    assert!(daemon.status().problems.iter().any(|it| it.starts_with("rxe0: skipped")));
    drop(injection);
    victim.resumes_on("rxe0");
    assert_eq!(daemon.status().problems, [""; 0]);
    println!("the HCA failed and came back");
}

pub fn an_hca_has_no_guid(node: &Node) {
    if node.number() == 2 {
        let mut daemon = Daemon::builder().start();
        let _injection = daemon.device().inject("no-guid");
        daemon.restart_from_nothing();
        let status = daemon.status();
        assert!(
            status.devices.is_empty() && status.problems.concat().contains("GUID is 0"),
            "{status:#?}"
        );
    }
}
