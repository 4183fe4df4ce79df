//! What `mpirun` and its like tell the processes that they start, where their library is, and how they read
//! those processes' errors.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// It names the library, or is `none` for jobs that are meant to be separate.
pub const LIBRARY_VARIABLE: &str = "TRAINER_MPI";

pub struct Launcher {
    pub count: usize,
    /// This process's place among those on its machine, and their number.
    pub local: [usize; 2],
    is_open_mpi: bool,
}

fn number(names: &[&str]) -> Option<usize> {
    names
        .iter()
        .find_map(|name| env::var(name).ok()?.parse().ok())
}

impl Launcher {
    /// `None` unless this is one of several processes.
    pub fn find() -> Option<Self> {
        if env::var(LIBRARY_VARIABLE).is_ok_and(|it| it.eq_ignore_ascii_case("none")) {
            return None;
        }
        // PMIx has no variable for the count.
        let of_slurm = || number(&["PMIX_RANK"]).and(number(&["SLURM_STEP_NUM_TASKS"]));
        let count = number(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]).or_else(of_slurm)?;
        (count > 1).then(|| Self {
            count,
            local: [
                number(&[
                    "OMPI_COMM_WORLD_LOCAL_RANK",
                    "MPI_LOCALRANKID",
                    "SLURM_LOCALID",
                ])
                .unwrap_or(0),
                number(&["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"])
                    .unwrap_or(1)
                    .max(1),
            ],
            is_open_mpi: number(&["PMI_SIZE"]).is_none(),
        })
    }

    /// The libraries to try, in order. A bare name is looked for by the system.
    pub fn libraries(&self) -> Vec<PathBuf> {
        if let Some(named) = env::var_os(LIBRARY_VARIABLE).filter(|it| !it.is_empty()) {
            return vec![named.into()];
        }
        let own: &[&str] = match (self.is_open_mpi, cfg!(target_os = "macos")) {
            (true, false) => &["libmpi.so.40"],
            (true, true) => &["libmpi.40.dylib"],
            (false, false) => &["libmpi.so.12", "libmpich.so.12"],
            (false, true) => &["libmpi.12.dylib"],
        };
        // Several may be installed, and only the launcher's own can talk to it.
        let beside =
            |program: PathBuf| Some(program.canonicalize().ok()?.parent()?.with_file_name("lib"));
        let path = env::var_os("PATH").unwrap_or_default();
        let on_path = env::split_paths(&path)
            .filter(|folder| folder.is_absolute())
            .find_map(|folder| beside(folder.join("mpirun")));
        let folders = [
            env::var_os("OMPI_LIBDIR_LOC").map(PathBuf::from),
            launching_program().and_then(beside),
            Some(PathBuf::new()),
            on_path,
        ];
        let in_each = |folder: PathBuf| own.iter().map(move |name| folder.join(name));
        let others = ["libmpi_abi.so.1", "libmpi.so"].map(|name| Path::new(name).to_owned());
        folders
            .into_iter()
            .flatten()
            .flat_map(in_each)
            .chain(others)
            .collect()
    }
}

/// The nearest process above this one that belongs to a launcher. There may be a script or a profiler between.
fn launching_program() -> Option<PathBuf> {
    const NAMES: [&str; 5] = ["hydra", "mpiexec", "mpirun", "orte", "prte"];
    let parent = |process: &String| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        Some(
            status
                .lines()
                .find_map(|line| line.strip_prefix("PPid:"))?
                .trim()
                .to_owned(),
        )
    };
    let is_launcher = |program: &PathBuf| {
        let name = program.file_name().unwrap_or_default().to_string_lossy();
        NAMES.iter().any(|start| name.starts_with(start))
    };
    let processes = std::iter::successors(Some("self".to_owned()), parent);
    processes
        .filter_map(|process| fs::read_link(format!("/proc/{process}/exe")).ok())
        .find(is_launcher)
}

/// MPICH's launcher ends an aborted job without reading what is still in the pipe of a rank's stderr.
/// What it has read, it passes on before the abort.
pub fn wait_until_stderr_is_read() {
    #[cfg(unix)]
    {
        use std::time::{Duration, Instant};

        // Nobody may be reading, and on a terminal the count is of typed characters.
        const PATIENCE: Duration = Duration::from_secs(3);
        let start = Instant::now();
        let is_unread = || rustix::io::ioctl_fionread(std::io::stderr()).is_ok_and(|it| it > 0);
        while is_unread() && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
