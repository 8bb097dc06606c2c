//! The daemon as the commands see it, and addresses as people type them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs, UdpSocket};
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result};
use rds::{Socket, Transport};
use rds_proto::Host;
use rds_proto::admin::{PathState, Session, Status};

/// A host, with a port if one was given.
#[derive(Clone, Debug)]
pub struct Peer {
    typed: String,
    first: SocketAddr,
    others: Vec<SocketAddr>,
}

impl Peer {
    /// Reads a host and a port, which is required.
    pub fn with_port(text: &str) -> Result<Self, String> {
        let peer: Self = text.parse()?;
        if peer.first.port() == 0 {
            return Err("it needs a port, as in 192.0.2.1:4000 or [2001:db8::1]:4000".into());
        }
        Ok(peer)
    }

    /// Every address that its name resolves to.
    pub fn candidates(&self) -> Vec<SocketAddr> {
        [&[self.first], &self.others[..]].concat()
    }
}

impl FromStr for Peer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                (host, port.parse().map_err(|_| format!("{port:?} is not a port"))?)
            }
            _ => (text, 0),
        };
        let host = host.trim_start_matches('[').trim_end_matches(']');
        let found = (host, port).to_socket_addrs().map_err(|error| error.to_string())?;
        let mut addresses = Vec::new();
        for address in found {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        let (&first, others) = addresses.split_first().ok_or("that name has no address")?;
        Ok(Self { typed: text.into(), first, others: others.into() })
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&rds_text::terminal::escape_controls(&self.typed))
    }
}

/// The two ends of some traffic.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

/// The daemon, known by the path of its socket.
#[derive(Debug)]
pub struct Daemon {
    pub path: PathBuf,
}

impl Daemon {
    pub fn status(&self) -> rds::Result<Status> {
        rds_client::admin::status(&self.path)
    }

    pub fn bind(&self, address: impl ToSocketAddrs) -> rds::Result<Socket> {
        Socket::options().daemon(&self.path).bind(address)
    }

    /// Picks the local address for talking to `peer`, unless `from` names it.
    pub fn route(&self, peer: &Peer, from: Option<&Peer>) -> Result<Route> {
        let remotes = peer.candidates();
        if let Some(from) = from {
            let pair = |local: SocketAddr| {
                let remote = remotes.iter().find(|remote| remote.is_ipv4() == local.is_ipv4())?;
                Some(Route { local, remote: *remote })
            };
            let route = from.candidates().into_iter().find_map(pair);
            return route
                .with_context(|| format!("{from} and {peer} are of different IP versions"));
        }
        let status = self.status()?;
        let source =
            |remote| failed_over_source(&status, remote).or(served_source(&status, remote));
        let served = |&remote| Some(Route { local: source(remote)?, remote });
        match remotes.iter().find_map(served) {
            Some(route) => Ok(route),
            // Binding or sending will then say why the daemon cannot use that address.
            None => match kernel_source(peer.first) {
                Ok(local) => Ok(Route { local, remote: peer.first }),
                Err(error) => Err(error).context(format!("this host has no route to {peer}")),
            },
        }
    }

    /// The session that carries `route`, if the daemon answers and has one.
    pub fn session(&self, route: Route) -> Option<Session> {
        let mut sessions = self.status().ok()?.sessions.into_iter();
        sessions.find(|session| {
            (session.local, session.remote) == (route.local.ip(), route.remote.ip())
        })
    }

    /// The last error of `route`'s session, as a clause to append.
    pub fn last_error_suffix(&self, route: Route) -> String {
        let down = self.session(route).filter(|s| s.state != rds_proto::admin::SessionState::Up);
        down.and_then(|session| session.last_error)
            .map(|why| format!(": {why}"))
            .unwrap_or_default()
    }
}

/// The source address that the kernel's routing table picks. Connecting a UDP socket sends nothing.
pub fn kernel_source(mut remote: SocketAddr) -> std::io::Result<SocketAddr> {
    let any: IpAddr =
        if remote.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    remote.set_port(rds_proto::wire::TCP_PORT);
    let probe = UdpSocket::bind((any, 0))?;
    probe.connect(remote)?;
    Ok(match probe.local_addr()? {
        SocketAddr::V6(local) => SocketAddrV6::new(*local.ip(), 0, 0, local.scope_id()).into(),
        local => (local.ip(), 0).into(),
    })
}

/// The local address of a session with `remote` that has left its own rail. The routing table then
/// has no way there, or one from another address.
fn failed_over_source(status: &Status, remote: SocketAddr) -> Option<SocketAddr> {
    let session = status.sessions.iter().find(|session| {
        let mut own = session.paths.iter().filter(|it| it.path.local == session.local).peekable();
        session.remote == remote.ip()
            && session.path.is_some()
            && own.peek().is_some()
            && own.all(|it| it.state == PathState::Down)
    })?;
    Some((session.local, 0).into())
}

/// The best of the daemon's addresses for reaching `remote`.
fn served_source(status: &Status, remote: SocketAddr) -> Option<SocketAddr> {
    let routed = kernel_source(remote).ok().map(Host::from);
    // A tenant's container may have no network, since the daemon's routes are the ones that count.
    if routed.is_none() && status.tenant.is_none() {
        return None;
    }
    let served = || {
        let addresses = status.addresses.iter();
        addresses.map(|own| (Host::new(own.address, own.scope), own.transport != Transport::Local))
    };
    let target = Host::from(remote);
    let alike = |host: Host| {
        let class = |host: Host| (host.ip().is_ipv4(), host.ip().is_loopback(), host.scope());
        class(host) == class(target)
    };
    let (host, _) = served()
        .find(|&(host, _)| host == target)
        .or_else(|| served().find(|&(host, reaches_peers)| Some(host) == routed && reaches_peers))
        .or_else(|| served().find(|&(host, reaches_peers)| alike(host) && reaches_peers))?;
    Some(host.with_port(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_with_and_without_ports() {
        let cases = [
            ("192.0.2.1", "192.0.2.1:0"),
            ("192.0.2.1:7", "192.0.2.1:7"),
            ("2001:db8::7", "[2001:db8::7]:0"),
            ("[2001:db8::1]", "[2001:db8::1]:0"),
            ("[2001:db8::1]:7", "[2001:db8::1]:7"),
            ("[fe80::1%lo]:7", "[fe80::1%1]:7"),
        ];
        for (typed, meant) in cases {
            assert_eq!(typed.parse::<Peer>().unwrap().first.to_string(), meant);
        }
        assert!("192.0.2.1:70000".parse::<Peer>().is_err());
        assert!(Peer::with_port("192.0.2.1").is_err());
    }
}
