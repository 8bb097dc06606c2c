//! The account of lent payloads, which a socket's worker shares with those of its links.

use std::rc::Rc;

use loom::cell::UnsafeCell;
use rds_proto::client::Ledger;

/// Two loans on one payload, a link's and the log's. The link's ends on another thread.
#[test]
fn a_payload_is_reused_only_after_its_last_reader() {
    loom::model(|| {
        let shared = Rc::new((Ledger::default(), UnsafeCell::new(())));
        let (ledger, payload) = &*shared;
        let (entry, copy) = (ledger.open(64), shared.clone());
        ledger.share(entry);
        let link = loom::thread::spawn(move || {
            copy.1.with(|_| ());
            let _ = copy.0.end(entry);
        });
        let _ = ledger.end(entry);
        ledger.open(128);
        match ledger.oldest() {
            Some(64) => {}
            Some(128) => payload.with_mut(|_| ()),
            other => panic!("the oldest loan is not at {other:?}"),
        }
        link.join().unwrap();
    });
}

#[test]
fn a_recall_sees_that_the_last_loan_has_ended_or_is_woken() {
    loom::model(|| {
        let ledger = Rc::new(Ledger::default());
        let (entry, copy) = (ledger.open(0), ledger.clone());
        let link = loom::thread::spawn(move || copy.end(entry));
        ledger.set_recalling(true);
        let is_seen = ledger.oldest().is_none();
        assert!(link.join().unwrap() || is_seen);
    });
}
