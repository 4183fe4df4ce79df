//! Joining the other ranks, adding up with them, and leaving.

use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, anyhow, ensure};

use super::launcher::{LIBRARY_VARIABLE, Launcher, wait_until_stderr_is_read};
use super::mpi::Mpi;

/// This process among those of one `mpirun`. By default, it is alone.
#[derive(Clone, Copy, Default)]
pub struct Ranks(Option<&'static World>);

struct World {
    mpi: Mpi,
    index: usize,
    launcher: Launcher,
    /// How many sums of floats there have been, and their bytes.
    exchanged: [AtomicU64; 2],
}

impl World {
    fn join(launcher: Launcher) -> Result<Self> {
        let help = format!(
            "help: set {LIBRARY_VARIABLE} to the path of the launcher's own libmpi, or to `none` for separate jobs"
        );
        let mut first_error = None;
        let loaded = launcher
            .libraries()
            .into_iter()
            .find_map(|path| match Mpi::load(&path) {
                Ok(mpi) => Some((mpi, path)),
                Err(error) => {
                    // That a guessed place has no such file says little.
                    if path.is_relative()
                        || path.exists()
                        || std::env::var_os(LIBRARY_VARIABLE).is_some()
                    {
                        first_error.get_or_insert(error.to_string());
                    }
                    None
                }
            });
        let (mpi, path) = loaded.ok_or_else(|| {
            anyhow!(
                "this is one of {} processes of an MPI launcher, but no MPI library loads: {}\n{help}",
                launcher.count,
                first_error.unwrap_or_default()
            )
        })?;
        let [index, count] = mpi.start()?;
        if count != launcher.count {
            // Some libraries hang or complain at exit otherwise.
            mpi.finish()?;
        }
        ensure!(
            count == launcher.count,
            "the launcher started {} processes, but {} sees {count}: it belongs to another MPI, and each process would train alone\n{help}",
            launcher.count,
            path.display()
        );
        Ok(Self {
            mpi,
            index,
            launcher,
            exchanged: Default::default(),
        })
    }
}

impl Ranks {
    pub(crate) fn join() -> Result<Self> {
        // MPI can start only once in a process.
        static WORLD: OnceLock<Result<Option<World>>> = OnceLock::new();
        match WORLD.get_or_init(|| Launcher::find().map(World::join).transpose()) {
            Ok(world) => Ok(Self(world.as_ref())),
            Err(error) => Err(anyhow!("{error:#}")),
        }
    }

    /// From 0. Only that first one writes files.
    pub fn index(self) -> usize {
        self.0.map_or(0, |world| world.index)
    }

    /// At least 1.
    pub fn count(self) -> usize {
        self.0.map_or(1, |world| world.launcher.count)
    }

    /// Waits until every rank has called it, and ends MPI. These ranks are of no use after it.
    pub fn leave(self) {
        if let Some(world) = self.0 {
            // The work is done and saved, and a rank that has failed since says so itself.
            let _ = self.any(false).and_then(|_| world.mpi.finish());
        }
    }

    /// After an error is printed: ends the process of every rank with status 1. Alone, it does nothing.
    pub fn abort(self) {
        if let Some(world) = self.0 {
            wait_until_stderr_is_read();
            let _ = world.mpi.abort(1);
        }
    }

    pub(crate) fn is_alone(self) -> bool {
        self.0.is_none()
    }

    /// Its place among the ranks of its machine, and their number.
    pub(crate) fn local(self) -> [usize; 2] {
        self.0.map_or([0, 1], |world| world.launcher.local)
    }

    pub(super) fn sum_floats(self, values: &mut [f32]) -> Result<()> {
        let Some(world) = self.0 else { return Ok(()) };
        world.exchanged[0].fetch_add(1, Relaxed);
        world.exchanged[1].fetch_add(size_of_val(values) as u64, Relaxed);
        world.mpi.sum_floats(values)
    }

    /// How many exchanges the training steps have made so far, and their bytes.
    pub(crate) fn exchanged(self) -> Option<[u64; 2]> {
        Some(
            self.0?
                .exchanged
                .each_ref()
                .map(|count| count.load(Relaxed)),
        )
    }

    /// Every rank gets the same sums.
    pub(crate) fn sum(self, values: &mut [f64]) -> Result<()> {
        self.0.map_or(Ok(()), |world| world.mpi.sum_doubles(values))
    }

    pub(crate) fn any(self, flag: bool) -> Result<bool> {
        let mut count = [flag.into()];
        self.sum(&mut count)?;
        Ok(count[0] > 0.0)
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "rank {} of {}", self.index(), self.count())
    }
}
