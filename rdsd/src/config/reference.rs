//! Keeps the shipped file, the manual's tables and the man page equal to the tables in the code.
//!
//! `RDS_TEST_REWRITE=1 cargo test -p rdsd reference` brings them up to date.

use std::path::Path;
use std::{env, fs};

use rds_proto::counters::{Counter, Scope};
use rds_text::metrics::GAUGES;

use super::Config;
use super::keys::{AppliedBy, KEYS, Key, TENANT_KEYS};

/// Checks what `file` has between the line that ends in `begin` and the next that starts with `end`.
fn check(file: &str, begin: &str, end: &str, expected: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(file);
    let text = fs::read_to_string(&path).unwrap();
    let (before, rest) = text.split_once(&format!("{begin}\n")).expect(begin);
    let (found, after) = if end.is_empty() { (rest, "") } else { rest.split_once(end).expect(end) };
    if env::var_os("RDS_TEST_REWRITE").is_some() {
        fs::write(path, format!("{before}{begin}\n{expected}{end}{after}")).unwrap();
    } else {
        assert!(
            found == expected,
            "{file} is stale: RDS_TEST_REWRITE=1 cargo test -p rdsd reference"
        );
    }
}

fn default_of<T: Default>(key: &Key<T>) -> String {
    (key.show)(&T::default())
}

fn applied_by(key: &Key) -> &'static str {
    match key.applied_by {
        AppliedBy::Reload => "reload",
        AppliedBy::Restart => "restart",
    }
}

#[test]
fn the_shipped_file_lists_every_default() {
    let (mut text, mut current) = (String::new(), "");
    for key in KEYS {
        let (table, name) = key.name.split_once('.').unwrap_or(("", key.name));
        if std::mem::replace(&mut current, table) != table {
            text += &format!("\n[{table}]\n");
        }
        let (help, accepts, when) = (key.help, (key.accepts)(), applied_by(key));
        text += &format!("\n# {help}\n# Takes {accepts}. A {when} applies it.\n");
        text += &format!("#{name} = {}\n", default_of(key));
    }
    text += "\n# A further client socket, for one container or group of programs. A reload applies it.\n";
    text += "#[tenants.NAME]\n";
    for key in TENANT_KEYS {
        let (name, help, accepts) = (key.name, key.help, (key.accepts)());
        text += &format!("\n# {help}\n# Takes {accepts}.\n#{name} = {}\n", default_of(key));
    }
    check("packaging/rdsd.toml", "version = 1", "", &text);
    let uncommented = text.replace("\n# ", "\n## ").replace("\n#", "\n");
    let mut defaults = Config::default();
    defaults.settings.tenants.insert("NAME".into(), Default::default());
    assert_eq!(super::tests::parse(uncommented), Ok(defaults));
}

#[test]
fn the_manual_lists_every_key() {
    let rows = KEYS.iter().map(|key| {
        let (default, accepts, when) = (default_of(key), (key.accepts)(), applied_by(key));
        format!("| `{}` | `{default}` | {accepts} | {when} | {} |\n", key.name, key.help)
    });
    let head = "| Key | Default | Takes | Applied by | Meaning |\n|---|---|---|---|---|\n";
    let table = head.to_owned() + &rows.collect::<String>();
    check("docs/configuration.md", "<!-- keys -->", "<!-- end -->", &table);

    let row = |key: &Key<_>| format!("| `{}` | {} | {} |\n", key.name, (key.accepts)(), key.help);
    let table = "| Key | Takes | Meaning |\n|---|---|---|\n".to_owned();
    let table = table + &TENANT_KEYS.iter().map(row).collect::<String>();
    check("docs/configuration.md", "<!-- tenants -->", "<!-- end -->", &table);
}

#[test]
fn the_man_page_lists_every_key() {
    let entries = KEYS.iter().map(|key| {
        let (default, accepts, when) = (default_of(key), (key.accepts)(), applied_by(key));
        let (name, help) = (key.name, key.help);
        format!(".TP\n\\fB{name}\\fR = {default}\n{help}\nTakes {accepts}. A {when} applies it.\n")
    });
    let entries = entries.chain(TENANT_KEYS.iter().map(|key| {
        let (name, help, accepts) = (key.name, key.help, (key.accepts)());
        format!(".TP\n\\fBtenants.\\fINAME\\fB.{name}\\fR\n{help}\nTakes {accepts}. A reload applies it.\n")
    }));
    check("packaging/man/rdsd.toml.5", ".SH KEYS", ".SH ", &entries.collect::<String>());
}

#[test]
fn the_manual_lists_every_counter_and_gauge() {
    let counters = Counter::ALL.iter().map(|counter| {
        let scope = match counter.scope() {
            Scope::Daemon => "daemon",
            Scope::Session => "session",
            Scope::Socket => "socket",
        };
        format!("| `{}` | {scope} | {} |\n", counter.name(), counter.help())
    });
    let head = "| Counter | Kept for each | Counts |\n|---|---|---|\n".to_owned();
    check(
        "docs/operating.md",
        "<!-- counters -->",
        "<!-- end -->",
        &(head + &counters.collect::<String>()),
    );

    let gauges = GAUGES.iter().map(|gauge| format!("| `rdsd_{}` | {} |\n", gauge.name, gauge.help));
    let head = "| Gauge | Meaning |\n|---|---|\n".to_owned();
    check(
        "docs/operating.md",
        "<!-- gauges -->",
        "<!-- end -->",
        &(head + &gauges.collect::<String>()),
    );
}
