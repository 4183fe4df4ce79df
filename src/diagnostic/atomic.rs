//! Replaces a file so that a crash or a full disk leaves the old one whole, and no new one in part.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use tempfile::TempPath;

/// Starts the name of a file that is about to replace another.
pub const TEMPORARY_PREFIX: &str = ".partial-";
const MOST_LINKS: usize = 40;

static STDOUT_HOLDS_A_FILE: AtomicBool = AtomicBool::new(false);

/// Whether a file was written to `/dev/stdout`, which any further text there would spoil.
pub fn stdout_holds_a_file() -> bool {
    STDOUT_HOLDS_A_FILE.load(Ordering::Relaxed)
}

/// Writes beside `path`, syncs, then renames. The folder must exist. A link is followed, a stream or
/// a device is written to, and a file that is replaced keeps its mode and owner.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let written = || match Target::of(path)? {
        Target::Stdout => {
            STDOUT_HOLDS_A_FILE.store(true, Ordering::Relaxed);
            write_buffered(io::stdout().lock(), write)
        }
        Target::Stream => write_buffered(File::options().append(true).open(path)?, write),
        Target::File(path) => replace(&path, write),
    };
    written().with_context(|| format!("cannot write {}", path.display()))
}

enum Target {
    Stdout,
    /// A device, a pipe, or whatever the shell has opened for this process.
    Stream,
    /// At the end of any links. It need not exist.
    File(PathBuf),
}

impl Target {
    fn of(path: &Path) -> io::Result<Self> {
        let mut path = std::path::absolute(path)?;
        for _ in 0..MOST_LINKS {
            let folder = path.parent().unwrap_or(&path);
            let folder = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
            if folder == Path::new("/dev/fd") || folder.starts_with("/proc") {
                let is_stdout = path.ends_with("fd/1");
                return Ok(if is_stdout {
                    Self::Stdout
                } else {
                    Self::Stream
                });
            }
            match fs::read_link(&path) {
                Ok(next) => path = folder.join(next),
                Err(_) if path.metadata().is_ok_and(|it| !it.is_file()) => return Ok(Self::Stream),
                Err(_) => return Ok(Self::File(path)),
            }
        }
        Err(io::Error::other("its links lead in a circle"))
    }
}

fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let folder = path.parent().context("it names no file")?;
    let (file, name) = match nameless::create(folder) {
        Some(file) => (file, None),
        None => {
            let (file, name) = with_temporary_name(folder, |name| File::create_new(name))?;
            (file, Some(name))
        }
    };
    if let Ok(old) = path.metadata() {
        take_over_access(&file, &old)?;
    }
    write_buffered(&file, write)?;
    file.sync_all()?;
    let mut name = match name {
        Some(name) => name,
        None => with_temporary_name(folder, |name| nameless::link(&file, name))?.1,
    };
    // On Windows, only this rename can replace a file that a reader still has open.
    fs::rename(&name, path)?;
    name.disable_cleanup(true);
    #[cfg(unix)]
    File::open(folder)?.sync_all()?;
    Ok(())
}

fn with_temporary_name<T>(
    folder: &Path,
    make: impl FnMut(&Path) -> io::Result<T>,
) -> io::Result<(T, TempPath)> {
    let mut builder = tempfile::Builder::new();
    let made = builder.prefix(TEMPORARY_PREFIX).make_in(folder, make)?;
    Ok(made.into_parts())
}

fn take_over_access(file: &File, old: &Metadata) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        // Only root may give a file away; anyone else can at most keep its group.
        let _ = fchown(file, Some(old.uid()), Some(old.gid()))
            .or_else(|_| fchown(file, None, Some(old.gid())));
    }
    // Some file systems give every file one mode, and refuse to set it.
    if file.metadata()?.permissions() == old.permissions() {
        return Ok(());
    }
    file.set_permissions(old.permissions())
}

fn write_buffered(out: impl Write, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let mut writer = BufWriter::with_capacity(1 << 16, out);
    write(&mut writer)?;
    Ok(writer.flush()?)
}

/// A file that has no name until it is whole, so that not even a kill leaves a part of it.
#[cfg(target_os = "linux")]
mod nameless {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::path::{Path, PathBuf};

    use rustix::fs::{AtFlags, CWD, Mode, OFlags};

    fn handle(file: &File) -> PathBuf {
        format!("/proc/self/fd/{}", file.as_raw_fd()).into()
    }

    /// `None` if the file system has no such files, or there is no `/proc` to name one through.
    pub fn create(folder: &Path) -> Option<File> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from(0o666)).ok()?);
        handle(&file).exists().then_some(file)
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        rustix::fs::linkat(CWD, handle(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?;
        Ok(())
    }
}

#[cfg(not(target_os = "linux"))]
mod nameless {
    use std::fs::File;
    use std::io;
    use std::path::Path;

    pub fn create(_: &Path) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(test)]
mod tests {
    use super::write_atomically;

    #[test]
    fn a_failed_write_keeps_the_old_file_and_leaves_nothing_behind() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        write_atomically(&path, |out| Ok(out.write_all(b"old")?)).unwrap();
        let failed = write_atomically(&path, |out| {
            out.write_all(b"new")?;
            anyhow::bail!("disk full")
        });
        assert!(format!("{:#}", failed.unwrap_err()).ends_with("file: disk full"));
        assert_eq!(std::fs::read(&path).unwrap(), b"old");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
