//! What an operator has granted to one container or group of programs.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use rds_proto::client::Refusal;

use crate::Limits;

/// A tenant's rules. They do not concern its own loopback, all of which it may bind.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tenant {
    /// As in the configuration.
    pub name: String,
    /// The host's addresses that it may bind.
    pub addresses: Vec<IpNet>,
    /// The ports that it may bind there. An empty list allows all.
    pub ports: Vec<RangeInclusive<u16>>,
    /// The daemon's limits, with the tenant's own in place of those for each user.
    pub limits: Limits,
}

impl Tenant {
    /// Whether it may bind some port of `address`.
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|network| network.contains(&address))
    }

    /// Names the rule that forbids a bind, if one does. Port 0 asks for any that is allowed.
    pub fn check_bind(&self, address: IpAddr, port: u16) -> Result<(), Refusal> {
        if !self.has_address(address) {
            return Err(Refusal::TenantAddress);
        }
        let has_port = self.ports.is_empty() || self.ports.iter().any(|it| it.contains(&port));
        if port == 0 || has_port { Ok(()) } else { Err(Refusal::TenantPort) }
    }
}
