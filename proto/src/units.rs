//! Sizes and durations as people write them, for the configuration and for `rdsctl`'s flags.

use std::time::Duration;

/// Why a text is no size or duration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnitError {
    /// Not a size.
    #[error("not a size; write it like 4096, 64K, 64 MiB or 1.5G")]
    Size,
    /// Not a duration.
    #[error("not a duration; write it like 100us, 250ms, 5s or 2min")]
    Duration,
    /// A duration that is only a number.
    #[error("a number with no unit; add us, ms, s, min or h")]
    NoUnit,
}

const SIZES: [(&str, u64); 5] =
    [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];
const SECOND: u64 = 1_000_000_000;
/// The spellings of each unit, and its nanoseconds. The first spelling is the one printed.
const DURATIONS: [(&[&str], u64); 7] = [
    (&["d", "day", "days"], 86_400 * SECOND),
    (&["h", "hr", "hour", "hours"], 3600 * SECOND),
    (&["min", "m", "mins", "minute", "minutes"], 60 * SECOND),
    (&["s", "sec", "secs", "second", "seconds"], SECOND),
    (&["ms", "msec", "millisecond", "milliseconds"], 1_000_000),
    (&["us", "\u{b5}s", "\u{3bc}s", "usec", "microsecond", "microseconds"], 1000),
    (&["ns", "nsec"], 1),
];

/// Splits off a leading number and the unit that follows it.
fn split_quantity(text: &str) -> Option<(f64, &str, &str)> {
    let digits = text.find(|c| !matches!(c, '0'..='9' | '.' | '_')).unwrap_or(text.len());
    let number = text[..digits].replace('_', "").parse().ok()?;
    let rest = text[digits..].trim_start();
    let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len()));
    Some((number, unit, rest.trim_start()))
}

/// Reads a size in bytes. `K`, `KB`, `Ki` and `KiB` all mean 1024, in any letter case.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let text = text.trim().to_lowercase();
    let Some((number, unit, "")) = split_quantity(&text) else { return Err(UnitError::Size) };
    let prefix = ["bytes", "byte", "b"].iter().find_map(|end| unit.strip_suffix(end));
    let shift = match prefix.unwrap_or(unit) {
        "" if number.fract() == 0.0 => 0,
        "k" | "ki" => 10,
        "m" | "mi" => 20,
        "g" | "gi" => 30,
        "t" | "ti" => 40,
        _ => return Err(UnitError::Size),
    };
    Ok((number * (1u64 << shift) as f64).round() as u64)
}

/// Reads a duration such as `5s`, `250 ms` or `1min 30s`. Only 0 needs no unit.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let text = text.trim().to_lowercase();
    let (mut rest, mut nanos) = (text.as_str(), 0.0);
    loop {
        let (number, unit, after) = split_quantity(rest).ok_or(UnitError::Duration)?;
        match DURATIONS.iter().find(|(spellings, _)| spellings.contains(&unit)) {
            Some(&(_, scale)) => nanos += number * scale as f64,
            None if !unit.is_empty() || !after.is_empty() => return Err(UnitError::Duration),
            None if number != 0.0 => return Err(UnitError::NoUnit),
            None => {}
        }
        if after.is_empty() {
            return Ok(Duration::from_nanos(nanos.round() as u64));
        }
        rest = after;
    }
}

/// A size in the largest unit that gives it exactly.
pub fn exact_size(bytes: u64) -> String {
    let fits = |&(_, scale): &(&str, u64)| bytes != 0 && bytes.is_multiple_of(scale);
    let (unit, scale) = SIZES.into_iter().find(fits).unwrap_or(("B", 1));
    format!("{} {unit}", bytes / scale)
}

/// A size to about three figures.
pub fn rounded_size(bytes: u64) -> String {
    match SIZES.into_iter().find(|&(_, scale)| bytes >= scale) {
        Some((unit, scale)) if !bytes.is_multiple_of(scale) && bytes < 100 * scale => {
            format!("{:.1} {unit}", bytes as f64 / scale as f64)
        }
        Some((unit, scale)) => format!("{:.0} {unit}", bytes as f64 / scale as f64),
        None => "0".into(),
    }
}

/// A duration in the largest unit that gives it exactly.
pub fn exact_duration(duration: Duration) -> String {
    let nanos = duration.as_nanos();
    let fits = |&(_, scale): &(_, u64)| nanos != 0 && nanos.is_multiple_of(scale.into());
    let (spellings, scale) = DURATIONS.into_iter().find(fits).unwrap_or((&["s"], SECOND));
    format!("{}{}", nanos / u128::from(scale), spellings[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_in_every_spelling() {
        for text in ["67108864", "64M", "64m", "64 MiB", "64MB", " 64 mib ", "65_536K", "0.0625Gi"]
        {
            assert_eq!(parse_size(text), Ok(64 << 20), "{text}");
        }
        for text in ["", "M", "-1", "1.5", "1,5G", "64 Mbit", "1e3", "1 2", "1.2.3K"] {
            assert_eq!(parse_size(text), Err(UnitError::Size), "{text}");
        }
    }

    #[test]
    fn durations_in_every_spelling() {
        for text in ["90s", "90 S", "1.5min", "1m30s", "1 min 30 seconds", "90000MS", "90000000µs"]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
        assert_eq!(parse_duration("5"), Err(UnitError::NoUnit));
        assert_eq!(parse_duration("1m30"), Err(UnitError::NoUnit));
        for text in ["", "s", "-5s", "5x", "1,5s", "0:30"] {
            assert_eq!(parse_duration(text), Err(UnitError::Duration), "{text}");
        }
    }

    #[test]
    fn what_is_printed_exactly_reads_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let number = random.u64(..1000) << random.u32(..36);
            assert_eq!(parse_size(&exact_size(number)), Ok(number));
            let duration = Duration::from_micros(random.u64(..100) * 10u64.pow(random.u32(..9)));
            assert_eq!(parse_duration(&exact_duration(duration)), Ok(duration));
        }
    }

    #[test]
    fn rounded_sizes() {
        let sizes = [0, 999, 1536, 212_992, 64 << 20].map(rounded_size);
        assert_eq!(sizes, ["0", "999 B", "1.5 KiB", "208 KiB", "64 MiB"]);
    }
}
