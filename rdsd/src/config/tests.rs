use std::path::Path;
use std::time::Duration;

use clap::Parser;

use super::*;

const CLEAN: &str = r#"version = 1
tcp = ["lo", "192.0.2.0/24", "2001:db8::a"]
allow_peers = ["192.0.2.0/24"]

[workers]
count = 3
always_poll = true

[rdma]
send_pool = 33554432

[timeouts]
connect = "7s"

[metrics]
listen = "[::1]:9385"
"#;

pub(super) fn parse(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
    let mut config = Config::default();
    let result = file::apply(Path::new("f"), bytes.as_ref(), &mut config);
    result.map(|()| config).map_err(|errors| errors.to_string())
}

#[test]
fn a_clean_file_sets_what_it_says() {
    let mut expected = Config::default();
    expected.settings.tcp = vec![
        Selector::Interface("lo".into()),
        Selector::Network("192.0.2.0/24".parse().unwrap()),
        Selector::Address("2001:db8::a".parse().unwrap()),
    ];
    expected.settings.allow_peers = vec!["192.0.2.0/24".parse().unwrap()];
    expected.settings.workers.count = 3;
    expected.settings.workers.always_poll = true;
    expected.settings.rdma.send_pool_bytes = 32 << 20;
    expected.settings.timeouts.connect = Duration::from_secs(7);
    expected.metrics_listen = Some("[::1]:9385".parse().unwrap());
    assert_eq!(parse(CLEAN), Ok(expected));
}

