//! Reads the configuration file, and says where and why it is wrong.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rds_text::terminal::escape_controls;
use rdsd_runtime::settings::TenantSettings;
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::Source;
use toml_parser::lexer::TokenKind;

use super::keys::{KEYS, Key, TENANT_KEYS};
use super::value::RawValue;
use super::{Config, lenient, tenants};

/// The version of the file's format. A file that does not say is of version 1.
pub const VERSION: u32 = 1;
const VERSION_KEY: &str = "version";
const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_ERRORS: usize = 20;

/// Every error in a file, each as `FILE:LINE: cause`.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct ConfigErrors(Vec<String>);

impl ConfigErrors {
    pub(super) fn of_whole_file(path: &Path, cause: impl Display) -> Self {
        Self(vec![escape_controls(&format!("{}: {cause}", path.display())).into()])
    }

    /// One line for each error.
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
pub fn apply(path: &Path, bytes: &[u8], config: &mut Config) -> Result<(), ConfigErrors> {
    // This reads UTF-8, unless a byte-order mark says UTF-16. Invalid bytes become U+FFFD.
    let (text, _, has_invalid_bytes) = encoding_rs::UTF_8.decode(bytes);
    let text = lenient::to_toml(&text);
    let mut reader = Reader { text: &text, config, errors: Vec::new() };
    match DeTable::parse(&text) {
        _ if !reader.is_text(has_invalid_bytes) => {}
        Ok(table) if reader.knows_version(table.get_ref()) => reader.table("", table.get_ref()),
        Ok(_) => {}
        Err(error) => reader.syntax_error(&error),
    }
    let mut errors = reader.errors;
    if errors.is_empty() {
        return Ok(());
    }
    errors.sort();
    let lines = errors.iter().take(MAX_ERRORS);
    let describe =
        |(line, cause): &_| escape_controls(&format!("{}:{line}: {cause}", path.display())).into();
    Err(ConfigErrors(lines.map(describe).collect()))
}

struct Reader<'a> {
    text: &'a str,
    config: &'a mut Config,
    /// Line numbers and causes.
    errors: Vec<(usize, String)>,
}

