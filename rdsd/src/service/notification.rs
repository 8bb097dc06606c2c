//! The text of a notification, as `sd_notify(3)` defines it.

/// What the daemon said. Lines that the supervisor has no use for are ignored.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Notification<'a> {
    pub ready: bool,
    pub watchdog: bool,
    pub store_descriptors: bool,
    pub remove_descriptors: bool,
    pub name: Option<&'a str>,
}

impl<'a> Notification<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut notification = Self::default();
        for assignment in text.lines().filter_map(|line| line.split_once('=')) {
            match assignment {
                ("READY", "1") => notification.ready = true,
                ("WATCHDOG", "1") => notification.watchdog = true,
                ("FDSTORE", "1") => notification.store_descriptors = true,
                ("FDSTOREREMOVE", "1") => notification.remove_descriptors = true,
                ("FDNAME", name) if is_valid_name(name) => notification.name = Some(name),
                _ => {}
            }
        }
        notification
    }
}

/// Whether systemd accepts this as a descriptor's name.
pub fn is_valid_name(name: &str) -> bool {
    (1..=255).contains(&name.len()) && name.bytes().all(|b| matches!(b, b' '..=b'~') && b != b':')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_known_lines_and_skips_the_rest() {
        let expected =
            Notification { store_descriptors: true, name: Some("a=b"), ..Default::default() };
        assert_eq!(Notification::parse("STATUS=x\nFDSTORE=1\nREADY=0\n\nFDNAME=a=b\n"), expected);
    }

    #[test]
    fn a_name_that_would_split_the_list_is_none() {
        assert_eq!(Notification::parse("FDNAME=a:b").name, None);
        assert_eq!(Notification::parse("FDNAME=").name, None);
    }
}
