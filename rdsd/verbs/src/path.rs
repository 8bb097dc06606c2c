//! What rdsd chooses of a queue pair's path, where the CM's choice would not do.

use std::time::Duration;

use rdma_sys::ibv_qp_attr;

/// The delay of each RNR timer code from 1 on. Code 0 is the longest.
const RNR_MICROS: [u32; 31] = [
    10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920, 2560, 3840, 5120, 7680,
    10_240, 15_360, 20_480, 30_720, 40_960, 61_440, 81_920, 122_880, 163_840, 245_760, 327_680,
    491_520,
];
/// The ack time-out of code n is this, doubled n times. Code 0 means none.
const ACK_TIMEOUT_UNIT_NANOS: u128 = 4096;

/// How this end of a connection sends and waits. Each time is rounded up to one that an HCA has.
#[derive(Clone, Copy, Debug)]
pub struct PathSettings {
    /// How long the peer pauses when a SEND has found no receive here.
    pub rnr_timer: Duration,
    /// How long this end waits for an ack before it sends a packet again.
    pub ack_timeout: Duration,
    /// Whether the peer may READ and WRITE from the start.
    pub has_remote_access: bool,
    /// The service level, of 4 bits, unless the CM's is to stay.
    pub service_level: Option<u8>,
    /// The traffic class in the network header, unless the CM's is to stay.
    pub traffic_class: Option<u8>,
}

impl PathSettings {
    pub(crate) fn apply_to_receiving(&self, attr: &mut ibv_qp_attr) {
        attr.min_rnr_timer = rnr_timer_code(self.rnr_timer);
        let address = &mut attr.ah_attr;
        address.sl = self.service_level.unwrap_or(address.sl);
        address.grh.traffic_class = self.traffic_class.unwrap_or(address.grh.traffic_class);
    }

    pub(crate) fn apply_to_sending(&self, attr: &mut ibv_qp_attr) {
        attr.timeout = ack_timeout_code(self.ack_timeout);
    }
}

fn rnr_timer_code(delay: Duration) -> u8 {
    let index = RNR_MICROS.iter().position(|&micros| Duration::from_micros(micros.into()) >= delay);
    index.map_or(0, |index| index as u8 + 1)
}

fn ack_timeout_code(timeout: Duration) -> u8 {
    (1..31).find(|code| ACK_TIMEOUT_UNIT_NANOS << code >= timeout.as_nanos()).unwrap_or(31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_rounded_up_to_infiniband_s_codes() {
        let micros = Duration::from_micros;
        assert_eq!([0, 10, 11, 320, 491_521].map(micros).map(rnr_timer_code), [1, 1, 2, 10, 0]);
        assert_eq!(
            [0, 67_000, 67_200, 2_000_000].map(micros).map(ack_timeout_code),
            [1, 14, 15, 19]
        );
    }
}
