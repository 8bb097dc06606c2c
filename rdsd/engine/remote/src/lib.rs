//! Remote memory: the regions in clients' arenas, and the offers of them that peers may reach.
//!
//! None of it is stored. A restart ends every offer, and a region is made again when its client
//! next uses it.
#![forbid(unsafe_code)]

mod offers;
mod quota;
mod region;

use std::io;

pub use offers::{OfferGuard, Offers, Place};
pub use quota::{Payer, Quota};
use rds_proto::client::Refusal;
use rdsd_base::RegistrationError;
pub use region::{Region, Regions};

/// Why a region or an offer could not be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The refusal itself says all there is to say.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The client's arena could not be mapped.
    #[error("cannot map a socket's regions: {0}")]
    Arena(io::Error),
    /// The HCA would not take the memory.
    #[error(transparent)]
    Registration(#[from] RegistrationError),
}

impl Error {
    /// What the client is told.
    pub fn refusal(&self) -> Refusal {
        match self {
            Self::Refused(refusal) => *refusal,
            Self::Arena(_) => Refusal::Resources,
            Self::Registration(_) => Refusal::Registration,
        }
    }
}

#[cfg(test)]
mod tests;