#[test]
fn a_file_as_typed_means_the_same() {
    let respellings = [
        ("33554432", "\"32M\""),
        ("33554432", "'32 MiB'"),
        ("33554432", "32m # no quotes"),
        ("33554432", "32\u{a0}MB"),
        ("33554432", "0x200_0000"),
        ("\"7s\"", "7s"),
        ("\"7s\"", "\"7 Seconds\""),
        ("\"7s\"", "“7000MS”"),
        ("true", "True"),
        ("true", "\"YES\""),
        ("3\n", "\"3\"\n"),
        ("db8::a", "DB8::A"),
        ("\"lo\"", "\"LO\""),
        ("\"[::1]:9385\"", "[::1]:9385"),
        ("[\"192.0.2.0/24\"]", "192.0.2.77/24"),
        ("[\"192.0.2.0/24\"]", "[192.0.2.0/24]"),
        ("[\"192.0.2.0/24\"]", "[ # ours\n  \"192.0.2.0/24\",\n]"),
        (r#"["lo", "192.0.2.0/24", "2001:db8::a"]"#, "lo, 192.0.2.0/24 2001:db8::a"),
        ("version = 1\n", ""),
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", " \t\n\t"),
    ];
    for (clean, typed) in respellings {
        assert!(CLEAN.contains(clean));
        assert_eq!(parse(CLEAN.replace(clean, typed)), parse(CLEAN), "{typed:?}");
    }
}

#[test]
fn a_file_as_saved_means_the_same() {
    let marked = format!("\u{feff}{CLEAN}");
    let encodings = [
        marked.clone().into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        [b"# caf\xe9\n", CLEAN.as_bytes()].concat(),
        [CLEAN.trim_end().as_bytes(), b" # \x93caf\xe9\x94"].concat(),
        CLEAN.trim_end().into(),
    ];
    for bytes in encodings {
        assert_eq!(parse(bytes), parse(CLEAN));
    }
}

#[test]
fn a_path_keeps_its_letters_in_utf8_and_utf16() {
    let text = "\u{feff}socket = '/run/é名\u{fffd}'";
    for bytes in [text.into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()] {
        assert_eq!(parse(bytes).unwrap().settings.socket, Path::new("/run/é名\u{fffd}"));
    }
}

#[test]
fn bytes_that_are_not_text_are_refused_outside_comments() {
    let unmarked_utf16 = "# ours\ntcp = []".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cases: [Vec<u8>; 5] = [
        b"# caf\xe9\nsocket = '/run/caf\xe9'".into(),
        b"\nsocket = '/run/#\xe9'".into(),
        b"\nsocket = /run/caf\xe9".into(),
        b"\ntcp\xa0= []".into(),
        unmarked_utf16,
    ];
    for bytes in cases {
        let message = parse(&bytes).unwrap_err();
        assert!(message.starts_with("f:2: this line has bytes that are not text"), "{message}");
        assert_eq!(message.lines().count(), 1);
    }
}

#[test]
fn a_mistake_gets_its_line_its_cause_and_the_nearest_key() {
    let cases = [
        ("\n[limits]\nsokets = 1", "f:3: unknown key limits.sokets; the nearest is limits.sockets"),
        ("workers = 3", "f:1: unknown key workers; the nearest is workers.count, which is written"),
        ("[rdma]\ntcp = []", "f:2: unknown key rdma.tcp; the nearest is tcp, which goes above"),
        ("Allow-Peers = []", "f:1: unknown key Allow-Peers; the nearest is allow_peers"),
        ("allow = []", "f:1: unknown key allow; the nearest is allow_peers"),
        ("[timeout]\npeer = 1s", "f:1: unknown table [timeout]; the nearest is [timeouts]"),
        ("[tcp]\nx = 1", "f:1: tcp is a key with a plain value, as in: tcp = []"),
        ("workers.count = 0", "f:1: workers.count: \"0\" is out of range; it must be 1 to 64"),
        ("workers.count = -1", "f:1: workers.count: \"-1\" is out of range"),
        ("workers.count = [1]", "f:1: workers.count: takes 1 to 64, not a list"),
        ("limits.sockets = 1,000", "f:1: limits.sockets: \"1,000\" is not a whole number"),
        ("timeouts.peer = 5", "f:1: timeouts.peer: \"5\" is a number with no unit"),
        ("rdma.send_pool = 64", "f:1: rdma.send_pool: \"64\" is out of range; it must be 256 KiB"),
        ("tcp = [\n'lo',\n'10.0.0.300']", "f:3: tcp: \"10.0.0.300\" is not an address"),
        ("tcp = 'fd00:1'", "f:1: tcp: \"fd00:1\" is not an address"),
        ("tcp = 'eth0:16385'", "f:1: tcp: \"eth0:16385\" is not an address"),
        ("tcp = '0.0.0.0'", "f:1: tcp: \"0.0.0.0\" is the wildcard"),
        ("tcp = '10.0.0.1:16385'", "f:1: tcp: \"10.0.0.1:16385\" is an address with a port"),
        ("allow_peers = ['']", "f:1: allow_peers: \"\" is not an address"),
        ("version = 2\nnew = 1", "f:1: version: this rdsd reads only version 1, not \"2\""),
        ("tcp = []\r\ntcp = []", "f:2: duplicate key, in: tcp = []"),
        ("\"\\u001b[2J\" = 1", "f:1: unknown key \\u{1b}[2J"),
        ("\nsocket = \"/a", "f:2: "),
    ];
    for (text, start) in cases {
        let message = parse(text).unwrap_err();
        assert!(message.starts_with(start) && !message.contains('\n'), "{text:?} gave {message}");
    }
}

#[test]
fn all_mistakes_are_listed_in_order() {
    let message = parse("zz = 1\naa = 1\n[workers]\ncount = x").unwrap_err();
    let places: Vec<_> = message.lines().map(|line| &line[..3]).collect();
    assert_eq!(places, ["f:1", "f:2", "f:4"]);
}

#[test]
fn what_check_prints_reads_back() {
    let config = parse(CLEAN).unwrap();
    assert_eq!(parse(config.non_default_lines().join("\n")), Ok(config));
}

#[test]
fn no_damage_to_a_file_panics() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut accepted, mut refused) = (0, 0);
    for _ in 0..3000 {
        let mut bytes = CLEAN.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = random.choice(*b"\0\n\r \"'#=[]{},.-/:%9e\xff\xc2").unwrap();
        }
        *if parse(bytes).is_ok() { &mut accepted } else { &mut refused } += 1;
    }
    assert!(accepted > 0 && refused > 0);
}

