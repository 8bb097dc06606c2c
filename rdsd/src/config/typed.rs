//! Turns a file as people type and save it into strict TOML, line for line.

use toml::de::DeValue;

/// The text of a file, whatever its encoding, line endings and quoting.
pub fn to_toml(bytes: &[u8]) -> String {
    let text = decode(bytes).replace("\r\n", "\n").replace('\r', "\n");
    let text = text.replace(['\u{feff}', '\u{200b}'], "").replace(['\u{a0}', '\u{202f}'], " ");
    text.lines().map(|line| quote_value(line).unwrap_or_else(|| line.into()) + "\n").collect()
}

fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => utf16(u16::from_be_bytes),
        // What is not UTF-8 is most likely Latin-1.
        _ => str::from_utf8(bytes)
            .map_or_else(|_| bytes.iter().copied().map(char::from).collect(), String::from),
    }
}

/// Mends `key = 64M`, `key = True`, `key = [eth0, eth1]` and a word processor's quotation marks.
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
        // An array that goes on in the next line, unlike `[::1]:9385`.
        Some(None) if !value.contains(']') => return None,
        _ => format!("\"{value}\""),
    };
    Some(format!("{key}= {quoted}"))
}
