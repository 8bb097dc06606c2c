//! Opening a stored state: its version, its journal and its migrations, each killed at every step.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rdsd_fakes::crash::{Killed, hook, kill_after};
use rdsd_fakes::{host, state_memory};
use rdsd_store::layout::{LogRoot, MAX_FORMER_PEERS, SendCursor, VERSION};
use rdsd_store::migration::{Migration, Plan, Progress, Step};
use rdsd_store::{
    Damage, Memory, SessionKey, SessionSlot, Slot, SocketSlot, State, Storage, Unusable, WorkerId,
    crash::set_hook,
};

const VERSION_OFFSET: usize = 8;
const SESSIONS_OFFSET: usize = 8 << 20;

fn word(memory: &Memory, offset: usize) -> &AtomicU64 {
    memory.bytes().overlay(offset)
}

fn new_state() -> (Memory, State) {
    set_hook(hook);
    let memory = state_memory();
    (memory.clone(), State::create(memory, 2))
}

#[test]
fn an_unknown_version_a_wrong_magic_number_and_a_state_that_keeps_failing_are_refused() {
    let (memory, state) = new_state();
    state.root().failed_recoveries.store(3);
    assert!(matches!(State::open(memory.clone()), Err(Unusable::KeepsFailing(3))));
    word(&memory, VERSION_OFFSET).store(3, Relaxed);
    assert!(matches!(State::open(memory.clone()), Err(Unusable::Version(3))));
    word(&memory, 0).store(0, Relaxed);
    assert!(matches!(State::open(memory), Err(Unusable::Damaged(Damage::Magic))));
}

#[test]
fn a_commit_that_is_killed_anywhere_takes_effect_whole_or_not_at_all() {
    let (socket, session) = (SocketSlot::new(1).unwrap(), SessionSlot::new(2).unwrap());
    let after = (
        SendCursor { read: 1, taken_bytes: 2 },
        LogRoot { head: 3, tail: 4, ..LogRoot::default() },
    );
    let mut outcomes = Vec::new();
    for steps in 0.. {
        let (memory, state) = new_state();
        let finished = kill_after(&mut Some(steps), || {
            let mut journal = state.worker_journal(WorkerId(63));
            journal.set(&state.socket(socket).send_cursor, after.0);
            journal.set(&state.session(session).log, after.1);
            journal.commit();
        });
        // The first recovery is killed too.
        let _ = kill_after(&mut Some(steps % 3), || State::open(memory.clone()));
        let state = State::open(memory).unwrap();
        outcomes.push((state.socket(socket).send_cursor.load(), state.session(session).log.load()));
        if finished.is_ok() {
            break;
        }
    }
    outcomes.dedup();
    assert_eq!(outcomes, [Default::default(), after]);
}

#[test]
fn a_redo_record_that_points_outside_the_tables_is_refused() {
    let (memory, state) = new_state();
    // Two steps list the change, and the third commits it.
    let killed = kill_after(&mut Some(2), || {
        let mut journal = state.conductor_journal();
        journal.set(&state.root().incarnation, 9);
        journal.commit();
    });
    assert_eq!(killed, Err(Killed));
    assert!(matches!(State::open(memory), Err(Unusable::Damaged(Damage::RedoRecord))));
}

const RECORDS: usize = 3;

fn record_words(record: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..32).map(move |word| SESSIONS_OFFSET + record * 256 + word * 8)
}

/// Rewrites one record in each step, with whatever `change` makes of its words in reverse order.
/// Doing a step twice, by halves or not at all would each give another result.
fn rewrite(step: &mut Step<'_>, change: fn(u64) -> u64) -> Result<Progress, Damage> {
    let record = step.number as usize;
    for (to, from) in record_words(record).zip(record_words(record).rev()) {
        step.write(to, change(step.read(from)));
    }
    Ok(if record + 1 == RECORDS { Progress::Finished } else { Progress::Continue })
}

const TWO_LAYOUTS_ON: Plan<'static> = Plan {
    target: VERSION + 2,
    migrations: &[
        Migration { from: VERSION, step: |step| rewrite(step, |word| word + 1000) },
        Migration { from: VERSION + 1, step: |step| rewrite(step, |word| word * 3) },
    ],
};

