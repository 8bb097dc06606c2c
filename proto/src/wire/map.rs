//! The congestion map: one bit for each port of an address.

/// The payload length of a map.
pub const MAP_BYTES: usize = 8192;

/// A map as it travels.
#[derive(Clone, PartialEq, Eq)]
pub struct CongestionMap(pub [u8; MAP_BYTES]);

impl Default for CongestionMap {
    fn default() -> Self {
        Self([0; MAP_BYTES])
    }
}

impl CongestionMap {
    /// Marks a port congested.
    pub fn set(&mut self, port: u16) {
        self.0[usize::from(port >> 3)] |= 1 << (port & 7);
    }

    /// The congested ports, in ascending order.
    pub fn ports(&self) -> impl Iterator<Item = u16> {
        (0..=u16::MAX).filter(|port| self.0[usize::from(port >> 3)] & (1 << (port & 7)) != 0)
    }
}

impl std::fmt::Debug for CongestionMap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.ports()).finish()
    }
}
