//! Remote memory: regions of clients' arenas, the offers that peers may reach, and transfers.
//!
//! None of it is stored. A restart ends every offer and every transfer under way, and a region is
//! made again when its client next uses it.

mod offers;
mod operation;
mod quota;
mod region;

use std::collections::HashMap;
use std::sync::Arc;

pub use offers::{Grant, Offers};
pub use operation::Operation;
use parking_lot::RwLock;
pub use quota::Quota;
use rds_proto::Host;
pub use region::{Region, Regions};

use crate::rdma::Registrar;

/// The daemon's part of remote memory.
#[derive(Default)]
#[allow(missing_docs, reason = "the types say it")]
pub struct RemoteMemory {
    pub offers: Offers,
    pub quota: Arc<Quota>,
    /// For each address that an HCA serves.
    pub registrars: RwLock<HashMap<Host, Arc<Registrar>>>,
}
