//! Logs against a model, through recovery and rewriting.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use rds_proto::MAX_MESSAGE_BYTES;
use rds_proto::wire::FRAGMENT_BYTES;
use rdsd_store::layout::{Account, BLOCK_BYTES, LogRoot, MAX_METADATA_WORDS, Metadata, Purpose};
use rdsd_store::{
    Allowance, BlockIndex, Budget, Damage, Exhausted, Log, Principal, Record, SessionSlot, Slot,
    Storage, Uid,
};

const ACCOUNT: Account = Account::Send(Principal::User(Uid(1000)));
const BLOCK: u64 = BLOCK_BYTES as u64;

#[derive(Clone, Debug, PartialEq)]
struct Words(Vec<u64>);

impl Metadata for Words {
    type Words = Vec<u64>;

    fn to_words(&self) -> (Vec<u64>, usize) {
        (self.0.clone(), self.0.len())
    }

    fn from_words(words: &[AtomicU64], _: usize) -> Option<Self> {
        Some(Self(words.iter().map(|word| word.load(Relaxed)).collect()))
    }
}

type Model = VecDeque<(Words, Vec<u8>)>;

fn restarted(storage: &Storage) -> Storage {
    Storage::new(storage.state.clone(), 0)
}

fn contents(log: &Log<Words>) -> Model {
    let read = |record: Record| {
        let mut payload = Vec::new();
        for (offset, piece) in log.payload(&record) {
            assert_eq!(offset % FRAGMENT_BYTES, 0, "a fragment straddles two blocks");
            piece.view().append_to(&mut payload);
        }
        (log.metadata(&record), payload)
    };
    log.records().map(read).collect()
}

