//! Reads the configuration file, and says where and why it is wrong.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rds_proto::text::plain;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::keys::{KEYS, Key};
use super::value::Given;
use super::{Config, typed};

/// The version of the file's format. A file that does not say is of version 1.
pub const VERSION: u32 = 1;
const VERSION_KEY: &str = "version";
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_MISTAKES: usize = 20;

/// All that is wrong with a file, each as `FILE:LINE: cause`.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct Mistakes(Vec<String>);

impl Mistakes {
    pub(super) fn unreadable(path: &Path, error: &io::Error) -> Self {
        Self(vec![plain(&format!("{}: cannot read it: {error}", path.display())).into()])
    }

    /// One for each mistake.
    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a FIFO that has no writer would hang a reload.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    nix::fcntl::fcntl(&file, nix::fcntl::FcntlArg::F_SETFL(nix::fcntl::OFlag::empty()))?;
    let mut bytes = Vec::new();
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("it is over 1 MiB, so it is no configuration file"));
    }
    Ok(bytes)
}

/// Sets what the file sets. After an error, `config` is partly changed.
pub fn apply(path: &Path, bytes: &[u8], config: &mut Config) -> Result<(), Mistakes> {
    let text = typed::to_toml(bytes);
    let mut reader = Reader { text: &text, config, mistakes: Vec::new() };
    match DeTable::parse(&text) {
        Ok(table) if reader.knows_version(table.get_ref()) => reader.table("", table.get_ref()),
        Ok(_) => {}
        Err(error) => reader.syntax_error(&error),
    }
    let mut mistakes = reader.mistakes;
    if mistakes.is_empty() {
        return Ok(());
    }
    mistakes.sort();
    let lines = mistakes.iter().take(MAX_MISTAKES);
    let describe = |(line, cause): &_| plain(&format!("{}:{line}: {cause}", path.display())).into();
    Err(Mistakes(lines.map(describe).collect()))
}

struct Reader<'a> {
    text: &'a str,
    config: &'a mut Config,
    /// Line numbers and causes.
    mistakes: Vec<(usize, String)>,
}

impl Reader<'_> {
    fn line_number(&self, span: &Range<usize>) -> usize {
        let before = self.text.trim_end().bytes().take(span.start);
        1 + before.filter(|&byte| byte == b'\n').count()
    }

    fn complain(&mut self, span: Range<usize>, cause: String) {
        self.mistakes.push((self.line_number(&span), cause));
    }

    fn syntax_error(&mut self, error: &toml::de::Error) {
        let span = error.span().unwrap_or_default();
        let line = self.text.lines().nth(self.line_number(&span) - 1).unwrap_or_default();
        let line: String = line.trim().chars().take(80).collect();
        self.complain(span, format!("{}, in: {line}", error.message()));
    }

    /// A later version's keys may mean something else, so they are not looked at.
    fn knows_version(&mut self, table: &DeTable) -> bool {
        let Some(value) = table.get(VERSION_KEY) else { return true };
        let version = word(value.get_ref()).unwrap_or_default();
        let known = version.trim().parse() == Ok(f64::from(VERSION));
        if !known {
            let cause = format!("version: this rdsd reads only version {VERSION}, not {version:?}");
            self.complain(value.span(), cause);
        }
        known
    }

    fn table(&mut self, prefix: &str, table: &DeTable) {
        for (name, value) in table {
            let full = format!("{prefix}{}", name.get_ref());
            match (KEYS.iter().find(|key| key.name == full), value.get_ref()) {
                (Some(key), _) => self.set(key, value),
                _ if full == VERSION_KEY => {}
                (None, DeValue::Table(inner)) if tables().any(|table| table == full) => {
                    self.table(&format!("{full}."), inner);
                }
                (None, DeValue::Table(_)) if prefix.is_empty() => {
                    let nearest = nearest(&full, tables());
                    let cause = format!("unknown table [{full}]; the nearest is [{nearest}]");
                    self.complain(name.span(), cause);
                }
                (None, _) => self.complain(name.span(), unknown_key(&full)),
            }
        }
    }

    fn set(&mut self, key: &Key, value: &Spanned<DeValue>) {
        let items = value.get_ref().as_array();
        let given = match items {
            Some(items) => items
                .iter()
                .map(|item| word(item.get_ref()))
                .collect::<Option<_>>()
                .map(Given::Many),
            None => word(value.get_ref()).map(Given::One),
        };
        let Some(given) = given else {
            let example = format!("{} = {}", leaf(key.name), (key.show)(&Config::default()));
            let cause = format!("{} is a key with a plain value, as in: {example}", key.name);
            return self.complain(value.span(), cause);
        };
        if let Err(complaint) = (key.set)(self.config, &given) {
            let item = items.and_then(|items| items.get(complaint.item)).unwrap_or(value);
            self.complain(item.span(), format!("{}: {}", key.name, complaint.cause));
        }
    }
}

fn word(value: &DeValue) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.to_string(), |number| number.to_string()),
        DeValue::Float(number) => number.as_str().into(),
        DeValue::Boolean(truth) => truth.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Array(_) | DeValue::Table(_) => return None,
    })
}

fn tables() -> impl Iterator<Item = &'static str> {
    KEYS.iter().filter_map(|key| Some(key.name.split_once('.')?.0))
}

fn leaf(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// The likest name. A right key in the wrong table is as near as a slip of the finger.
fn nearest(typed: &str, names: impl Iterator<Item = &'static str>) -> &'static str {
    let typed: String = typed.to_lowercase().replace('-', "_").chars().take(64).collect();
    let likeness = |name: &str| {
        let like = strsim::normalized_damerau_levenshtein;
        if name.starts_with(&format!("{typed}.")) {
            return f64::MAX;
        }
        let begun = leaf(name).starts_with(leaf(&typed));
        like(leaf(&typed), leaf(name)) + like(&typed, name) / 4.0 + f64::from(u8::from(begun)) / 2.0
    };
    names
        .reduce(|best, name| if likeness(name) > likeness(best) { name } else { best })
        .unwrap_or("")
}

fn unknown_key(typed: &str) -> String {
    let nearest = nearest(typed, KEYS.iter().map(|key| key.name).chain([VERSION_KEY]));
    let table = |name: &str| name.rsplit_once('.').map(|(table, _)| table.to_owned());
    let place = match table(nearest) {
        same if same == table(typed) => String::new(),
        Some(table) => format!(", which is written as {} under [{table}]", leaf(nearest)),
        None => ", which goes above the first [table]".into(),
    };
    format!("unknown key {typed}; the nearest is {nearest}{place}")
}