impl Reader<'_> {
    fn line_number(&self, span: &Range<usize>) -> usize {
        let before = self.text.trim_end().bytes().take(span.start);
        1 + before.filter(|&byte| byte == b'\n').count()
    }

    fn report(&mut self, span: Range<usize>, cause: String) {
        self.errors.push((self.line_number(&span), cause));
    }

    /// Reports the first bytes that are not text. Those in a comment change nothing, so they pass.
    fn is_text(&mut self, has_invalid_bytes: bool) -> bool {
        let is_bad = |c| c == '\0' || (has_invalid_bytes && c == char::REPLACEMENT_CHARACTER);
        let bad = (Source::new(self.text).lex())
            .filter(|token| token.kind() != TokenKind::Comment)
            .map(|token| token.span().start()..token.span().end())
            .find(|span| self.text[span.clone()].contains(is_bad));
        let Some(span) = bad else { return true };
        let cause = "this line has bytes that are not text; save the file as UTF-8, or as UTF-16 \
                     with a byte-order mark";
        self.report(span, cause.into());
        false
    }

    fn syntax_error(&mut self, error: &toml::de::Error) {
        let span = error.span().unwrap_or_default();
        let line = self.text.lines().nth(self.line_number(&span) - 1).unwrap_or_default();
        let line: String = line.trim().chars().take(80).collect();
        self.report(span, format!("{}, in: {line}", error.message()));
    }

    /// Reports a version that this daemon does not know. Such a file's keys may mean something
    /// else, so the caller does not read them.
    fn knows_version(&mut self, table: &DeTable) -> bool {
        let Some(value) = table.get(VERSION_KEY) else { return true };
        let version = scalar_text(value.get_ref()).unwrap_or_default();
        let known = version.trim().parse() == Ok(f64::from(VERSION));
        if !known {
            let cause = format!("version: this rdsd reads only version {VERSION}, not {version:?}");
            self.report(value.span(), cause);
        }
        known
    }

    fn table(&mut self, prefix: &str, table: &DeTable) {
        for (name, value) in table {
            let full = format!("{prefix}{}", name.get_ref());
            match (KEYS.iter().find(|key| key.name == full), value.get_ref()) {
                (Some(key), _) => {
                    let set = set((key, &full), self.config, value);
                    set.unwrap_or_else(|(span, cause)| self.report(span, cause));
                }
                _ if full == VERSION_KEY => {}
                _ if full == tenants::TABLE => self.tenants(value),
                (None, DeValue::Table(inner)) if tables().any(|table| table == full) => {
                    self.table(&format!("{full}."), inner);
                }
                (None, DeValue::Table(_)) if prefix.is_empty() => {
                    let nearest = nearest(&full, tables().chain([tenants::TABLE]));
                    let more = if nearest == tenants::TABLE { ".NAME" } else { "" };
                    let cause = format!("unknown table [{full}]; the nearest is [{nearest}{more}]");
                    self.report(name.span(), cause);
                }
                (None, _) => self.report(name.span(), unknown_key(&full)),
            }
        }
    }

    fn tenants(&mut self, all: &Spanned<DeValue>) {
        const FORM: &str = "each tenant is a table of its own, as in [tenants.web]";
        let Some(all) = all.get_ref().as_table() else {
            return self.report(all.span(), FORM.into());
        };
        for (name, keys) in all {
            match (tenants::check_name(name.get_ref()), keys.get_ref().as_table()) {
                (_, None) => self.report(name.span(), FORM.into()),
                (Err(cause), _) => self.report(name.span(), cause),
                (Ok(()), Some(keys)) => self.tenant(name.get_ref(), keys),
            }
        }
    }

    fn tenant(&mut self, tenant: &str, keys: &DeTable) {
        let mut settings = TenantSettings::default();
        for (name, value) in keys {
            let full = format!("{}.{tenant}.{}", tenants::TABLE, name.get_ref());
            let set = match TENANT_KEYS.iter().find(|key| key.name == name.get_ref()) {
                Some(key) => set((key, &full), &mut settings, value),
                None => {
                    let nearest = nearest(name.get_ref(), TENANT_KEYS.iter().map(|key| key.name));
                    Err((
                        name.span(),
                        format!("unknown key {full}; a tenant's nearest is {nearest}"),
                    ))
                }
            };
            set.unwrap_or_else(|(span, cause)| self.report(span, cause));
        }
        self.config.settings.tenants.insert(tenant.into(), settings);
    }
}

/// Sets a key that has this `full` name, or says where and why its value is wrong.
fn set<T: Default>(
    (key, full): (&Key<T>, &str),
    target: &mut T,
    value: &Spanned<DeValue>,
) -> Result<(), (Range<usize>, String)> {
    let items = value.get_ref().as_array();
    let raw = match items {
        Some(items) => items
            .iter()
            .map(|item| scalar_text(item.get_ref()))
            .collect::<Option<_>>()
            .map(RawValue::Many),
        None => scalar_text(value.get_ref()).map(RawValue::One),
    };
    let raw = raw.ok_or_else(|| {
        let example = format!("{} = {}", leaf(key.name), (key.show)(&T::default()));
        (value.span(), format!("{full} is a key with a plain value, as in: {example}"))
    })?;
    (key.set)(target, &raw).map_err(|error| {
        let item = items.and_then(|items| items.get(error.item)).unwrap_or(value);
        (item.span(), format!("{full}: {}", error.cause))
    })
}

/// A single value as text, whatever its TOML type. Arrays and tables give `None`.
fn scalar_text(value: &DeValue) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.to_string(), |number| number.to_string()),
        DeValue::Float(number) => number.as_str().into(),
        DeValue::Boolean(boolean) => boolean.to_string(),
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

/// The most similar name. The part after the dot counts most, so that a correct key in the wrong
/// table is found as readily as a misspelt one.
fn nearest(typed: &str, names: impl Iterator<Item = &'static str>) -> &'static str {
    let typed: String = typed.to_lowercase().replace('-', "_").chars().take(64).collect();
    let similarity = |name: &str| {
        let score = strsim::normalized_damerau_levenshtein;
        if name.starts_with(&format!("{typed}.")) {
            return f64::MAX;
        }
        let is_prefix = leaf(name).starts_with(leaf(&typed));
        score(leaf(&typed), leaf(name))
            + score(&typed, name) / 4.0
            + f64::from(u8::from(is_prefix)) / 2.0
    };
    names
        .reduce(|best, name| if similarity(name) > similarity(best) { name } else { best })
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
