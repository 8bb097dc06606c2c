//! Clients that add to one counter together, and the check of what they were told.

use std::net::SocketAddr;

use rds::{Cookie, Socket, Status, Transfer};

/// What one client has seen.
#[derive(Debug, Default)]
pub struct Tally {
    /// The value before each of its additions that succeeded.
    pub found: Vec<u64>,
    /// How many ended with an unknown outcome.
    pub unknown: u64,
}

/// Adds 1 to the first word of an offer again and again until `is_enough`, by fetch-and-add and by
/// compare-and-swap in turn.
pub fn add(
    socket: &Socket,
    (owner, cookie): (SocketAddr, Cookie),
    is_enough: impl Fn(&Tally) -> bool,
) -> Tally {
    let (region, mut tally, mut guess) =
        (socket.allocate_region(8).expect("a region"), Tally::default(), 0);
    for swaps in [false, true].into_iter().cycle() {
        let atomic = match swaps {
            true => Transfer::compare_and_swap(&region, 0, cookie, guess, guess + 1),
            false => Transfer::fetch_add(&region, 0, cookie, 1),
        };
        socket.send_transfer(&[], atomic.silent(), owner).expect("an atomic");
        match socket.recv_completion().expect("a completion").status {
            Status::Success => {
                let found = region.atomic_u64(0).load(std::sync::atomic::Ordering::Relaxed);
                tally.found.extend(Some(found).filter(|_| !swaps || found == guess));
                guess = found + 1;
            }
            Status::Dropped => tally.unknown += 1,
            other => panic!("an atomic ended with {other:?}"),
        }
        if is_enough(&tally) {
            break;
        }
    }
    tally
}

/// Checks that no value was given out twice, and that the `counter` has each addition once.
#[track_caller]
pub fn check(tallies: &[Tally], counter: u64) {
    let mut found: Vec<_> = tallies.iter().flat_map(|tally| &tally.found).copied().collect();
    let (known, unknown) = (found.len() as u64, tallies.iter().map(|it| it.unknown).sum::<u64>());
    found.sort_unstable();
    assert!(found.is_sorted_by(|a, b| a < b), "two additions found the same value");
    assert!(found.last().is_some_and(|&last| last < counter), "an addition is missing");
    assert!(
        (known..=known + unknown).contains(&counter),
        "{counter} after {known} and perhaps {unknown} more"
    );
    println!(
        "{known} additions succeeded, and {} of {unknown} with an unknown outcome",
        counter - known
    );
}