fn all_words() -> impl Iterator<Item = usize> {
    (0..RECORDS).flat_map(record_words)
}

fn numbered_state() -> Memory {
    let (memory, _) = new_state();
    all_words().zip(0..).for_each(|(offset, value)| word(&memory, offset).store(value, Relaxed));
    memory
}

#[test]
fn a_migration_that_is_killed_at_any_step_and_then_again_ends_as_if_it_had_not_been() {
    let expected: Vec<u64> = (0..32 * RECORDS as u64).map(|word| (word + 1000) * 3).collect();
    for steps in 0.. {
        let memory = numbered_state();
        let first = kill_after(&mut Some(steps), || TWO_LAYOUTS_ON.run(&memory).unwrap());
        let _ = kill_after(&mut Some(steps * 7 % 130), || TWO_LAYOUTS_ON.run(&memory).unwrap());
        TWO_LAYOUTS_ON.run(&memory).unwrap();
        let words: Vec<u64> =
            all_words().map(|offset| word(&memory, offset).load(Relaxed)).collect();
        assert_eq!(words, expected, "killed after {steps} steps");
        assert_eq!(word(&memory, VERSION_OFFSET).load(Relaxed), VERSION + 2);
        if first.is_ok() {
            return assert!(steps > 500, "only {steps} steps: are the crash points compiled in?");
        }
    }
}

#[test]
fn a_commit_of_the_old_layout_is_finished_before_the_migration_reads_it() {
    let (memory, state) = new_state();
    let killed = kill_after(&mut Some(2), || {
        let mut journal = state.worker_journal(WorkerId(0));
        journal.set(&state.session(SessionSlot::new(0).unwrap()).transferred_through, 5);
        journal.commit();
    });
    assert_eq!(killed, Err(Killed));
    TWO_LAYOUTS_ON.run(&memory).unwrap();
    assert_eq!(word(&memory, SESSIONS_OFFSET + 16 * 8).load(Relaxed), (5 + 1000) * 3);
}

#[test]
fn a_daemon_without_the_migration_refuses_a_state_that_is_half_way() {
    let memory = numbered_state();
    assert_eq!(kill_after(&mut Some(20), || TWO_LAYOUTS_ON.run(&memory).unwrap()), Err(Killed));
    assert!(matches!(State::open(memory), Err(Unusable::Version(it)) if it == VERSION + 1));
}

#[test]
fn layout_1_opens_with_every_word_kept_wherever_its_migration_is_killed() {
    for steps in 0.. {
        let memory = numbered_state();
        word(&memory, VERSION_OFFSET).store(1, Relaxed);
        let first = kill_after(&mut Some(steps), || State::open(memory.clone()).unwrap());
        State::open(memory.clone()).unwrap();
        assert_eq!(word(&memory, VERSION_OFFSET).load(Relaxed), VERSION);
        assert!(all_words().map(|offset| word(&memory, offset).load(Relaxed)).eq(0..96));
        if first.is_ok() {
            break;
        }
    }
}

#[test]
fn a_former_peer_is_recalled_until_its_record_makes_way_and_is_then_owned_up_to() {
    let former = Storage::new(new_state().1, 0).former_peers;
    let key = SessionKey { local: host(1), remote: host(2), tos: 0 };
    former.remember(key, 7, 90);
    former.remember(key, 7, 100);
    former.remember(key.with_tos(5), 7, 200);
    former.remember(SessionKey { remote: host(3), ..key }, 7, 1);
    assert_eq!(
        (former.recall(key, 7), former.recall(key, 8)),
        ([(0, 100), (5, 200)].into(), [].into())
    );
    (3..MAX_FORMER_PEERS as u64).for_each(|other| former.remember(key, 1000 + other, 1));
    assert_eq!((former.recall(key, 7).len(), former.forgotten_below()), (2, 0));
    former.remember(key, 8, 1);
    assert_eq!((former.recall(key, 7), former.forgotten_below()), ([(5, 200)].into(), 100));
}
