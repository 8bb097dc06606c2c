//! The real cluster keys, with a watch on what they decrypt.

use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use rds_proto::admin::SecurityMode;
use rds_proto::wire::{KeyId, StreamBuffer};
use rdsd_base::{Cipher, Dialler, Key, KeyFault, Policy, Security};
use rdsd_keys::ClusterKey;

use crate::link::Tap;
use crate::scenario::{once_in, pick};

static KEYS: LazyLock<[Arc<ClusterKey>; 3]> =
    LazyLock::new(|| [1, 2, 3].map(|byte| ClusterKey::new(&[byte; 32])));

/// The settings of a daemon whose key file has these of the three keys that there are.
pub fn security(mode: SecurityMode, keys: &[usize]) -> Security {
    let keys = keys.iter().filter(|_| mode != SecurityMode::Off);
    let keys = keys.map(|&index| KEYS[index].clone() as _).collect();
    Security { mode, keys, max_unproved_streams: 8, ..Security::default() }
}

/// Those of some stage of a roll-out or a rotation, or of one that has gone wrong.
pub(crate) fn any_security(rng: &mut Rng, modes: &[SecurityMode]) -> Security {
    let keys = pick::<&[_]>(rng, &[&[0], &[0], &[1, 0], &[1, 0], &[0, 1], &[1], &[2]]);
    Security { rdma_authenticates_only: once_in(rng, 3), ..security(pick(rng, modes), keys) }
}

/// Has the frames of encrypted links recorded by `tap`, as those of the others are.
pub(crate) fn tapped(mut policy: Policy, tap: &Tap) -> Policy {
    for key in &mut policy.security.keys {
        *key = Arc::new(TappedKey(key.clone(), tap.clone()));
    }
    policy
}

struct TappedKey(Arc<dyn Key>, Tap);

impl Key for TappedKey {
    fn id(&self) -> KeyId {
        self.0.id()
    }

    fn start(&self, dialler: Dialler, prologue: &[u8]) -> Result<Box<dyn Cipher>, KeyFault> {
        let cipher = self.0.start(dialler, prologue)?;
        Ok(Box::new(TappedCipher { cipher, opened: StreamBuffer::default(), tap: self.1.clone() }))
    }
}

struct TappedCipher {
    cipher: Box<dyn Cipher>,
    opened: StreamBuffer,
    tap: Tap,
}

impl Cipher for TappedCipher {
    fn is_proved(&self) -> bool {
        self.cipher.is_proved()
    }

    fn open(&mut self, records: &[u8], take: &mut dyn FnMut(&[u8])) -> Result<(), KeyFault> {
        self.cipher.open(records, &mut |plaintext| {
            let tapped = self.opened.push(plaintext, |header, payload| {
                self.tap.record(header, payload);
                Ok(ControlFlow::Continue(()))
            });
            tapped.expect("a member has sent it");
            take(plaintext);
        })
    }

    fn seal(&mut self, plaintext: &[u8], records: &mut Vec<u8>) -> Result<(), KeyFault> {
        self.cipher.seal(plaintext, records)
    }
}
