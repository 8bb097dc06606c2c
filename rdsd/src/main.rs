//! The `rdsd` command.
#![forbid(unsafe_code)]

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use clap::{CommandFactory, Parser};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use rdsd::config::{Config, DEFAULT_PATH, Flags, MAX_SHUTDOWN};
use rdsd::service::{self, Manager, Takeover};
use rdsd_runtime::{Daemon, ServiceManager};

/// `EX_CONFIG`, after which `rdsd.service` does not restart.
const BAD_CONFIGURATION: u8 = 78;
/// What the supervisor allows its child beyond the longest flush.
const TEARDOWN: Duration = Duration::from_secs(10);
/// systemd restarts at once and for ever, so a daemon that cannot start sets the pace itself.
const PAUSE_AFTER_FAILED_START: Duration = Duration::from_secs(1);

fn main() -> ExitCode {
    rdsd_runtime::prepare_for_limits();
    let flags = Flags::parse();
    if let Some(shell) = flags.completions {
        clap_complete::generate(shell, &mut Flags::command(), "rdsd", &mut io::stdout());
        return ExitCode::SUCCESS;
    }
    if flags.check {
        return check(&flags).unwrap_or(ExitCode::FAILURE);
    }
    service::start_logging();
    raise_descriptor_limit();
    let outcome = if flags.supervise {
        let arguments = env::args_os().skip(1).filter(|word| word != "--supervise").collect();
        service::supervise(arguments, MAX_SHUTDOWN + TEARDOWN)
    } else {
        serve(&flags)
    };
    let status = outcome.unwrap_or_else(|error| {
        tracing::error!("{error:#}");
        ExitCode::FAILURE
    });
    service::flush_log();
    status
}

fn check(flags: &Flags) -> io::Result<ExitCode> {
    let (mut out, mut errors) = (io::stdout(), io::stderr());
    let config = match Config::load(flags) {
        Ok(config) => config,
        Err(mistakes) => return writeln!(errors, "{mistakes}").map(|()| BAD_CONFIGURATION.into()),
    };
    if let Err(mistake) = config.settings.security.check() {
        return writeln!(errors, "{mistake}").map(|()| BAD_CONFIGURATION.into());
    }
    match config.file {
        Some(_) => writeln!(out, "# The configuration is valid.")?,
        None => writeln!(out, "# There is no {DEFAULT_PATH}, and none is needed.")?,
    }
    config.non_default_lines().iter().try_for_each(|line| writeln!(out, "{line}"))?;
    config.warnings().iter().try_for_each(|warning| writeln!(errors, "warning: {warning}"))?;
    Ok(ExitCode::SUCCESS)
}

/// Each socket takes two descriptors, and each link at least one.
fn raise_descriptor_limit() {
    let limit = Resource::RLIMIT_NOFILE;
    if let Err(errno) = getrlimit(limit).and_then(|(_, hard)| setrlimit(limit, hard, hard)) {
        tracing::warn!("cannot raise the limit on descriptors: {errno}");
    }
}

fn serve(flags: &Flags) -> anyhow::Result<ExitCode> {
    // A reload that comes during the start must wait, not kill.
    SigSet::from(Signal::SIGHUP).thread_block()?;
    rds_verbs::allow_destroy_after_unplug();
    #[cfg(feature = "crash-points")]
    rdsd_store::crash::set_hook(service::die_at_chosen_step);
    let (manager, mut inherited) = Manager::from_environment();
    let paces_itself = manager.has_store() && !manager.is_supervisor();
    let manager = Arc::new(manager);
    let Some(mut takeover) = Takeover::begin(manager.clone(), &mut inherited)? else {
        return Ok(ExitCode::SUCCESS);
    };
    let (daemon, mut config) = match start(flags, manager, &mut takeover, inherited) {
        Ok(started) => started,
        Err(status) => {
            if paces_itself && status != BAD_CONFIGURATION {
                thread::sleep(PAUSE_AFTER_FAILED_START);
            }
            return Ok(status.into());
        }
    };
    if let Some(address) = config.metrics_listen {
        let socket = config.settings.socket.clone();
        service::serve_metrics(address, move || Ok(rds_client::admin::status(&socket)?))?;
    }
    takeover.finish(&config.settings.socket);
    daemon.run(|running| {
        config.settings.clone_from(running);
        config.reload(flags)
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Logs why it cannot start, and gives the status to exit with.
fn start(
    flags: &Flags,
    manager: Arc<Manager>,
    takeover: &mut Takeover,
    mut inherited: Vec<(String, OwnedFd)>,
) -> Result<(Daemon, Config), u8> {
    let config = Config::load(flags).map_err(|mistakes| {
        mistakes.lines().for_each(|line| tracing::error!("{line}"));
        // Giving up would end the store, and with it the clients that wait for a mended file.
        if inherited.is_empty() { BAD_CONFIGURATION } else { 1 }
    })?;
    config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
    let claimed = takeover.claim(&config.settings.socket, &mut inherited);
    match claimed.and_then(|()| Daemon::start(config.settings.clone(), manager, inherited)) {
        Ok(daemon) => Ok((daemon, config)),
        Err(error) => {
            tracing::error!("{error:#}");
            Err(1)
        }
    }
}
