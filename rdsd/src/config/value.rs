//! The kinds of value that a key takes: how each is read, bounded and printed.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use rds_text::units::{exact_duration, exact_size, parse_duration, parse_size};

use rds_proto::wire::{PROBE_PORT, TCP_PORT};
use rdsd_runtime::settings::Selector;

/// A key's value before it is parsed. Numbers and booleans are held as text too, so that quotes
/// around them make no difference.
#[derive(Debug)]
pub enum RawValue {
    One(String),
    Many(Vec<String>),
}

/// Why a value is wrong.
#[derive(Debug)]
pub struct ValueError {
    /// Which item of a list is at fault.
    pub item: usize,
    pub cause: String,
}

/// A kind of value.
pub trait Kind {
    type Value;
    fn read(&self, raw: &RawValue) -> Result<Self::Value, ValueError>;
    /// The value as TOML.
    fn show(&self, value: &Self::Value) -> String;
    /// What is accepted, for the manual.
    #[cfg(test)]
    fn accepts(&self) -> String;
}

/// A kind whose value is a single item, not a list.
pub trait Scalar {
    type Value;
    /// The error completes the sentence `"TEXT" is …`.
    fn parse(&self, text: &str) -> Result<Self::Value, String>;
    fn print(&self, value: &Self::Value) -> String;
    fn range(&self) -> String;

    fn parse_item(&self, item: usize, text: &str) -> Result<Self::Value, ValueError> {
        self.parse(text.trim())
            .map_err(|why| ValueError { item, cause: format!("{text:?} is {why}") })
    }

    fn within<T: PartialOrd>(&self, value: T, least: T, most: T) -> Result<T, String> {
        if least <= value && value <= most {
            return Ok(value);
        }
        Err(format!("out of range; it must be {}", self.range()))
    }
}

impl<S: Scalar> Kind for S {
    type Value = S::Value;

    fn read(&self, raw: &RawValue) -> Result<S::Value, ValueError> {
        match raw {
            RawValue::One(text) => self.parse_item(0, text),
            RawValue::Many(_) => {
                Err(ValueError { item: 0, cause: format!("takes {}, not a list", self.range()) })
            }
        }
    }

    fn show(&self, value: &S::Value) -> String {
        self.print(value)
    }

    #[cfg(test)]
    fn accepts(&self) -> String {
        self.range()
    }
}

fn quoted(value: impl Display) -> String {
    serde_json::Value::from(value.to_string()).to_string()
}

/// Several values: an array, or one string with commas or spaces between them.
pub struct List<S>(pub S);

impl<S: Scalar> Kind for List<S> {
    type Value = Vec<S::Value>;

    fn read(&self, raw: &RawValue) -> Result<Self::Value, ValueError> {
        match raw {
            RawValue::One(text) => {
                let words = text.split([',', ' ']).filter(|word| !word.is_empty());
                words.map(|word| self.0.parse_item(0, word)).collect()
            }
            RawValue::Many(items) => {
                items.iter().enumerate().map(|(item, text)| self.0.parse_item(item, text)).collect()
            }
        }
    }

    fn show(&self, values: &Self::Value) -> String {
        let items: Vec<_> = values.iter().map(|value| self.0.print(value)).collect();
        format!("[{}]", items.join(", "))
    }

    #[cfg(test)]
    fn accepts(&self) -> String {
        format!("a list, each {}", self.0.range())
    }
}

/// A whole number between two bounds.
pub struct Count<T>(pub T, pub T);

impl<T: Copy + Display + PartialOrd + TryFrom<i128>> Scalar for Count<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Result<T, String> {
        let number: i128 = text
            .replace('_', "")
            .parse()
            .map_err(|_| format!("not a whole number; it must be {}", self.range()))?;
        let value = self.within(T::try_from(number).ok(), Some(self.0), Some(self.1))?;
        Ok(value.unwrap_or(self.0))
    }

    fn print(&self, value: &T) -> String {
        value.to_string()
    }

    fn range(&self) -> String {
        format!("{} to {}", self.0, self.1)
    }
}

/// Bytes between two bounds.
pub struct Size(pub u64, pub u64);

impl Scalar for Size {
    type Value = u64;

    fn parse(&self, text: &str) -> Result<u64, String> {
        self.within(parse_size(text).map_err(|error| error.to_string())?, self.0, self.1)
    }

    fn print(&self, &bytes: &u64) -> String {
        quoted(exact_size(bytes))
    }

    fn range(&self) -> String {
        format!("{} to {}", exact_size(self.0), exact_size(self.1))
    }
}

/// A duration between two bounds.
pub struct Time(pub Duration, pub Duration);

impl Scalar for Time {
    type Value = Duration;

    fn parse(&self, text: &str) -> Result<Duration, String> {
        self.within(parse_duration(text).map_err(|error| error.to_string())?, self.0, self.1)
    }

