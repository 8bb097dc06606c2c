//! The release's keys and flags. The release itself says which values they take and what they mean.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use rds_tests::{Daemon, Host, built, released, run, wait_until};

/// Each key is tried with each of these, and with its bounds.
const VALUES: &str = "0 | 1 | 17 | '33' | 1_000 | 4096 | 300000 | 64K | 300k | '1 MiB' | '3 MB' | \
    1.5G | '2 gib' | 100us | 250ms | '1.5s' | 7S | '1min 30s' | 2m | '1 h' | true | false | yes | no | \
    ON | 'off' | [] | [0] | [1, 0] | '0, 1' | 'lo' | ['LO', '192.0.2.1'] | '192.0.2.0/24, 2001:db8::/32' | \
    '/run/other.sock' | '127.0.0.1:9385' | '[::1]:9385'";

/// A key, as the release's own rdsd.toml describes it.
#[derive(Debug)]
struct Key {
    name: String,
    default: String,
    bounds: Vec<String>,
    is_applied_by_reload: bool,
}

fn released_keys() -> Vec<Key> {
    let text = fs::read_to_string(released::path("source/packaging/rdsd.toml")).unwrap();
    let (mut keys, mut table, mut takes) = (Vec::new(), String::new(), "");
    for line in text.lines() {
        if let Some(name) = line.strip_prefix('[') {
            table = name.replace(']', ".");
        } else if let Some(rest) = line.strip_prefix("# Takes ") {
            takes = rest;
        } else if let Some((name, default)) = line.split_once(" = ")
            && let Some(name) = name.strip_prefix('#').filter(|name| !name.starts_with(' '))
        {
            let (range, applied_by) = takes.split_once(". ").unwrap();
            keys.push(Key {
                name: format!("{table}{name}"),
                default: default.into(),
                bounds: range.split(" to ").map(|bound| format!("'{bound}'")).collect(),
                is_applied_by_reload: applied_by.contains("reload"),
            });
        }
    }
    assert_eq!(keys.len(), 34);
    keys
}

/// The settings that `rdsd --check` prints as differing from the defaults, if it accepts all.
fn departures(program: &Path, file: &[u8], flags: &str) -> Option<String> {
    let path = tempfile::NamedTempFile::new().unwrap();
    fs::write(&path, file).unwrap();
    let mut command = Command::new(program);
    command.env_remove("RDSD_SOCKET").args(["--check", "--config"]).arg(path.path());
    let output = command.args(flags.split_whitespace()).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let settings = text.split_inclusive('\n').filter(|line| !line.starts_with('#'));
    output.status.success().then(|| settings.collect())
}

/// If the release accepts this configuration, checks that this code reads it alike, and gives what
/// it changes. This code may write a value otherwise, so the release reads that back.
fn compare(file: &[u8], flags: &str) -> Option<String> {
    let (release, what) = (released::path("rdsd"), String::from_utf8_lossy(file));
    let old = departures(&release, file, flags)?;
    let new = departures(&built("rdsd"), file, flags);
    let new = new.unwrap_or_else(|| panic!("{what:?} {flags} is no longer accepted"));
    let is_alike = new == old || departures(&release, new.as_bytes(), "").as_ref() == Some(&old);
    assert!(is_alike, "{what:?} {flags} means {new:?}, and meant {old:?}");
    Some(old)
}

/// The lines for `key` that change it.
fn changes(key: &Key) -> impl Iterator<Item = String> {
    let values = VALUES.split(" | ").chain(key.bounds.iter().map(String::as_str));
    let lines = values.map(|value| format!("{} = {value}\n", key.name));
    lines.filter(|line| compare(line.as_bytes(), "").is_some_and(|changed| !changed.is_empty()))
}

#[test]
fn every_key_takes_the_values_that_it_took() {
    for key in released_keys() {
        assert!(changes(&key).count() > 0, "no value was tried for {key:?}");
    }
}

#[test]
fn every_default_is_the_same() {
    let line = |key: &Key| format!("{} = {}\n", key.name, key.default);
    let spelt_out: String = released_keys().iter().map(line).collect();
    let shipped = fs::read(released::path("source/packaging/rdsd.toml")).unwrap();
    for file in [spelt_out.as_bytes(), &shipped] {
        assert_eq!(departures(&built("rdsd"), file, "").as_deref(), Some(""));
    }
}

#[test]
fn a_reload_applies_the_keys_that_it_applied() {
    let mut keys = released_keys();
    // Every test's daemon has `--socket`, which overrides this key.
    keys.retain(|key| key.name != "socket");
    let daemon = Daemon::builder().on(&Host::isolated()).config("version = 1").start();
    let file: String = keys.iter().map(|key| changes(key).next().unwrap()).collect();
    fs::write(daemon.config_path(), file).unwrap();
    daemon.signal(Signal::SIGHUP);
    wait_until("the reload", || daemon.log().contains("reloaded"));
    for Key { name, is_applied_by_reload, .. } in keys {
        let verdict = if is_applied_by_reload { "is now" } else { "stays" };
        assert!(daemon.log().contains(&format!(" {name} {verdict} ")), "{name}: {}", daemon.log());
    }
}

#[test]
fn files_are_read_as_editors_save_them_and_flags_override_them() {
    let text = "\u{feff}version = 1\r\ntcp = ['lo']\r\n[workers]\r\ncount = 2 # two\r\n";
    let utf_16 =
        |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for file in [text.into(), utf_16(u16::to_le_bytes), utf_16(u16::to_be_bytes)] {
        assert!(compare(&file, "").is_some_and(|changed| changed.lines().count() == 2));
    }
    let flag_lists = [
        "--socket /run/other.sock",
        "--workers 64",
        "--tcp 192.0.2.1 --tcp 2001:db8::/32",
        "--tcp=lo,192.0.2.0/24 --workers=1 --supervise",
    ];
    for flags in flag_lists {
        assert!(compare(text.as_bytes(), flags).is_some(), "the release refuses {flags}");
    }
}

#[test]
fn every_command_and_flag_is_still_there() {
    let help = |program: &Path, command: &str| {
        run(Command::new(program).args(command.split_whitespace()).arg("--help"))
    };
    let overview = help(&released::path("rdsctl"), "");
    let listing = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = listing.map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> =
        commands.filter(|&name| name != "help").map(|it| ("rdsctl", it)).collect();
    assert_eq!(commands.len(), 12);
    for (program, command) in commands.into_iter().chain([("rdsctl", ""), ("rdsd", "")]) {
        // A flag's line starts with its short name, its long name and the name of its value.
        let [old, new] = [released::path, built].map(|find| -> BTreeSet<String> {
            let text = help(&find(program), command);
            let lines = text.lines().map(str::trim).filter(|line| line.starts_with('-'));
            let names = lines.map(|line| line.split("  ").next().unwrap());
            names.map(|it| it.split_inclusive('<').next().unwrap().to_owned()).collect()
        });
        let missing: Vec<_> = old.difference(&new).collect();
        assert!(!old.is_empty() && missing.is_empty(), "{program} {command} lacks {missing:?}");
    }
}
