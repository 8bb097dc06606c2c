//! Mapping more of a socket's memory, as this process comes to use it.

use rds_proto::client::{Extent, MAPPING_BYTES};

use crate::endpoint::Side;
use crate::error::Result;
use crate::handover::fetch_files;
use crate::notifier::Notifier;
use crate::sys::{Descriptor, RegionMemory};
use crate::wait::Mode;

/// The part of a socket that maps its rings, its regions and the board. Where that takes a
/// descriptor from the daemon, the mode limits the wait for it.
#[derive(Clone, Copy)]
pub(crate) struct Footprint<'a>(pub Notifier<'a>, pub Mode);

impl Footprint<'_> {
    /// Maps more of a ring, and says whether there was more.
    #[cold]
    pub fn widen_ring(self, side: Side) -> Result<bool> {
        let window = self.0.endpoint().ring_window(side);
        Ok(!window.is_whole() && window.widen(|| self.mapping_file()).map(|()| true)?)
    }

    /// Maps the board's maps that are in use. If that fails, some sends ignore congestion, and the
    /// daemon holds them back instead.
    #[inline(always)]
    pub fn cover_board(self) {
        if !self.0.endpoint().board().is_whole() {
            self.widen_board();
        }
    }

    #[cold]
    fn widen_board(self) {
        let (endpoint, file) = (self.0.endpoint(), || self.files().map(|[_, board]| board));
        let window = endpoint.board_window();
        while !endpoint.board().is_whole() && !window.is_whole() && window.widen(file).is_ok() {}
    }

    /// The memory of a region that the daemon has just allocated, which shows that the file has it.
    pub fn map_region(self, region: Extent) -> Result<RegionMemory> {
        let range = MAPPING_BYTES + region.range().start..MAPPING_BYTES + region.range().end;
        let window = self.0.endpoint().ring_window(Side::Receive);
        let map = window.map_other(range, || self.mapping_file())?;
        Ok(RegionMemory::new(map, region))
    }

    fn mapping_file(self) -> Result<Descriptor> {
        self.files().map(|[mapping, _]| mapping)
    }

    fn files(self) -> Result<[Descriptor; 2]> {
        fetch_files(self.0.fd()?, self.1).inspect(|_| self.0.restore_plug())
    }
}
