//! Ctrl-C, SIGTERM and SIGHUP: each ends `train` at once until it has steps to save, then asks it to stop.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static HAS_NOTHING_TO_SAVE: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));
/// The exit status that the latest signal asks for; 0 before any.
static STATUS: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

pub fn listen() -> Result<()> {
    for signal in [SIGINT, SIGTERM].into_iter().chain(hangup()) {
        let status = 128 + signal;
        flag::register_conditional_shutdown(signal, status, HAS_NOTHING_TO_SAVE.clone())
            .and_then(|_| flag::register_usize(signal, STATUS.clone(), status as usize))
            .context("cannot listen for signals")?;
    }
    Ok(())
}

/// From now on, a signal only sets `exit_status`.
pub fn defer() {
    HAS_NOTHING_TO_SAVE.store(false, Ordering::SeqCst);
}

pub fn exit_status() -> Option<u8> {
    let status = STATUS.load(Ordering::SeqCst);
    (status > 0).then_some(status as u8)
}

/// `None` under `nohup`, whose user wants the run to outlive the terminal.
#[cfg(unix)]
#[allow(unsafe_code)]
fn hangup() -> Option<i32> {
    // All zeros are a valid `sigaction`, and with no new action the call only reads the current one.
    let current = unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut current);
        current
    };
    (current.sa_sigaction != libc::SIG_IGN).then_some(libc::SIGHUP)
}

#[cfg(not(unix))]
fn hangup() -> Option<i32> {
    None
}
