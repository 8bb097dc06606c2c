//! Programs that `rdsctl run` starts under sanitizers, a memory checker and a false clock.

use std::process::Command;

use rds_tests::{Daemon, built, run, sh};

use crate::confined::SOURCE;
use crate::{Program, limited};

fn rdsctl_run(daemon: &Daemon) -> Command {
    let mut command = limited(daemon, built("rdsctl"));
    command.args(["run", "--"]);
    command
}

#[test]
fn sanitizers_start_and_find_nothing() {
    let daemon = Daemon::builder().start();
    for (sanitizers, runtime) in [("address,undefined", "libasan.so"), ("thread", "libtsan.so")] {
        let flags = [&format!("-fsanitize={sanitizers}"), "-fno-sanitize-recover=all"];
        let program = Program::compile(SOURCE, &flags);
        for preload in [String::new(), sh(&format!("cc -print-file-name={runtime}"))] {
            // Old sanitizers cannot cope with as much randomness as new kernels put in addresses.
            let mut command = limited(&daemon, "setarch");
            command.args(["--addr-no-randomize", "env", &format!("LD_PRELOAD={}", preload.trim())]);
            command.arg(built("rdsctl")).arg("run").arg(program.path());
            run(command.arg("threads_ordered_by_a_message"));
        }
    }
}

#[test]
fn valgrind_finds_nothing() {
    let (daemon, program) = (Daemon::builder().start(), Program::compile(SOURCE, &[""; 0]));
    let valgrind = ["valgrind", "--quiet", "--error-exitcode=1", "--leak-check=full"];
    let output = rdsctl_run(&daemon).args(valgrind).arg(program.path()).arg("everything").output();
    let output = output.unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn time_outs_run_on_the_real_clock() {
    let (daemon, program) = (Daemon::builder().start(), Program::compile(SOURCE, &[""; 0]));
    // The last one stands still.
    for time in ["+10y", "-10y", "+0 x0.000001", "2020-01-01 00:00:00"] {
        let mut command = rdsctl_run(&daemon);
        command.args(["faketime", "-f", time]).env("FAKETIME_DONT_FAKE_MONOTONIC", "0");
        run(command.arg(program.path()).arg("everything"));
    }
}
