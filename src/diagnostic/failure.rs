//! The failures that a caller may want to tell from bad input.

use std::fmt;

#[derive(Debug)]
pub enum Failure {
    /// No plan fits the limit, or the machine.
    Memory(String),
    /// A loss or a weight has stopped being a finite number.
    Diverged(String),
    /// A GPU is missing, has refused its work, or was lost.
    Device(String),
    /// A listener has asked the work to stop.
    Interrupted,
}

impl Failure {
    pub fn is_memory(error: &anyhow::Error) -> bool {
        matches!(error.downcast_ref(), Some(Self::Memory(_)))
    }

    pub fn is_interruption(error: &anyhow::Error) -> bool {
        matches!(error.downcast_ref(), Some(Self::Interrupted))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Memory(message) | Self::Diverged(message) | Self::Device(message) => message,
            Self::Interrupted => "interrupted",
        })
    }
}

impl std::error::Error for Failure {}