#[test]
fn a_log_keeps_its_records_through_recovery_and_rewriting() {
    for seed in 0..8 {
        let mut rng = Rng::with_seed(seed);
        let mut storage = rdsd_fakes::storage(2);
        let (mut log, mut model) = (Log::default(), Model::new());
        for _ in 0..300 {
            match rng.u8(..20) {
                0 => {
                    let root = log.root();
                    storage = restarted(&storage);
                    log = Log::recover(&storage, root).unwrap();
                    storage.pool.finish_recovery();
                    assert!(contents(&log) == model, "seed {seed}");
                }
                1 => {
                    let mut copy = Log::default();
                    for record in log.records() {
                        copy.append_copy(
                            &storage,
                            ACCOUNT,
                            &log.metadata(&record),
                            (&log, &record),
                        )
                        .unwrap();
                    }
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
                    let words = (0..rng.usize(..=MAX_METADATA_WORDS)).map(|_| rng.u64(..));
                    let words = Words(words.collect());
                    log.append(
                        &storage,
                        (ACCOUNT, Allowance::Whole),
                        &words,
                        payload.as_slice().into(),
                    )
                    .unwrap();
                    model.push_back((words, payload));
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
    let storage = rdsd_fakes::storage(2);
    let budget = Budget { total_bytes: 3 * BLOCK, account_bytes: 2 * BLOCK };
    storage.pool.set_budget(Purpose::Send, budget);
    let (mut log, payload) = (Log::default(), vec![7; 60_000]);
    let mut append = |uid| {
        let payer = (Account::Send(Principal::User(Uid(uid))), Allowance::Whole);
        log.append(&storage, payer, &Words(vec![]), payload.as_slice().into())
    };
    assert_eq!([append(1), append(1), append(1)], [Ok(()), Ok(()), Err(Exhausted::Account)]);
    assert_eq!([append(2), append(3)], [Ok(()), Err(Exhausted::Total)]);
    assert_eq!(contents(&log).len(), 3);
}

#[test]
fn a_short_log_pays_for_its_pages_and_not_for_a_block() {
    assert_eq!(charges_as_a_log_grows(|storage| storage), [4096, 4096, 8192, BLOCK, 2 * BLOCK]);
}

#[test]
fn a_short_log_pays_for_whole_pages_of_any_size() {
    let charges = |bytes| charges_as_a_log_grows(|storage| storage.with_page_bytes(bytes));
    assert_eq!(charges(16 << 10), [16 << 10, 16 << 10, 16 << 10, BLOCK, 2 * BLOCK]);
    assert_eq!(charges(64 << 10), [BLOCK, BLOCK, BLOCK, BLOCK, 2 * BLOCK]);
}

#[test]
fn a_short_log_changes_its_payer_only_with_the_record_that_outgrew_it() {
    let (storage, mut log) = (rdsd_fakes::storage(2), Log::default());
    let slot = SessionSlot::new(0).unwrap();
    let (stored, mut journal) =
        (&storage.state.session(slot).log, storage.state.conductor_journal());
    let charges_after_a_crash = || {
        let restarted = restarted(&storage);
        let _recovered = Log::<Words>::recover(&restarted, stored.load()).unwrap();
        [Purpose::Control, Purpose::Send].map(|purpose| restarted.pool.used_bytes(purpose))
    };
    let mut committed = [0, 0];
    for (payer, length, charges) in
        [(Account::Control(slot), 0, [4096, 0]), (ACCOUNT, 100_000, [0, 2 * BLOCK])]
    {
        let (payer, payload) = ((payer, Allowance::Whole), vec![0; length]);
        log.append(&storage, payer, &Words(vec![]), payload.as_slice().into()).unwrap();
        log.list_changes((&storage, &mut journal), stored);
        assert_eq!(charges_after_a_crash(), committed);
        journal.commit();
        assert_eq!(charges_after_a_crash(), charges);
        committed = charges;
    }
}

/// Also checks that recovery charges the same.
fn charges_as_a_log_grows(on_host: impl Fn(Storage) -> Storage) -> [u64; 5] {
    let (storage, mut log) = (on_host(rdsd_fakes::storage(2)), Log::default());
    [1, 3000, 3000, 30_000, 30_000].map(|length| {
        let (payer, payload) = ((ACCOUNT, Allowance::Whole), vec![0; length]);
        log.append(&storage, payer, &Words(vec![]), payload.as_slice().into()).unwrap();
        let restarted = on_host(restarted(&storage));
        let _recovered = Log::<Words>::recover(&restarted, log.root()).unwrap();
        let charge = storage.pool.used_bytes(Purpose::Send);
        assert_eq!(restarted.pool.used_bytes(Purpose::Send), charge);
        charge
    })
}

#[test]
fn queues_that_wait_leave_a_quarter_and_queues_that_move_leave_room_for_one_more() {
    let storage = rdsd_fakes::storage(2);
    let budget = Budget { total_bytes: 1 << 30, account_bytes: 32 * BLOCK };
    storage.pool.set_budget(Purpose::Send, budget);
    let payload = vec![7; BLOCK as usize - 8];
    let allowances = [Allowance::ThreeQuarters].into_iter().chain([Allowance::Fair; 5]);
    let fill = |allowance| {
        let (mut log, words) = (Log::default(), Words(vec![]));
        while log.append(&storage, (ACCOUNT, allowance), &words, payload.as_slice().into()).is_ok()
        {
        }
        log
    };
    let logs: Vec<_> = allowances.map(fill).collect();
    assert_eq!(Vec::from_iter(logs.iter().map(|log| log.records().count())), [24, 4, 2, 1, 1, 1]);
}

#[test]
fn empty_queues_stop_at_twice_the_budget() {
    let storage = rdsd_fakes::storage(2);
    let budget = Budget { total_bytes: 1 << 30, account_bytes: 32 * BLOCK };
    storage.pool.set_budget(Purpose::Send, budget);
    let (payload, payer) = (vec![7; BLOCK as usize - 8], (ACCOUNT, Allowance::Fair));
    let mut logs = Vec::from_iter((0..100).map(|_| Log::default()));
    let append = |log: &mut Log<_>| log.append(&storage, payer, &Words(vec![]), payload[..].into());
    assert_eq!(logs.iter_mut().map(append).filter(Result::is_ok).count(), 64);
}

#[test]
fn a_root_that_names_no_log_is_refused() {
    let storage = rdsd_fakes::storage(2);
    let mut log = Log::default();
    log.append(&storage, (ACCOUNT, Allowance::Whole), &Words(vec![1]), [0; 100].as_slice().into())
        .unwrap();
    let sound @ LogRoot { head, tail, .. } = log.root();
    for root in [
        LogRoot { head: tail, tail: head, ..sound },
        LogRoot { tail: tail - 8, ..sound },
        LogRoot { head: head + 1, ..sound },
        LogRoot { first_block: BlockIndex(1 << 20), ..sound },
        LogRoot { tail: 9 * BLOCK, ..sound },
    ] {
        let recovered = Log::<Words>::recover(&restarted(&storage), root);
        assert_eq!(recovered.err(), Some(Damage::Log), "{root:?}");
    }
}
