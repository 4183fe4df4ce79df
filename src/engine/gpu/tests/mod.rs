//! What only the GPU does. `engine/tests` has the cases of every engine.

mod device;
mod limits;

use std::sync::LazyLock;

use super::runtime::{Connection, Runner};
use super::{Gpu, Limits};
use crate::engine::tests::harness::Setup;

/// Without a GPU these tests pass unrun, unless `TRAINER_TEST_GPU` is set.
fn connect() -> Option<Connection> {
    match Connection::open(None, 0) {
        Ok((connection, _)) => Some(connection),
        Err(error) if std::env::var_os("TRAINER_TEST_GPU").is_some() => panic!("{error}"),
        Err(_) => None,
    }
}

/// The device, held to these limits.
fn within(limits: Limits) -> Option<Setup> {
    static SHARED: LazyLock<Option<Connection>> = LazyLock::new(connect);
    let mut connection = SHARED.clone()?;
    connection.limits = Limits {
        has_subgroups: limits.has_subgroups && connection.limits.has_subgroups,
        is_software: connection.limits.is_software,
        ..limits
    };
    Some(Setup::new(format!("{limits:?}"), move |_| {
        Box::new(Gpu {
            runner: Runner::new(connection.clone()),
        })
    }))
}

/// Both have wgpu's default limits. Small cases leave the first idle, so it cuts sums and takes a thread for
/// each; they fill the second, so it takes tiles.
pub fn setups() -> Vec<Setup> {
    let small = Limits {
        busy_threads: 32,
        has_subgroups: true,
        ..Limits::default()
    };
    [Limits::default(), small]
        .into_iter()
        .filter_map(within)
        .collect()
}
