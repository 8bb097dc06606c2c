//! The tables `[tenants.NAME]`: what their names may be, and what follows from them.

use std::collections::BTreeMap;
use std::path::Path;

use rdsd_runtime::find_group;
use rdsd_runtime::settings::{MAX_TENANTS, Settings, TenantId};

use super::keys::TENANT_KEYS;
use super::value::SocketPath;

pub const TABLE: &str = "tenants";
const MAX_NAME_BYTES: usize = 32;
/// A container that mounts the tenant's directory at /run/rdsd then needs no setting.
const SOCKET_NAME: &str = "rdsd.sock";

pub fn check_name(name: &str) -> Result<(), String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(format!("the tenant's name {name:?} must be 1 to {MAX_NAME_BYTES} letters, digits, - or _"))
}

/// Gives each tenant that names no socket one beside the main socket, and checks that none clash.
pub fn complete(settings: &mut Settings, main_socket: &Path) -> Result<(), String> {
    if settings.tenants.len() > MAX_TENANTS {
        return Err(format!("there are more than {MAX_TENANTS} tenants"));
    }
    let directory = main_socket.parent().unwrap_or(Path::new("")).join(TABLE);
    let mut sockets = BTreeMap::from([(main_socket.to_owned(), "socket".to_owned())]);
    let mut ids = BTreeMap::new();
    for (name, tenant) in &mut settings.tenants {
        let key = format!("{TABLE}.{name}.socket");
        if tenant.socket.as_os_str().is_empty() {
            tenant.socket = SocketPath::check(directory.join(name).join(SOCKET_NAME))
                .map_err(|why| format!("{key} must be set, because its default is {why}"))?;
        }
        if let Some(other) = sockets.insert(tenant.socket.clone(), key.clone()) {
            return Err(format!("{key} is the same as {other}"));
        }
        if let Some(other) = ids.insert(TenantId::of(name), name) {
            return Err(format!("the tenants {name} and {other} happen to hash alike; rename one"));
        }
    }
    Ok(())
}

/// A line of TOML for each of the tenants' settings that is not the default.
pub fn lines(settings: &Settings) -> Vec<String> {
    let mut lines = Vec::new();
    for (name, tenant) in &settings.tenants {
        let set =
            TENANT_KEYS.iter().filter(|key| (key.show)(tenant) != (key.show)(&Default::default()));
        lines
            .extend(set.map(|key| format!("{TABLE}.{name}.{} = {}", key.name, (key.show)(tenant))));
    }
    lines
}

pub fn warnings(settings: &Settings) -> impl Iterator<Item = String> {
    settings.tenants.iter().filter_map(|(name, tenant)| {
        let error = find_group(tenant.group.as_deref()?).err()?;
        Some(format!("{TABLE}.{name}.group: {error}"))
    })
}
