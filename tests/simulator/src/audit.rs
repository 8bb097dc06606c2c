//! Checks a daemon's books against what is stored, which it reads as a recovery would.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use rds_proto::client::{BudgetKey, Kind, RING_BYTES};
use rdsd_base::Load;
use rdsd_store::layout::{BLOCK_BYTES, Body, Origin, Overflowed, Purpose, Unacknowledged, Watch};
use rdsd_store::{BlockIndex, Log, MAX_RECORD_BYTES, SocketId, Storage};

use crate::Node;

/// What the logs of a state hold.
#[derive(Default)]
struct Inventory {
    blocks: BTreeSet<BlockIndex>,
    send_bytes: u64,
    /// The same with a log's last block as the daemon has paid for it, which can be more than
    /// recovery would pay.
    paid_send_bytes: u64,
    /// The room in send logs that pings and pongs have paid for.
    control_bytes: u64,
    overflow_bytes: u64,
    /// The payload of the live messages in send logs and parked logs.
    payload_bytes: u64,
    /// Whether any message has been copied from one log to another.
    has_copies: bool,
    empty_send_logs: u64,
    /// The payload of each socket's live messages that have never been parked.
    logged_bytes: BTreeMap<SocketId, u64>,
    /// What each socket's live messages take of each destination's budget.
    budgeted_bytes: BTreeMap<(SocketId, BudgetKey), u64>,
    /// How many overflow logs hold events, and how many sockets have watches. Neither is budgeted.
    unbudgeted_logs: u64,
    /// Where each socket's lent payloads start in its ring.
    lent_offsets: BTreeMap<SocketId, Vec<u32>>,
}

impl Inventory {
    fn take(node: &Node) -> Self {
        let (state, mut logged_bytes) = (&node.stored.state, BTreeMap::new());
        let scratch = Storage::new(state.clone(), 0);
        let overflows: Vec<Log<Overflowed>> = state
            .sockets()
            .map(|slot| Log::recover(&scratch, state.socket(slot).overflow.load()))
            .collect::<Result<_, _>>()
            .expect("the stored overflow logs are sound");
        let watches: Vec<Log<Option<Watch>>> = state
            .sockets()
            .map(|slot| Log::recover(&scratch, state.socket(slot).watches.load()))
            .collect::<Result<_, _>>()
            .expect("the stored watches are sound");
        let has_events = |log: &&Log<Overflowed>| {
            log.records().any(|it| log.metadata(&it).record.kind == Kind::Nudge)
        };
        let unbudgeted_logs = overflows.iter().filter(has_events).count()
            + watches.iter().filter(|log| !log.is_empty()).count();
        let remotes = state.sessions().flat_map(|slot| [state.session(slot).remote.load(); 2]);
        let send_logs: Vec<Log<Unacknowledged>> = state
            .sessions()
            .flat_map(|slot| [&state.session(slot).log, &state.session(slot).parked])
            .map(|root| Log::recover(&scratch, root.load()))
            .collect::<Result<_, _>>()
            .expect("the stored send logs are sound");
        let (mut has_copies, mut payload_bytes) = (false, 0);
        let mut lent_offsets = BTreeMap::<_, Vec<_>>::new();
        let mut budgeted_bytes = BTreeMap::new();
        for (log, remote) in send_logs.iter().zip(remotes) {
            for record in log.records().filter(|record| !record.dead) {
                let Unacknowledged { envelope, origin, body, .. } = log.metadata(&record);
                let load @ Load { bytes, .. } = body.contents(record.length).into();
                payload_bytes += bytes;
                if let Body::Lent { ring_offset } = body {
                    let lender = envelope.owner.expect("only a socket lends");
                    lent_offsets.entry(lender).or_default().push(ring_offset);
                }
                has_copies |= origin != Origin::Sender;
                if let Some(owner) = envelope.owner.filter(|_| envelope.is_budgeted) {
                    let key = BudgetKey::of(remote, envelope.destination_port);
                    *budgeted_bytes.entry((owner, key)).or_default() += load.real_bytes();
                } else if let (Some(owner), Origin::Sender) = (envelope.owner, origin) {
                    *logged_bytes.entry(owner).or_default() += bytes;
                }
            }
        }
        let send_bytes = scratch.pool.used_bytes(Purpose::Send);
        let charged_bytes =
            node.daemon.as_ref().map_or(0, |it| it.engine.pool().used_bytes(Purpose::Send));
        let last_blocks = send_logs.iter().filter(|log| !log.is_empty()).count();
        let inventory = Self {
            blocks: scratch.pool.blocks_in_use().into_iter().collect(),
            send_bytes,
            paid_send_bytes: charged_bytes
                .clamp(send_bytes, send_bytes + (last_blocks * BLOCK_BYTES) as u64),
            control_bytes: scratch.pool.used_bytes(Purpose::Control),
            overflow_bytes: scratch.pool.used_bytes(Purpose::Overflow),
            payload_bytes,
            has_copies,
            empty_send_logs: send_logs.iter().step_by(2).filter(|log| log.is_empty()).count()
                as u64,
            logged_bytes,
            budgeted_bytes,
            unbudgeted_logs: unbudgeted_logs as u64,
            lent_offsets,
        };
        drop((overflows, watches, send_logs));
        inventory
    }
}

