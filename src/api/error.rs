//! The way in and out of the library: errors, panics, and the caller's floating-point mode.

use std::fmt;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{anyhow, ensure};

use crate::diagnostic::Failure;
use crate::engine::FloatMode;
use crate::run::Event;

/// What the library's functions return.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Takes the events of a long call. `Break` stops the call, with `ErrorKind::Cancelled`.
pub type Listener<'a> = &'a mut dyn FnMut(Event<'_>) -> ControlFlow<()>;

/// As `Display`, it is the command line's own message: the cause, where it lies, and the likely fix.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    cause: anyhow::Error,
}

/// What a caller can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A model, a file, the data or an argument is wrong, or a file cannot be read or written.
    Invalid,
    /// The memory limit, or the machine, has no room for the model.
    Memory,
    /// A loss or a weight is no longer a finite number.
    Diverged,
    /// The listener has stopped the call.
    Cancelled,
    /// There is no such GPU, or it has failed. What the last checkpoint holds can go on on the CPU.
    Device,
    /// A bug in the library. The `Trainer` is only fit to be dropped.
    Internal,
}

impl Error {
    /// What can be done about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#}", self.cause)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause
            .root_cause()
            .downcast_ref::<std::io::Error>()
            .map(|it| it as _)
    }
}

/// Every public function does its work through this.
pub fn guarded<T>(work: impl FnOnce() -> anyhow::Result<T>) -> Result<T> {
    let _mode = FloatMode::standard();
    let outcome = catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text
            .or(panic.downcast_ref::<&str>().copied())
            .unwrap_or("a panic");
        Error {
            kind: ErrorKind::Internal,
            cause: anyhow!("internal error: {text}"),
        }
    })?;
    outcome.map_err(|cause| Error {
        kind: match cause.downcast_ref() {
            Some(Failure::Memory(_)) => ErrorKind::Memory,
            Some(Failure::Diverged(_)) => ErrorKind::Diverged,
            Some(Failure::Device(_)) => ErrorKind::Device,
            Some(Failure::Interrupted) => ErrorKind::Cancelled,
            None => ErrorKind::Invalid,
        },
        cause,
    })
}

/// The listener as `run` takes it.
pub fn stopping(listener: Listener) -> impl FnMut(Event) -> anyhow::Result<()> {
    |event| {
        ensure!(listener(event).is_continue(), Failure::Interrupted);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        let error = guarded::<()>(|| panic!("row {}", 3)).unwrap_err();
        assert_eq!(
            (error.kind(), &*error.to_string()),
            (ErrorKind::Internal, "internal error: row 3")
        );
    }
}
