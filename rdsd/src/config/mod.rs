//! Flags and the configuration file, and how they become [`Settings`].

mod file;
mod flags;
mod keys;
mod lenient;
#[cfg(test)]
mod reference;
mod tenants;
#[cfg(test)]
mod tests;
mod value;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use rds_proto::client::SOCKET_PATH_VARIABLE;

pub use file::ConfigErrors;
pub use flags::Flags;
use keys::{AppliedBy, KEYS};

use rdsd_runtime::settings::{CREDENTIALS_VARIABLE, SecurityMode, Selector, Settings};

/// Read if it exists, unless `--config` names another.
pub const DEFAULT_PATH: &str = "/etc/rdsd/rdsd.toml";

/// The name of the systemd credential that is the key file, unless the configuration names another.
const CREDENTIAL: &str = "cluster.key";

/// The most that `timeouts.shutdown` may be.
pub const MAX_SHUTDOWN: Duration = Duration::from_secs(60);

/// The settings that result from the defaults, the file and the flags.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// What the daemon's core reads.
    pub settings: Settings,
    /// Where to serve metrics over HTTP.
    pub metrics_listen: Option<SocketAddr>,
    /// The file that was read, if there was one.
    pub file: Option<PathBuf>,
}

fn has_interface_or_label(name: &str) -> bool {
    nix::ifaddrs::getifaddrs().is_ok_and(|mut all| all.any(|it| it.interface_name == name))
}

impl Config {
    /// Starts from the defaults, then applies the file, and then the flags.
    pub fn load(flags: &Flags) -> Result<Self, ConfigErrors> {
        Self::load_beside(flags, None)
    }

    /// The same, with the tenants' sockets beside that of the daemon that is `running`.
    fn load_beside(flags: &Flags, running: Option<&Self>) -> Result<Self, ConfigErrors> {
        let mut config = Self::default();
        if let Some(path) = env::var_os(SOCKET_PATH_VARIABLE).filter(|path| !path.is_empty()) {
            config.settings.socket = path.into();
        }
        let path = flags.config.as_deref().unwrap_or(Path::new(DEFAULT_PATH));
        match file::read(path) {
            Ok(bytes) => {
                file::apply(path, &bytes, &mut config)?;
                config.file = Some(path.into());
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound && flags.config.is_none() => {}
            Err(error) => {
                return Err(ConfigErrors::of_whole_file(
                    path,
                    format_args!("cannot read it: {error}"),
                ));
            }
        }
        flags.apply(&mut config.settings);
        config.find_key_file(path)?;
        let main_socket = running.unwrap_or(&config).settings.socket.clone();
        tenants::complete(&mut config.settings, &main_socket)
            .map_err(|it| ConfigErrors::of_whole_file(path, it))?;
        Ok(config)
    }

    fn find_key_file(&mut self, config_path: &Path) -> Result<(), ConfigErrors> {
        let security = &mut self.settings.security;
        let credential =
            env::var_os(CREDENTIALS_VARIABLE).map(|it| Path::new(&it).join(CREDENTIAL));
        // systemd 252 hides the daemon's credentials from the check that comes before a reload.
        let may_be_hidden = credential.is_some() && env::var_os("MAINPID").is_some();
        security.key_file = match (&security.key_file, config_path.parent()) {
            (Some(named), Some(directory)) => Some(directory.join(named)),
            _ => credential.filter(|path| path.exists()),
        };
        if security.key_file.is_none() && security.mode() != SecurityMode::Off && !may_be_hidden {
            let cause = format!(
                "security.mode is {}, but the cluster key is missing: set key_file under [security], \
                 or give the service the credential {CREDENTIAL}",
                security.mode()
            );
            return Err(ConfigErrors::of_whole_file(config_path, cause));
        }
        Ok(())
    }

    /// A line of TOML for each setting that is not the default.
    pub fn non_default_lines(&self) -> Vec<String> {
        let defaults = Self::default();
        let changed = KEYS.iter().filter(|key| (key.show)(self) != (key.show)(&defaults));
        let lines = changed.map(|key| format!("{} = {}", key.name, (key.show)(self)));
        lines.chain(tenants::lines(&self.settings)).collect()
    }

    /// Warnings about settings that are valid, but probably not what was meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut doubts: Vec<_> = tenants::warnings(&self.settings).collect();
        for (key, selectors) in [("tcp", &self.settings.tcp), ("paths", &self.settings.paths)] {
            for selector in selectors {
                if let Selector::Interface(name) = selector
                    && !has_interface_or_label(name)
                {
                    doubts.push(format!("{key}: this host has no interface {name:?} just now"));
                }
            }
        }
        doubts
    }

    /// Reads the file again, and logs what changes and what cannot. Gives the running settings
    /// with the live changes made, or nothing if the file is bad.
    pub fn reload(&self, flags: &Flags) -> Option<Settings> {
        let wanted = Self::load_beside(flags, Some(self))
            .inspect_err(|errors| {
                errors.lines().for_each(|line| tracing::error!("{line}"));
                tracing::error!("not reloaded: the running settings stay as they are");
            })
            .ok()?;
        let mut next = self.clone();
        for key in KEYS {
            let (name, old, new) = (key.name, (key.show)(self), (key.show)(&wanted));
            match key.applied_by {
                _ if old == new => {}
                AppliedBy::Reload => {
                    (key.copy)(&wanted, &mut next);
                    tracing::info!("{name} is now {new}, and was {old}");
                }
                AppliedBy::Restart => tracing::warn!("{name} stays {old}: {new} needs a restart"),
            }
        }
        let [old, new] = [self, &wanted].map(|config| tenants::lines(&config.settings));
        old.iter().filter(|it| !new.contains(it)).for_each(|it| tracing::info!("no longer: {it}"));
        new.iter().filter(|it| !old.contains(it)).for_each(|it| tracing::info!("now: {it}"));
        next.settings.tenants.clone_from(&wanted.settings.tenants);
        wanted.warnings().iter().for_each(|doubt| tracing::warn!("{doubt}"));
        tracing::info!("reloaded the configuration");
        Some(next.settings)
    }
}
