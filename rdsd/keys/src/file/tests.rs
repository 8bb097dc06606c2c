use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::*;

/// The seed of RFC 8032's first test vector.
const LINE: &str = "rdsd-key-1 nWGxne/9WmC6hEr0kuwsxERJxWl7MmkZcDusAxyuf2A=";

fn read_as(bytes: impl AsRef<[u8]>, mode: u32) -> Result<Vec<Seed>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
    read(file.path()).map_err(|error| error.cause.to_string())
}

#[test]
fn a_key_keeps_its_line_and_its_name() {
    let seeds = read_as(LINE, 0o400).unwrap();
    assert_eq!(
        text(&seeds),
        format!("# rdsd cluster key 06e3fd8fda29bb60. Keep it secret.\n{LINE}\n")
    );
}

#[test]
fn a_file_reads_the_same_however_it_was_saved_or_joined() {
    let seeds = [new_seed().unwrap(), new_seed().unwrap()];
    assert_ne!(seeds[0], seeds[1]);
    let clean = text(&seeds);
    let utf16 = "\u{feff}".encode_utf16().chain(clean.encode_utf16()).flat_map(u16::to_le_bytes);
    let saved: [Vec<u8>; 7] = [
        clean.replace('\n', "\r\n").into(),
        clean.replace('\n', "\r").into(),
        format!("\u{feff}{}", clean.trim_end()).into(),
        clean.replace('\n', " \t\n\n  ").into(),
        [b"# caf\xe9\n", clean.as_bytes()].concat(),
        clean.repeat(2).into(),
        utf16.collect(),
    ];
    saved.iter().for_each(|bytes| assert_eq!(read_as(bytes, 0o600), Ok(seeds.into()), "{bytes:?}"));
}

#[test]
fn each_fault_is_named_and_no_key_is_quoted() {
    let too_many = text(&(0..=MAX_KEYS as u8).map(|byte| [byte; 32]).collect::<Vec<_>>());
    let cases = [
        (LINE, 0o644, "world-readable, with mode 644"),
        (LINE, 0o640, "readable by its group"),
        (LINE, 0o602, "writable by other users"),
        (&LINE[..50], 0o600, "malformed: line 1 is no key"),
        (&format!("\n{}", &LINE[11..]), 0o600, "malformed: line 2 is no key"),
        ("# nothing\n", 0o600, "holds no key"),
        (&too_many, 0o600, "more than 8 keys"),
    ];
    for (bytes, mode, words) in cases {
        let said = read_as(bytes, mode).unwrap_err();
        assert!(said.contains(words) && !said.contains(&LINE[11..20]), "{said}");
    }
    let directory = tempfile::tempdir().unwrap();
    assert_eq!(read(directory.path()).unwrap_err().trouble(), KeyTrouble::Malformed);
    assert_eq!(read(&directory.path().join("key")).unwrap_err().trouble(), KeyTrouble::Missing);
}
