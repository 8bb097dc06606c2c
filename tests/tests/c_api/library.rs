//! `librds.h`, and the files that a C program is built with.

use std::process::Command;

use rds_tests::{Daemon, Network, built, repository, run, sh};

use crate::{Program, build_directory, limited, preloaded};

const SCENARIOS: [&str; 6] = [
    "every_call",
    "waiting",
    "in_place",
    "other_descriptors",
    "outlived_by_a_call",
    "callbacks_keep_the_signal_mask",
];

pub fn pkg_config(options: &str) -> Vec<String> {
    let package = built("librds.pc");
    let flags = sh(&format!("pkg-config {options} '{}'", package.display()));
    flags.split_whitespace().map(String::from).collect()
}

pub fn rpath() -> String {
    format!("-Wl,-rpath,{}", build_directory().display())
}

fn with_shared_library(source: &str) -> Program {
    let mut flags = pkg_config("--cflags --libs");
    flags.push(rpath());
    Program::compile(source, &flags)
}

pub fn with_static_library(source: &str, more_flags: &[String]) -> Program {
    let flags = [&pkg_config("--cflags --libs --static"), more_flags].concat();
    let flags: Vec<_> = flags.iter().map(|flag| flag.replace("-lrds", "-l:librds.a")).collect();
    Program::compile(source, &flags)
}

#[test]
fn library_exports_what_the_header_declares_under_its_soname() {
    let library = built("librds.so");
    let read = |path| std::fs::read_to_string(repository().join(path)).expect("a source file");
    let exported =
        run(Command::new("nm").args(["-Dj", "--defined-only"]).arg(&library).env("LC_ALL", "C"));
    assert_eq!(exported, read("librds/librds.symbols"));

    let header = read("librds/include/librds.h");
    let mut declared: Vec<_> = header
        .lines()
        .filter_map(|line| {
            ["int ", "ssize_t ", "void *"].iter().find_map(|it| line.strip_prefix(it))
        })
        .filter_map(|line| line.split('(').next())
        .collect();
    declared.sort();
    assert_eq!(declared, exported.lines().collect::<Vec<_>>());

    let dynamic = run(Command::new("objdump").arg("-p").arg(&library));
    assert!(dynamic.lines().any(|line| line.split_whitespace().eq(["SONAME", "librds.so.1"])));
    assert!(!dynamic.contains("ibverbs"));
}

#[test]
fn header_stands_alone_in_strict_c() {
    let header = repository().join("librds/include/librds.h");
    run(Command::new("cc").args(["-std=c99", "-pedantic", "-Werror", "-fsyntax-only"]).arg(header));
}

#[test]
fn c_example_runs() {
    let (daemon, example) =
        (Daemon::builder().start(), with_shared_library("librds/examples/hello.c"));
    let output = run(&mut limited(&daemon, example.path()));
    assert_eq!(output, "server got \"hello, server\"\nclient got \"hello, client\"\n");
}

#[test]
fn calls_work_linked_either_way_with_and_without_the_preload() {
    let daemon = Daemon::builder().start();
    let source = "tests/programs/linked.c";
    for program in [with_shared_library(source), with_static_library(source, &[])] {
        for scenario in SCENARIOS {
            run(limited(&daemon, program.path()).arg(scenario));
            run(preloaded(&daemon, program.path()).arg(scenario));
        }
        run(preloaded(&daemon, program.path()).arg("mixed_with_preload"));
    }
}

#[test]
fn flush_times_out_on_a_silent_peer() {
    let (_network, [host]) = Network::with_hosts();
    let daemon = Daemon::builder().on(&host).tcp(host.ipv4()).start();
    let program = with_shared_library("tests/programs/linked.c");
    run(limited(&daemon, program.path()).arg("flush_to_a_silent_peer"));
}
