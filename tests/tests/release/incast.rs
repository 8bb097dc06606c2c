//! The release knows no holds, so with it a link stops at the overflow limit. Nothing is lost.

use rds_tests::incast::{Flood, Incast};
use rds_tests::{Daemon, DaemonBuilder, released, wait_until};

fn loses_nothing(daemons: [DaemonBuilder; 2]) {
    for flood in [Flood::small(), Flood::large()] {
        let mut incast = Incast::start(daemons.clone(), "", flood);
        let receiving = &incast.receiving.daemon;
        wait_until("the limit", || receiving.counter("messages_deferred") > 0);
        incast.assert_within_limits();
        incast.finish();
        for daemon in [&incast.sending.daemon, &incast.receiving.daemon] {
            assert_eq!(daemon.counter("peer_violations"), 0, "{}", daemon.log());
        }
    }
}

#[test]
fn from_the_release_onto_a_stopped_reader() {
    loses_nothing([released::daemon(), Daemon::builder()]);
}

#[test]
fn onto_a_stopped_reader_of_the_release() {
    loses_nothing([Daemon::builder(), released::daemon()]);
}
