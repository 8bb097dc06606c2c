//! The command line.

use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Parser, ValueHint};

use super::value::{AddressSelector, Count, Scalar, SocketPath};
use rdsd_runtime::settings::{MAX_WORKERS, Selector, Settings};

/// Reliable Datagram Sockets in user space: the daemon.
#[derive(Clone, Debug, Default, Parser)]
#[command(
    name = "rdsd",
    version,
    after_help = "Flags override the configuration file. RUST_LOG sets how much is logged.\n\
                  See rdsd(8), rdsd.toml(5) and rdsctl(8)."
)]
pub struct Flags {
    /// Where clients attach [default: $RDSD_SOCKET, or /run/rdsd/rdsd.sock]
    #[arg(long, value_name = "PATH", value_hint = ValueHint::FilePath)]
    #[arg(value_parser = PathBufValueParser::new().try_map(SocketPath::check))]
    pub socket: Option<PathBuf>,

    /// Serve these of the host's addresses by TCP; may be repeated
    #[arg(long, value_name = "ADDRESS|CIDR|INTERFACE", value_delimiter = ',')]
    #[arg(value_parser = |text: &str| AddressSelector.parse(text.trim()))]
    pub tcp: Vec<Selector>,

    /// Let RDMA addresses also use TCP: for peers with no HCA, and while no RDMA path works
    #[arg(long)]
    pub tcp_fallback: bool,

    /// Let these of the host's addresses carry any session, best first; may be repeated
    #[arg(long, value_name = "ADDRESS|CIDR|INTERFACE", value_delimiter = ',')]
    #[arg(value_parser = |text: &str| AddressSelector.parse(text.trim()))]
    pub paths: Vec<Selector>,

    /// How many threads carry traffic [default: 1]
    #[arg(long, value_name = "N", value_parser = |text: &str| Count(1, MAX_WORKERS).parse(text))]
    pub workers: Option<usize>,

    /// The configuration file [default: /etc/rdsd/rdsd.toml, if it exists]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub config: Option<PathBuf>,

    /// Check the configuration, print what differs from the defaults, and exit
    #[arg(long)]
    pub check: bool,

    /// Run under a small parent that restarts the daemon with nothing lost, as systemd would. It
    /// takes over from one that is running on the same socket
    #[arg(long)]
    pub supervise: bool,

    /// Print a shell's completions, for packaging
    #[arg(long, value_name = "SHELL", hide = true)]
    pub completions: Option<clap_complete::Shell>,
}

impl Flags {
    pub(super) fn apply(&self, settings: &mut Settings) {
        if let Some(socket) = &self.socket {
            settings.socket.clone_from(socket);
        }
        if !self.tcp.is_empty() {
            settings.tcp.clone_from(&self.tcp);
        }
        settings.tcp_fallback |= self.tcp_fallback;
        if !self.paths.is_empty() {
            settings.paths.clone_from(&self.paths);
        }
        if let Some(count) = self.workers {
            settings.workers.count = count;
        }
    }
}
