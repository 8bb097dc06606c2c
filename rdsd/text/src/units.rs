//! Sizes and durations as people write them, for the configuration and for `rdsctl`'s flags.

use std::time::Duration;

use fundu::{CustomDurationParser, CustomTimeUnit, Multiplier, TimeUnit};

/// Why a text is not a size or a duration.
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
/// The spellings of each unit of time. The first spelling is the one printed.
const TIME_UNITS: [(TimeUnit, &[&str]); 7] = [
    (TimeUnit::Day, &["d", "day", "days"]),
    (TimeUnit::Hour, &["h", "hr", "hour", "hours"]),
    (TimeUnit::Minute, &["min", "m", "mins", "minute", "minutes"]),
    (TimeUnit::Second, &["s", "sec", "secs", "second", "seconds"]),
    (TimeUnit::MilliSecond, &["ms", "msec", "millisecond", "milliseconds"]),
    (TimeUnit::MicroSecond, &["us", "\u{b5}s", "\u{3bc}s", "usec", "microsecond", "microseconds"]),
    (TimeUnit::NanoSecond, &["ns", "nsec"]),
];

/// Reads a size in bytes. `K`, `KB`, `Ki` and `KiB` all mean 1024, in any letter case.
///
/// No crate reads these spellings with these values: `bytesize` takes `MB` for a million, and
/// `parse-size` refuses `512 bytes` and takes `1 2` for 12.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let text = text.trim().to_lowercase();
    let digits = text.find(|c| !matches!(c, '0'..='9' | '.' | '_')).unwrap_or(text.len());
    let number: f64 = text[..digits].replace('_', "").parse().map_err(|_| UnitError::Size)?;
    let unit = text[digits..].trim_start();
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
    let text = normalize_duration(text);
    let units = TIME_UNITS.map(|(unit, spellings)| CustomTimeUnit::with_default(unit, spellings));
    let parse = |default_unit| {
        let parser = CustomDurationParser::builder()
            .time_units(&units)
            .default_unit(default_unit)
            .allow_time_unit_delimiter()
            .parse_multiple(None)
            .disable_exponent()
            .disable_infinity()
            .build();
        let parsed = parser.parse(&text).ok().and_then(|parsed| Duration::try_from(parsed).ok());
        // Callers add the result to the clock, which a longer duration could overflow.
        parsed.map(|parsed| parsed.min(Duration::from_nanos(u64::MAX))).ok_or(UnitError::Duration)
    };
    // The parser cannot require a unit. A number lacks one if the default changes the result.
    let duration = parse(TimeUnit::Second)?;
    if duration == parse(TimeUnit::NanoSecond)? { Ok(duration) } else { Err(UnitError::NoUnit) }
}

/// Rewrites what the parser would refuse: capitals, underscores, Unicode spaces, and a fraction
/// straight after a unit, as in `1m.5s`.
fn normalize_duration(text: &str) -> String {
    let mut normal = String::new();
    for character in text.trim().to_lowercase().replace('_', "").chars() {
        if character == '.' && normal.ends_with(char::is_alphabetic) {
            normal.push(' ');
        }
        normal.push(if character.is_whitespace() { ' ' } else { character });
    }
    normal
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
    let in_unit = |(unit, spellings): (TimeUnit, &[&str])| {
        let Multiplier(coefficient, exponent) = unit.multiplier();
        let unit_nanos = coefficient as u128 * 10u128.pow((exponent + 9) as u32);
        let exact = nanos != 0 && nanos.is_multiple_of(unit_nanos);
        exact.then(|| format!("{}{}", nanos / unit_nanos, spellings[0]))
    };
    TIME_UNITS.into_iter().find_map(in_unit).unwrap_or_else(|| "0s".into())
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
        for text in [
            ".5s",
            "0m.5s",
            "500. ms",
            "500_000 \u{3bc}s",
            "500 Milliseconds",
            "250ms\u{a0}0.25sec",
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(500)), "{text}");
        }
        assert_eq!(parse_duration("0.001h"), Ok(Duration::from_millis(3600)));
        assert_eq!(parse_duration("99999999999999999999d"), Ok(Duration::from_nanos(u64::MAX)));
        assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
        assert_eq!(parse_duration("1 500ms"), Err(UnitError::NoUnit));
        assert_eq!(parse_duration("5"), Err(UnitError::NoUnit));
        assert_eq!(parse_duration("1m30"), Err(UnitError::NoUnit));
        for text in ["", "s", "-5s", "5x", "1e3s", "inf", "1,5s", "0:30"] {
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
    fn durations_are_printed_in_the_largest_exact_unit() {
        let micros = [0, 100, 1_500_000, 90_000_000, 120_000_000, 3_600_000_000, 86_400_000_000];
        let printed = micros.map(Duration::from_micros).map(exact_duration);
        assert_eq!(printed, ["0s", "100us", "1500ms", "90s", "2min", "1h", "1d"]);
    }

    #[test]
    fn rounded_sizes() {
        let sizes = [0, 999, 1536, 212_992, 64 << 20].map(rounded_size);
        assert_eq!(sizes, ["0", "999 B", "1.5 KiB", "208 KiB", "64 MiB"]);
    }
}
