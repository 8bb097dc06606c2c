use std::collections::VecDeque;

use fastrand::Rng;

use super::*;
use crate::pool::Budget;

const ACCOUNT: Account = Account { purpose: Purpose::Send, uid: 1000 };

type Model = VecDeque<(Vec<u64>, Vec<u8>)>;

fn storage_on(state: State) -> Storage {
    Storage { pool: Pool::new(Arc::clone(state.file()), state.block_area(), 0), state }
}

fn contents(log: &Log) -> Model {
    let read = |record: Record| {
        let mut payload = Vec::new();
        for (offset, piece) in log.payload(&record) {
            assert_eq!(offset % FRAGMENT_BYTES, 0, "a fragment straddles two blocks");
            piece.view().append_to(&mut payload);
        }
        (log.head_words(&record).iter().map(|word| word.load(Relaxed)).collect(), payload)
    };
    log.records().map(read).collect()
}

#[test]
fn a_log_keeps_its_records_through_recovery_and_rewriting() {
    for seed in 0..8 {
        let mut rng = Rng::with_seed(seed);
        let mut storage = storage_on(State::create().unwrap());
        let (mut log, mut model) = (Log::default(), Model::new());
        for _ in 0..300 {
            match rng.u8(..20) {
                0 => {
                    let root = log.root();
                    storage = storage_on(storage.state);
                    log = Log::recover(&storage, root).unwrap();
                    storage.pool.finish_recovery();
                    assert!(contents(&log) == model, "seed {seed}");
                }
                1 => {
                    let mut copy = Log::default();
                    log.records()
                        .for_each(|record| copy.append_copy(&storage, &log, &record).unwrap());
                    log = copy;
                }
                2..10 => {
                    if let Some(oldest) = log.get(log.head()) {
                        log.advance_head(oldest.next);
                        log.release();
                        model.pop_front();
                    }
                }
                _ => {
                    let near = rng.choice([0, 200, 4096, 65_300, 65_536, 200_000]).unwrap();
                    let longest =
                        if rng.u8(..50) == 0 { MAX_MESSAGE_BYTES } else { near + rng.usize(..200) };
                    let mut payload = vec![0; longest];
                    rng.fill(&mut payload);
                    let head: Vec<u64> =
                        (0..rng.usize(..=MAX_HEAD_WORDS)).map(|_| rng.u64(..)).collect();
                    log.append(&storage, ACCOUNT, &head, payload.as_slice().into()).unwrap();
                    model.push_back((head, payload));
                }
            }
        }
        assert!(contents(&log) == model, "seed {seed}");
        log.advance_head(log.tail());
        log.release();
        assert_eq!(storage.pool.used_bytes(Purpose::Send), 0, "an empty log holds a block");
    }
}

#[test]
fn a_refused_record_changes_nothing_and_other_users_go_on() {
    let storage = storage_on(State::create().unwrap());
    storage
        .pool
        .set_budget(Purpose::Send, Budget { total_bytes: 3 * BLOCK, user_bytes: 2 * BLOCK });
    let (mut log, payload) = (Log::default(), vec![7; 60_000]);
    let mut append =
        |uid| log.append(&storage, Account { uid, ..ACCOUNT }, &[], payload.as_slice().into());
    assert_eq!([append(1), append(1), append(1)], [Ok(()), Ok(()), Err(Exhausted::User)]);
    assert_eq!([append(2), append(3)], [Ok(()), Err(Exhausted::Total)]);
    assert_eq!(contents(&log).len(), 3);
}

#[test]
fn a_root_that_names_no_log_is_refused() {
    let storage = storage_on(State::create().unwrap());
    let mut log = Log::default();
    log.append(&storage, ACCOUNT, &[1], [0; 100].as_slice().into()).unwrap();
    let [head, tail, first] = log.root();
    for root in [
        [tail, head, first],
        [head, tail - 8, first],
        [head + 1, tail, first],
        [head, tail, 1 << 20],
        [head, 9 * BLOCK, first],
    ] {
        assert!(Log::recover(&storage_on(storage.state.clone()), root).is_err(), "{root:?}");
    }
}
