//! The RPM packages, made from the programs under test.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use rds_tests::{built, repository, run, sh};

use crate::packages::{make, packages, packed};
use crate::support::assert_fails;

/// Has the directory `rpm` with the packages, and `older/rpm` with those of an earlier commit.
pub fn rpms() -> &'static Path {
    static MADE: OnceLock<PathBuf> = OnceLock::new();
    let pack = |name, commit_time| {
        packed(name, |output| {
            let mut make = make("rpm");
            make.arg(format!("TARGET_DIR={}", output.display()));
            make.env("RPM_PAYLOAD", "w1.gzdio").env("SOURCE_DATE_EPOCH", commit_time);
            make
        })
    };
    MADE.get_or_init(|| {
        pack("rpms/older", "1700000000");
        pack("rpms", "1700000001")
    })
}

#[test]
fn the_rpms_pass_rpmlint_and_need_nothing_that_rpm_4_14_lacks() {
    let rpms = format!("'{}'/rpm/*.rpm", rpms().display());
    let settings = repository().join("packaging/rpm/rpmlint.toml");
    sh(&format!("rpmlint --strict --config '{}' {rpms}", settings.display()));

    let required = sh(&format!("rpm --query --package --requires {rpms}"));
    for feature in required.lines().filter(|line| line.starts_with("rpmlib(")) {
        let known = ["CompressedFileNames", "FileDigests", "PayloadFilesHavePrefix"];
        assert!(known.iter().any(|name| feature.contains(name)), "{feature}");
    }
    assert!(required.contains("libibverbs.so.1()(64bit)"), "{required}");
    let provided = sh(&format!("rpm --query --package --provides {rpms}"));
    assert!(provided.contains("librds.so.1()(64bit)"), "{provided}");
}

#[test]
fn each_rpm_has_the_files_of_its_debian_package() {
    let multiarch = format!("/usr/lib/{}/", sh("dpkg-architecture -q DEB_HOST_MULTIARCH").trim());
    let in_rhel = |path: &str| {
        let path = path.replace(&multiarch, "/usr/lib64/").replace("./lib/", "./usr/lib/");
        path.replace("vendor-completions", "site-functions").split_off(1)
    };
    let debians_own = ["/copyright", "/changelog.gz", "/lintian/overrides/librds1"];
    // A trigger links to the second.
    let rpms_own = ["/usr/share/licenses/", "/usr/share/rdsd/10-sandbox.conf"];
    let files = |listing: String, own: &[&str]| -> BTreeSet<String> {
        let files = listing.lines().filter(|line| !line.starts_with('d'));
        let paths = files.filter_map(|line| line.split(' ').find(|word| word.starts_with("./")));
        paths.map(in_rhel).filter(|path| !own.iter().any(|part| path.contains(part))).collect()
    };
    for (deb, rpm) in [("rdsd", "rdsd"), ("librds1", "librds"), ("librds-dev", "librds-devel")] {
        let in_deb = sh(&format!("dpkg-deb --contents '{}'/{deb}_*.deb", packages().display()));
        let in_rpm = sh(&format!(
            "rpm -qp --queryformat '[%{{FILEMODES:perms}} .%{{FILENAMES}}\\n]' \
             '{}'/rpm/{rpm}-[0-9]*.rpm",
            rpms().display()
        ));
        assert!(!in_rpm.contains(&multiarch) && !in_rpm.contains("./lib/"), "{in_rpm}");
        let in_deb = files(in_deb, &debians_own);
        assert!(!in_deb.is_empty());
        assert_eq!(files(in_rpm, &rpms_own), in_deb, "{rpm}");
    }
}

#[test]
fn rpm_installs_upgrades_and_erases_them() {
    let scenario = repository().join("tests/rpm-lifecycle");
    let scratch = tempfile::tempdir().unwrap();
    run(Command::new("unshare").args(["--mount", "--net"]).arg(scenario).args([
        &rpms().join("older/rpm"),
        &rpms().join("rpm"),
        scratch.path(),
    ]));
}

#[test]
fn a_host_with_dnf_is_told_what_to_install_in_its_own_names() {
    let bare = tempfile::tempdir().unwrap();
    let lay_out = "for name in bash make grep sort id; do ln -s $(command -v $name) .; done
        ln -s /bin/false dnf";
    run(Command::new("sh").args(["-ec", lay_out]).current_dir(&bare));
    let told = |target, names: &str| {
        let mut make = make(target);
        make.env("PATH", bare.path()).env_remove("LIBCLANG_PATH");
        assert_fails(&mut make, 2, names);
    };
    told("rpm", "Run as root: dnf install binutils rpm-build\n");
    told("build", " gcc glibc-devel pkgconf-pkg-config rdma-core-devel\n");
}

/// Otherwise they could not be built on RHEL 8.
#[test]
fn the_programs_call_nothing_that_glibc_2_28_lacks() {
    // These have later versions only because they were moved or rewritten.
    let is_old = |name: &str| {
        let families = ["pthread_", "timer_", "sem_", "dl", "stat", "fstat", "lstat", "log", "exp"];
        let is_new = ["clock", "sigmask_np", "find_object"].iter().any(|new| name.contains(new));
        families.iter().any(|family| name.starts_with(family)) && !is_new
            || ["__libc_start_main", "pow", "powf"].contains(&name)
    };
    for program in ["rdsd", "rdsctl", "librds.so", "librds_preload.so"] {
        let symbols = run(Command::new("nm").args(["-D", "--undefined-only"]).arg(built(program)));
        let needed = symbols.lines().filter_map(|line| line.trim().strip_prefix("U "));
        let late = needed
            .filter_map(|symbol| symbol.split_once("@GLIBC_2."))
            .filter(|(_, minor)| minor.parse().is_ok_and(|minor: u32| minor > 28));
        let lacking = Vec::from_iter(late.filter(|(name, _)| !is_old(name)));
        assert!(lacking.is_empty(), "{program} needs {lacking:?}");
    }
}
