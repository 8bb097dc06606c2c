use std::os::fd::AsFd;

use super::*;

fn reopen(state: &State) -> Result<State, Unusable> {
    State::open(state.file().as_fd().try_clone_to_owned().unwrap())
}

/// If this fails, the layout has changed: that takes a new version and a migration.
#[test]
fn version_1_keeps_its_offsets() {
    let state = State::create().unwrap();
    let words = [Word::INCARNATION, Word::SEQUENCE_FLOOR, Word::socket(1), Word::session(1)];
    assert_eq!(words.map(State::offset_of), [16, 56, 0x10_0100, 0x80_0100]);
    assert_eq!(Word::block_link(1).map(State::offset_of), Some(0x200_0008));
    assert_eq!(state.block_area(), 0x400_0000..0x4_0400_0000);
    assert_eq!((REDO_START, REDO_WORDS, BLOCK_BYTES), (1024, 128, 65536));
    assert_eq!(state.load_all(Word(0)), [u64::from_le_bytes(*b"rdsdstat"), 1]);
}

#[test]
fn another_version_is_never_mapped() {
    let state = State::create().unwrap();
    state.store(Word::VERSION, 2);
    assert!(matches!(reopen(&state), Err(Unusable::Version(2))));
}

#[test]
fn replay_applies_a_committed_record_and_ignores_a_listed_one() {
    let state = State::create().unwrap();
    let (mut listed, mut committed) =
        (Journal::for_worker(&state, 0), Journal::for_conductor(&state));
    listed.set(Word::socket(0), [1, 2]);
    committed.set(Word::session(0), [3, 4]);
    state.store(Word(REDO_START + MAX_WORKERS * REDO_WORDS), 2);
    let recovered = reopen(&state).unwrap();
    recovered.replay().unwrap();
    assert_eq!(
        [Word::socket(0), Word::session(0)].map(|at| recovered.load_all(at)),
        [[0, 0], [3, 4]]
    );
}

#[test]
fn a_redo_record_that_points_outside_the_slots_is_refused() {
    let state = State::create().unwrap();
    Journal::for_worker(&state, 0).set(Word::INCARNATION, [0]);
    state.store(Word(REDO_START), 1);
    assert!(matches!(state.replay(), Err(Unusable::Damaged(_))));
}