#[test]
fn flags_win_and_a_reload_changes_only_live_keys() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    let flags = Flags::parse_from(["rdsd", "--config", path, "--tcp", "::1", "--tcp", "lo"]);
    std::fs::write(path, CLEAN).unwrap();
    let running = Config::load(&flags).unwrap();
    let tcp = [Selector::Address("::1".parse().unwrap()), Selector::Interface("lo".into())];
    assert_eq!(running.settings.tcp, tcp);

    std::fs::write(path, CLEAN.replace("7s", "9s").replace("count = 3", "count = 4")).unwrap();
    let mut expected = running.settings.clone();
    expected.timeouts.connect = Duration::from_secs(9);
    assert_eq!(running.reload(&flags), Some(expected));

    std::fs::write(path, "socket = '/elsewhere/rdsd.sock'\n[tenants.web]").unwrap();
    let beside_running = running.settings.socket.with_file_name("tenants/web/rdsd.sock");
    assert_eq!(running.reload(&flags).unwrap().tenants["web"].socket, beside_running);

    std::fs::write(path, CLEAN.replace("7s", "9s") + "oops").unwrap();
    assert_eq!(running.reload(&flags), None);
}

#[test]
fn the_flags_for_failover_keep_their_order_and_leave_the_file_alone_when_absent() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let load = |text: &str, flags: &[&str]| {
        std::fs::write(&file, text).unwrap();
        let start = ["rdsd", "--config", file.path().to_str().unwrap()];
        Config::load(&Flags::parse_from([&start, flags].concat())).unwrap()
    };
    let text = "tcp_fallback = true\npaths = [\"lo\", \"absent0\", \"::1\"]";
    let flags = ["--paths", "lo, absent0", "--tcp-fallback", "--paths", "::1"];
    for config in [load(text, &[]), load("paths = '192.0.2.1'", &flags)] {
        assert_eq!(config.non_default_lines().join("\n"), text);
        assert_eq!(config.warnings(), ["paths: this host has no interface \"absent0\" just now"]);
    }
}

#[test]
fn a_tenant_is_read_and_each_mistake_in_one_is_named() {
    let complete = |text: &str| {
        let mut config = parse(text)?;
        tenants::complete(&mut config.settings, "/run/rdsd/rdsd.sock".as_ref())
            .map(|()| config.non_default_lines())
    };
    let lines = [
        r#"tenants.web.socket = "/run/rdsd/tenants/web/rdsd.sock""#,
        r#"tenants.web.group = "33""#,
        r#"tenants.web.ports = [80, "4000-4099"]"#,
        r#"tenants.web.send_bytes = "8 MiB""#,
    ];
    let typed = "[tenants.web]\ngroup = 33\nports = [80, '4000 - 4099']\nsend_bytes = '8M'";
    assert_eq!(complete(typed).unwrap(), lines);
    assert_eq!(complete(&lines.join("\n")).unwrap(), lines);
    for (text, words) in [
        (
            "[tenants.web]\nport = 80",
            "f:2: unknown key tenants.web.port; a tenant's nearest is ports",
        ),
        ("[tenants.web]\nports = '9-8'", "f:2: tenants.web.ports: \"9-8\" is not a port"),
        ("[tenants.web]\nports = 1", "is not a port from 2"),
        ("[tenants.'../x']", "f:1: the tenant's name"),
        ("[[tenants]]\nname = 'web'", "as in [tenants.web]"),
        ("[tenants]\ngroup = 'web'", "f:2: each tenant is a table"),
        ("[tenant.web]", "the nearest is [tenants.NAME]"),
        ("tenants.a.socket = '/run/rdsd/rdsd.sock'", "tenants.a.socket is the same as socket"),
        ("[tenants.costarring]\n[tenants.liquid]", "rename one"),
    ] {
        let error = complete(text).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}
