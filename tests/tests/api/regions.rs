//! Threads that share a region.

use std::thread;

use crate::{bind, start};

const ROUNDS: u32 = 200_000;

#[test]
fn threads_that_copy_into_neighbouring_bytes_keep_their_own() {
    let daemon = start();
    let socket = bind(&daemon);
    let region = socket.allocate_region(13).unwrap();
    thread::scope(|scope| {
        for offset in [1, 5, 9] {
            let region = &region;
            scope.spawn(move || {
                for round in 0..ROUNDS {
                    let mut found = [0; 4];
                    region.copy_in(offset, &round.to_ne_bytes());
                    region.copy_out(offset, &mut found);
                    assert_eq!(u32::from_ne_bytes(found), round);
                }
            });
        }
    });
}

#[test]
fn overlapping_copies_give_only_bytes_that_somebody_wrote() {
    const LENGTH: usize = 1001;
    let daemon = start();
    let socket = bind(&daemon);
    let mut region = socket.allocate_region(LENGTH + 3).unwrap();
    thread::scope(|scope| {
        for byte in [0x0f, 0xf0] {
            let region = &region;
            scope.spawn(move || {
                let mut found = [0; LENGTH];
                for _ in 0..ROUNDS / 100 {
                    region.copy_in(3, &[byte; LENGTH]);
                    region.copy_out(3, &mut found);
                    assert!(found.iter().all(|byte| [0x0f, 0xf0].contains(byte)));
                }
            });
        }
    });
    assert_eq!(region.get_mut().unwrap()[..3], [0; 3]);
}

#[test]
fn a_copy_past_the_end_panics_even_within_the_last_word() {
    let daemon = start();
    let socket = bind(&daemon);
    let region = socket.allocate_region(13).unwrap();
    thread::scope(|scope| {
        assert!(scope.spawn(|| region.copy_in(10, &[1; 4])).join().is_err());
        assert!(scope.spawn(|| region.copy_out(14, &mut [])).join().is_err());
    });
}