/// Checks one node between its steps. A fault that it finds is a panic.
#[derive(Default)]
pub struct Auditor {
    inventory: Inventory,
    /// How many crash points the node had passed when that was taken.
    taken_at: u64,
    /// The most payload that send logs have held since they last had no copies.
    peak_payload_bytes: u64,
    /// Whether a payload has been lent. A ring may then be given back later than it was drained.
    has_lent: bool,
}

impl Auditor {
    /// Checks that memory is within its limits, and that no block or credit has leaked.
    pub fn check(&mut self, node: &Node) {
        self.check_blocks(node);
        self.check_credit(node);
    }

    /// The part of that which holds even if clients write nonsense in their mappings.
    pub fn check_blocks(&mut self, node: &Node) {
        let (Some(daemon), host) = (&node.daemon, node.host) else { return };
        if std::mem::replace(&mut self.taken_at, node.steps) != node.steps {
            let before = std::mem::replace(&mut self.inventory, Inventory::take(node));
            self.check_growth(node, &before);
        }

        let mut reachable = self.inventory.blocks.clone();
        node.ends.iter().for_each(|end| reachable.extend(&end.own().held_blocks));
        reachable.extend(daemon.outbox_blocks());
        let in_use = BTreeSet::from_iter(daemon.engine.pool().blocks_in_use());
        assert_eq!(in_use, reachable, "{host}: the blocks in use are not those of logs and links");
    }

    fn check_credit(&mut self, node: &Node) {
        let (Some(_), host) = (&node.daemon, node.host) else { return };
        for (&slot, socket) in &node.stored.sockets {
            let stored = node.stored.state.socket(slot);
            let logged = stored.id.load().and_then(|id| self.inventory.logged_bytes.get(&id));
            let (taken, drained) = (stored.send_cursor.load(), &socket.mapping().header.drained);
            assert_eq!(
                drained.credited_bytes.load(Relaxed),
                taken.taken_bytes - logged.unwrap_or(&0),
                "{host}: the credit of {slot:?} is not what was taken less what is logged"
            );
            let (id, released) = (stored.id.load(), drained.read.load(Relaxed));
            for ((_, key), &bytes) in
                self.inventory.budgeted_bytes.iter().filter(|((it, _), _)| Some(*it) == id)
            {
                let charged = socket
                    .mapping()
                    .header
                    .budgets
                    .find(*key)
                    .map(|it| u64::from(it.logged_bytes()));
                assert_eq!(
                    charged,
                    Some(bytes),
                    "{host}: a budget of {slot:?} is not charged what is logged"
                );
            }
            let held_bytes =
                taken.read.checked_sub(released).expect("only what was taken is freed");
            self.has_lent =
                self.has_lent || held_bytes > 0 && node.status().counters["messages_lent"] > 0;
            assert!(
                held_bytes == 0 || self.has_lent,
                "{host}: {slot:?} has not been given back what was taken from its ring"
            );
            for &offset in
                id.and_then(|id| self.inventory.lent_offsets.get(&id)).into_iter().flatten()
            {
                let distance = u64::from(offset).wrapping_sub(released) % RING_BYTES as u64;
                assert!(distance < held_bytes, "{host}: {slot:?} may overwrite a lent payload");
            }
        }
        for lender in self.inventory.lent_offsets.keys() {
            let is_lender = |&slot| node.stored.state.socket(slot).id.load() == Some(*lender);
            assert!(
                node.stored.sockets.keys().any(is_lender),
                "{host}: a loan has outlived its ring"
            );
        }
    }

    /// A reload may lower a limit below what is held, so only growth is held against it.
    fn check_growth(&mut self, node: &Node, before: &Inventory) {
        let (limits, now) = (&node.policy.limits, &self.inventory);
        // However low a limit is, it admits one message, and one more to each empty send log.
        let most = |limit: u64, before: u64| limit.max(MAX_RECORD_BYTES).max(before);
        let admitted =
            |held| most(limits.send_bytes, held) + before.empty_send_logs * MAX_RECORD_BYTES;
        // A message that moves is paid for twice, until the blocks of its old log are freed.
        let earlier_peak_bytes = if before.has_copies { self.peak_payload_bytes } else { 0 };
        self.peak_payload_bytes = earlier_peak_bytes.max(before.payload_bytes);
        let most_send_bytes = match now.has_copies {
            true => before.paid_send_bytes.max(2 * admitted(self.peak_payload_bytes)),
            false => admitted(before.paid_send_bytes),
        };
        // Over a lowered limit, messages may still fill the room that is paid for already.
        let paid_bytes = if now.send_bytes <= before.paid_send_bytes {
            now.send_bytes + now.control_bytes
        } else {
            0
        };
        let most_payload_bytes = admitted(before.payload_bytes).max(paid_bytes);
        for (what, bytes, most_bytes) in [
            ("unacknowledged messages", now.payload_bytes, most_payload_bytes),
            ("send logs", now.send_bytes, most_send_bytes),
            (
                "overflow logs",
                now.overflow_bytes,
                most(limits.overflow_bytes, before.overflow_bytes)
                    + now.unbudgeted_logs * BLOCK_BYTES as u64,
            ),
        ] {
            assert!(
                bytes <= most_bytes,
                "{}: {what} grew to {bytes}, over {most_bytes}",
                node.host
            );
        }
    }
}
