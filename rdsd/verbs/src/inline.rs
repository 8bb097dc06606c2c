//! Finds a device's limit on inline data, which verbs cannot tell.

use std::sync::Arc;

use crate::error::Result;
use crate::queue_pair::Handle;
use crate::{CompletionChannel, ProtectionDomain, QueuePairConfig};

/// No work request has room for this.
const IMPOSSIBLE_BYTES: u32 = 1 << 20;

/// The most inline data, up to `wanted_bytes`, that a queue pair with `send_segments` can have.
///
/// It is 0 for a device that grants whatever is asked. Such a one either ignores the inline flag and
/// reads the buffer later, as mana does, or refuses the work request, as erdma does.
pub fn inline_limit(
    domain: &Arc<ProtectionDomain>,
    channel: &Arc<CompletionChannel>,
    send_segments: u32,
    wanted_bytes: u32,
) -> Result<u32> {
    let is_granted = |inline_bytes| {
        let config = QueuePairConfig {
            token: 0,
            send_depth: 1,
            receive_depth: 1,
            send_segments,
            inline_bytes,
        };
        Handle::new(domain, channel, config).map(|(_, granted_bytes)| granted_bytes >= inline_bytes)
    };
    // If this fails the cause is something else, and must not be taken for a limit.
    is_granted(0)?;
    if is_granted(IMPOSSIBLE_BYTES) == Ok(true) {
        return Ok(0);
    }
    let (mut granted, mut refused, mut asked) = (0, wanted_bytes + 1, wanted_bytes);
    while asked > granted {
        if is_granted(asked) == Ok(true) {
            granted = asked
        } else {
            refused = asked
        }
        asked = granted.midpoint(refused);
    }
    Ok(granted)
}
