//! A real-time client that polls on a worker's CPU.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, gettid};
use rds_tests::raw_client::RawClient;
use rds_tests::{Daemon, PATIENCE, checks, ip, sh, wait_until};

fn cpus_of(thread: Pid) -> Vec<usize> {
    let allowed = sched_getaffinity(thread).unwrap();
    (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap()).collect()
}

fn worker_of(daemon: &Daemon) -> Pid {
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.status().pid)).unwrap();
    let worker = threads.flatten().find(|thread| {
        fs::read_to_string(thread.path().join("comm")).is_ok_and(|it| it.starts_with("rdsd-worker"))
    });
    Pid::from_raw(worker.unwrap().file_name().to_str().unwrap().parse().unwrap())
}

#[test]
fn a_pinned_worker_that_is_starved_moves_away() {
    if !Command::new("chrt").args(["-f", "1", "true"]).output().unwrap().status.success() {
        return println!("skipped: SCHED_FIFO is refused here");
    }
    let all = cpus_of(Pid::from_raw(0));
    let (&cpu, others) = all.split_first().unwrap();
    let daemon = Daemon::builder().config(&format!("workers.cpus = [{cpu}]")).start();
    let (worker, address) = (worker_of(&daemon), (ip("127.0.0.1"), 4000).into());
    let is_over = AtomicBool::new(false);
    let poll = || {
        let client = RawClient::bind(&daemon.socket_path(), address);
        sh(&format!("chrt -f -p 1 {}", gettid()));
        let mut only = CpuSet::new();
        only.set(cpu).unwrap();
        sched_setaffinity(Pid::from_raw(0), &only).unwrap();
        let (start, mut is_answered) = (Instant::now(), true);
        while !is_over.load(Relaxed) && start.elapsed() < PATIENCE {
            if is_answered {
                assert!(client.push(address, b"tick"));
            }
            is_answered = client.pop().is_some();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(poll);
        wait_until("the warning", || daemon.log().contains(&format!("no time on CPU {cpu}")));
        checks::ping(&daemon.stack(), ip("127.0.0.1"), ip("127.0.0.1"));
        is_over.store(true, Relaxed);
    });
    assert_eq!(cpus_of(worker), if others.is_empty() { &all[..] } else { others });
}