    fn print(&self, &duration: &Duration) -> String {
        quoted(exact_duration(duration))
    }

    fn range(&self) -> String {
        format!("{} to {}", exact_duration(self.0), exact_duration(self.1))
    }
}

/// True or false.
pub struct Boolean;

impl Scalar for Boolean {
    type Value = bool;

    fn parse(&self, text: &str) -> Result<bool, String> {
        match text.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err("neither true nor false".into()),
        }
    }

    fn print(&self, value: &bool) -> String {
        value.to_string()
    }

    fn range(&self) -> String {
        "true or false".into()
    }
}

/// One of a few words.
pub struct Choice<T: 'static>(pub &'static [(&'static str, T)]);

impl<T: Copy + PartialEq> Scalar for Choice<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Result<T, String> {
        let found = self.0.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        found.map(|&(_, value)| value).ok_or_else(|| format!("not {}", self.range()))
    }

    fn print(&self, value: &T) -> String {
        quoted(self.0.iter().find(|(_, it)| it == value).map_or("", |(word, _)| word))
    }

    fn range(&self) -> String {
        let words: Vec<_> = self.0.iter().map(|&(word, _)| word).collect();
        let (last, others) = words.split_last().expect("there is a choice");
        format!("{} or {last}", others.join(", "))
    }
}

/// A value, or none if it is empty.
pub struct Optional<S>(pub S);

impl<S: Scalar> Scalar for Optional<S> {
    type Value = Option<S::Value>;

    fn parse(&self, text: &str) -> Result<Self::Value, String> {
        (!text.is_empty()).then(|| self.0.parse(text)).transpose()
    }

    fn print(&self, value: &Self::Value) -> String {
        value.as_ref().map_or(quoted(""), |value| self.0.print(value))
    }

    fn range(&self) -> String {
        self.0.range()
    }
}

/// Any path.
pub struct FilePath;

impl Scalar for FilePath {
    type Value = PathBuf;

    fn parse(&self, text: &str) -> Result<PathBuf, String> {
        Ok(text.into())
    }

    fn print(&self, path: &PathBuf) -> String {
        quoted(path.display())
    }

    fn range(&self) -> String {
        "a path".into()
    }
}

/// A group, which need not exist yet.
pub struct GroupName;

impl Scalar for GroupName {
    type Value = String;

    fn parse(&self, text: &str) -> Result<String, String> {
        Ok(text.into())
    }

    fn print(&self, name: &String) -> String {
        quoted(name)
    }

    fn range(&self) -> String {
        "a group's name or number".into()
    }
}

/// One port that can be bound, or several in a row.
pub struct PortRange;

impl Scalar for PortRange {
    type Value = RangeInclusive<u16>;

    fn parse(&self, text: &str) -> Result<Self::Value, String> {
        let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
        match [first, last].map(|port| Count(PROBE_PORT + 1, u16::MAX).parse(port.trim())) {
            [Ok(first), Ok(last)] if first <= last => Ok(first..=last),
            _ => Err(format!("not {}", self.range())),
        }
    }

    fn print(&self, ports: &Self::Value) -> String {
        match ports.clone().into_inner() {
            (first, last) if first == last => first.to_string(),
            (first, last) => quoted(format_args!("{first}-{last}")),
        }
    }

    fn range(&self) -> String {
        "a port from 2 to 65535, or a range such as \"4000-4099\"".into()
    }
}

/// A [`SocketPath`], or empty until the default is known.
pub struct TenantSocket;

impl Scalar for TenantSocket {
    type Value = PathBuf;

    fn parse(&self, text: &str) -> Result<PathBuf, String> {
        Optional(SocketPath).parse(text).map(Option::unwrap_or_default)
    }

    fn print(&self, path: &PathBuf) -> String {
        SocketPath.print(path)
    }

    fn range(&self) -> String {
        SocketPath.range()
    }
}

/// Where a Unix socket can be bound.
pub struct SocketPath;

impl SocketPath {
    const MAX_BYTES: usize = 107;

    pub fn check(path: PathBuf) -> Result<PathBuf, String> {
        let bytes = path.as_os_str().as_encoded_bytes();
        if bytes.len() > Self::MAX_BYTES {
            Err(format!("longer than the {} bytes that a socket's path may have", Self::MAX_BYTES))
        } else if bytes.is_empty() || bytes.contains(&0) || bytes.ends_with(b"/") {
            Err("not the path of a file".into())
        } else {
            Ok(path)
        }
    }
}

impl Scalar for SocketPath {
    type Value = PathBuf;

    fn parse(&self, text: &str) -> Result<PathBuf, String> {
        Self::check(text.into())
    }

    fn print(&self, path: &PathBuf) -> String {
        quoted(path.display())
    }

    fn range(&self) -> String {
        "a path".into()
    }
}

/// A network, or one address.
pub struct Network;

impl Scalar for Network {
    type Value = IpNet;

    fn parse(&self, text: &str) -> Result<IpNet, String> {
        let (address, prefix) = text.split_once('/').map_or((text, None), |(a, p)| (a, Some(p)));
        let address =
            address.strip_prefix('[').and_then(|a| a.strip_suffix(']')).unwrap_or(address);
        let network = address.parse::<IpAddr>().ok().and_then(|address| match prefix {
            None => Some(address.to_canonical().into()),
            Some(prefix) => IpNet::new(address, prefix.parse().ok()?).ok(),
        });
        let network = network.ok_or("not an address or a network such as 192.0.2.0/24")?;
        if prefix.is_none() && network.addr().is_unspecified() {
            return Err(format!("the wildcard; for every address, write {}/0", network.addr()));
        }
        Ok(network.trunc())
    }

    fn print(&self, network: &IpNet) -> String {
        quoted(network)
    }

    fn range(&self) -> String {
        "an address or a network".into()
    }
}

/// An address, a network or an interface that selects some of this host's addresses.
pub struct AddressSelector;

impl AddressSelector {
    /// Linux's `IFNAMSIZ`, less the terminator.
    const MAX_INTERFACE_BYTES: usize = 15;

    /// Whether it is a label such as `eth0:1`, and not a piece of an IPv6 address or a name and port.
    fn is_label(text: &str) -> bool {
        let Some((name, alias)) = text.split_once(':') else { return false };
        let is_hex = name.len() <= 4 && name.bytes().all(|b| b.is_ascii_hexdigit());
        !(is_hex || alias.is_empty() || alias.contains(':') || alias.parse() == Ok(TCP_PORT))
    }

    /// Corrects the letter case of an interface's name, if exactly one interface matches.
    fn interface(typed: &str) -> String {
        let Ok(interfaces) = nix::net::if_::if_nameindex() else { return typed.into() };
        let names = interfaces.iter().filter_map(|interface| interface.name().to_str().ok());
        match names.filter(|name| name.eq_ignore_ascii_case(typed)).collect::<Vec<_>>()[..] {
            [only] => only.into(),
            _ => typed.into(),
        }
    }
}

impl Scalar for AddressSelector {
    type Value = Selector;

    fn parse(&self, text: &str) -> Result<Selector, String> {
        if text.parse::<SocketAddr>().is_ok() {
            return Err("an address with a port; RDS has a fixed TCP port, so leave it out".into());
        }
        if let Some((_, interface)) = text.split_once('%') {
            return Err(format!("an address with a scope; write it without, or {interface:?}"));
        }
        // A mistyped address must not pass for an interface.
        let numeric = text.starts_with(|c: char| c.is_ascii_digit()) && text.contains('.');
        let is_like_address =
            numeric || text.contains('/') || text.contains(':') && !Self::is_label(text);
        if is_like_address || text.bytes().all(|b| b.is_ascii_digit()) {
            let network = Network.parse(text)?;
            return match network.addr() {
                _ if text.contains('/') => Ok(Selector::Network(network)),
                address if address.is_multicast() => Err("a multicast address".into()),
                address => Ok(Selector::Address(address)),
            };
        }
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.@+:".contains(c);
        if text.len() > Self::MAX_INTERFACE_BYTES || !text.chars().all(allowed) {
            return Err(format!("not {}", self.range()));
        }
        if text.eq_ignore_ascii_case("localhost") {
            return Ok(Selector::Address(Ipv4Addr::LOCALHOST.into()));
        }
        Ok(Selector::Interface(Self::interface(text)))
    }

    fn print(&self, selector: &Selector) -> String {
        match selector {
            Selector::Address(address) => quoted(address),
            Selector::Network(network) => quoted(network),
            Selector::Interface(name) => quoted(name),
        }
    }

    fn range(&self) -> String {
        "an address, a network or an interface".into()
    }
}

/// An address and port to listen on, or `off`.
pub struct Listen;

impl Scalar for Listen {
    type Value = Option<SocketAddr>;

    fn parse(&self, text: &str) -> Result<Self::Value, String> {
        match text.to_lowercase().replace("localhost:", "127.0.0.1:").as_str() {
            "" | "off" | "false" | "no" => Ok(None),
            text => match text.parse::<SocketAddr>() {
                Ok(address) if address.port() != 0 => Ok(Some(address)),
                _ => Err("not an address and port such as 127.0.0.1:9385 or [::]:9385".into()),
            },
        }
    }

    fn print(&self, address: &Self::Value) -> String {
        address.map_or(quoted("off"), quoted)
    }

    fn range(&self) -> String {
        "an address and port, or off".into()
    }
}
