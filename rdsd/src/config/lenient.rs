//! Rewrites loosely written settings as strict TOML. Each line keeps its number, so that errors
//! point at the right place in the file.

use toml::de::DeValue;

/// Normalises line endings, the invisible characters that come with pasted text, and quoting.
pub fn to_toml(text: &str) -> String {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let text = text.replace(['\u{feff}', '\u{200b}'], "").replace(['\u{a0}', '\u{202f}'], " ");
    text.lines().map(|line| quote_value(line).unwrap_or_else(|| line.into()) + "\n").collect()
}

/// Adds the quotes that TOML needs in `key = 64M`, `key = True` and `key = [eth0, eth1]`, and
/// straightens a word processor's quotation marks. Gives `None` if the line needs no change.
fn quote_value(line: &str) -> Option<String> {
    let (key, rest) = line.split_once('=').filter(|(key, _)| !key.contains('#'))?;
    let rest = rest.replace(['“', '”'], "\"").replace(['‘', '’'], "'");
    let value = rest.split('#').next()?.trim();
    if value.is_empty() || value.contains(['"', '\'', '{', '\\', '=']) {
        let curly = line.split('#').next()?.contains(['“', '‘']) && DeValue::parse(value).is_ok();
        let straight = line.split_once('=')?.1.trim_start().starts_with(['"', '\'']);
        return (curly && !straight).then(|| format!("{key}= {value}"));
    }
    if DeValue::parse(value).is_ok() {
        return None;
    }
    let quoted = match value.strip_prefix('[').map(|inner| inner.strip_suffix(']')) {
        Some(Some(inner)) => {
            let items = inner.split(',').map(str::trim).filter(|item| !item.is_empty());
            format!("[{}]", items.map(|item| format!("\"{item}\",")).collect::<String>())
        }
        // With no `]` at all, this is an array that continues on the next line. With one in the
        // middle, it is an address such as `[::1]:9385`.
        Some(None) if !value.contains(']') => return None,
        _ => format!("\"{value}\""),
    };
    Some(format!("{key}= {quoted}"))
}
