//! The folder that holds one run's files, and the lock that gives it one writer.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Write};
use std::ops::Deref;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tracing::info;

use super::epoch::EpochRecord;
use super::origin::Origin;
use super::tensorboard::{self, EVENTS_FILE};
use crate::diagnostic::{TEMPORARY_PREFIX, is_same_file, write_atomically};

/// More epochs than this are thinned out, so that a long run takes no more memory to report.
const MOST_HISTORY: usize = 512;

#[derive(Clone, Debug)]
pub struct RunDirectory {
    pub path: PathBuf,
}

impl RunDirectory {
    /// `chosen`, or else `runs/<the model file's stem>`.
    pub fn new(chosen: Option<&Path>, model_file: &Path) -> Self {
        let default = || Path::new("runs").join(model_file.file_stem().unwrap_or_default());
        let path = chosen.map_or_else(default, Path::to_owned);
        Self { path }
    }

    pub fn last(&self) -> PathBuf {
        self.path.join("last.safetensors")
    }

    pub fn best(&self) -> PathBuf {
        self.path.join("best.safetensors")
    }

    pub fn metrics(&self) -> PathBuf {
        self.path.join("metrics.jsonl")
    }

    fn events(&self) -> PathBuf {
        self.path.join(EVENTS_FILE)
    }

    pub fn report(&self) -> PathBuf {
        self.path.join("report.html")
    }

    /// Copies of the pretrained file, under each extension that it may have.
    fn bases(&self) -> [PathBuf; 2] {
        ["started-from.bin", "started-from.safetensors"].map(|name| self.path.join(name))
    }

    /// The files that no other output may replace.
    pub fn weight_files(&self) -> Vec<PathBuf> {
        [[self.last(), self.best()], self.bases()].concat()
    }

    /// Copies the run's pretrained file, which is about to be replaced, unless it has been copied.
    pub fn keep_base(&self, base: &Path) -> Result<()> {
        let extension = base.extension().unwrap_or_default().to_ascii_lowercase();
        let copy = self.path.join("started-from").with_extension(extension);
        if !copy.exists() {
            write_atomically(&copy, |file| {
                Ok(io::copy(&mut File::open(base)?, file).map(drop)?)
            })?;
            info!(
                "Kept the pretrained {} as {}",
                base.display(),
                copy.display()
            );
        }
        Ok(())
    }

    /// The numbers of the subfolders that hold earlier runs, the latest first.
    fn earlier_runs(&self) -> io::Result<Vec<u32>> {
        let entries = fs::read_dir(&self.path)?.flatten();
        let mut numbers: Vec<u32> = entries
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
            .collect();
        numbers.sort_by(|a, b| b.cmp(a));
        Ok(numbers)
    }

    fn subfolder(&self, number: u64) -> Self {
        Self {
            path: self.path.join(number.to_string()),
        }
    }

    /// Model files of one name share a default directory. This finds the latest run of this
    /// one, if it has been moved aside.
    pub fn latest_run_of(self, model_file: &Path) -> Result<Self> {
        if !Origin::read(&self.path)?.is_some_and(|it| it.is_of_another(model_file)) {
            return Ok(self);
        }
        for number in self.earlier_runs()? {
            let earlier = self.subfolder(number.into());
            if Origin::read(&earlier.path)?.is_some_and(|it| is_same_file(&it.model, model_file)) {
                return Ok(earlier);
            }
        }
        Ok(self)
    }

    /// Visits the epochs in `metrics.jsonl`, without a line that a kill cut short.
    pub fn for_each_epoch(&self, mut visit: impl FnMut(EpochRecord) -> Result<()>) -> Result<()> {
        let path = self.metrics();
        if !path.exists() {
            return Ok(());
        }
        let failure = || format!("cannot read {}", path.display());
        for line in BufReader::new(File::open(&path).with_context(failure)?).split(b'\n') {
            if let Ok(MetricsLine::Epoch(record)) =
                serde_json::from_slice(&line.with_context(failure)?)
            {
                visit(record)?;
            }
        }
        Ok(())
    }

    pub fn history(&self) -> Result<History> {
        let (mut history, mut stride) = (History::default(), 1usize);
        self.for_each_epoch(|record| {
            let epochs = &mut history.epochs;
            if epochs.len() == MOST_HISTORY {
                stride = stride.saturating_mul(2);
                epochs.retain(|kept| kept.epoch % stride == 1);
            }
            epochs.pop_if(|last| last.epoch % stride != 1 % stride);
            history.train_seconds += record.train_seconds.unwrap_or_default();
            epochs.push(record);
            Ok(())
        })?;
        Ok(history)
    }

    /// Creates the folder if need be, and claims it until the result is dropped or the process dies.
    pub fn lock(self) -> Result<LockedRun> {
        let folder = self.path.display();
        let lock = fs::create_dir_all(&self.path)
            .and_then(|()| File::create(self.path.join(".lock")))
            .with_context(|| format!("cannot write to the run directory {folder}"))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!(
                "another run is using the run directory {folder}\n\
                 help: wait for it to end, or give this run its own with --out DIR"
            ),
            // Some systems and network folders have no locks, which is no reason not to train there.
            Err(TryLockError::Error(error)) if has_no_locks(&error) => {}
            Err(TryLockError::Error(error)) => {
                return Err(error).context(format!("cannot lock the run directory {folder}"));
            }
        }
        self.remove_unfinished_saves()
            .with_context(|| format!("cannot tidy the run directory {folder}"))?;
        Ok(LockedRun {
            directory: self,
            _lock: lock,
        })
    }

    fn remove_unfinished_saves(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if entry
                .file_name()
                .to_string_lossy()
                .starts_with(TEMPORARY_PREFIX)
            {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }
}

fn has_no_locks(error: &io::Error) -> bool {
    #[cfg(unix)]
    if error.raw_os_error() == Some(libc::ENOLCK) {
        return true;
    }
    error.kind() == io::ErrorKind::Unsupported
}

/// A run directory that this process alone may write.
pub struct LockedRun {
    directory: RunDirectory,
    _lock: File,
}

impl Deref for LockedRun {
    type Target = RunDirectory;

    fn deref(&self) -> &RunDirectory {
        &self.directory
    }
}

impl LockedRun {
    /// Moves an earlier run's files into the next numbered subfolder, and returns that folder.
    pub fn set_aside_earlier_run(&self) -> Result<Option<PathBuf>> {
        // `last` goes first, so that a kill part-way cannot leave half a run to be resumed.
        let mut files = vec![
            self.last(),
            self.best(),
            self.metrics(),
            self.events(),
            self.report(),
        ];
        let origin = Origin::read(&self.path).ok().flatten();
        files.extend(self.bases());
        // One that can be read is written anew, since its paths start from its folder.
        files.extend(origin.is_none().then(|| self.path.join(Origin::FILE)));
        files.retain(|file| file.exists());
        if files.is_empty() {
            return Ok(None);
        }
        let moved = || -> Result<PathBuf> {
            let highest = self.earlier_runs()?.first().copied().unwrap_or(0);
            let folder = self.subfolder(u64::from(highest) + 1);
            fs::create_dir(&folder.path)?;
            origin
                .map(|origin| origin.write(&folder.path))
                .transpose()?;
            for file in files {
                fs::rename(
                    &file,
                    folder.path.join(file.file_name().unwrap_or_default()),
                )?;
            }
            Ok(folder.path)
        };
        let context = || format!("cannot move the earlier run in {}", self.path.display());
        moved().map(Some).with_context(context)
    }

    pub fn append_epoch(&self, record: &EpochRecord) -> Result<()> {
        let append = |path: &Path, header: Vec<u8>, bytes: Vec<u8>| {
            let written = OpenOptions::new()
                .create(true)
                .append(true)
                .open(path)
                .and_then(|mut file| {
                    file.write_all(&if file.metadata()?.len() == 0 {
                        [header, bytes].concat()
                    } else {
                        bytes
                    })?;
                    Ok(file)
                });
            written.with_context(|| format!("cannot write {}", path.display()))
        };
        // The events need no sync, since a resumed run writes them anew.
        append(
            &self.events(),
            tensorboard::header(),
            tensorboard::event(record),
        )?;
        Ok(append(&self.metrics(), Vec::new(), metrics_line(record)?.into())?.sync_data()?)
    }

    /// Drops the lines that are ahead of the checkpoint, since those epochs will be run again.
    pub fn keep_epochs(&self, finished: usize) -> Result<()> {
        write_atomically(&self.metrics(), |file| {
            self.for_each_epoch(|record| {
                if record.epoch <= finished {
                    file.write_all(metrics_line(&record)?.as_bytes())?;
                }
                Ok(())
            })
        })?;
        write_atomically(&self.events(), |file| {
            file.write_all(&tensorboard::header())?;
            self.for_each_epoch(|record| Ok(file.write_all(&tensorboard::event(&record))?))
        })
    }
}

#[derive(Default)]
pub struct History {
    /// Evenly spaced from the first, and the last.
    pub epochs: Vec<EpochRecord>,
    /// Of all epochs.
    pub train_seconds: f64,
}

/// The same object as `train --json` prints.
#[derive(serde::Serialize, serde::Deserialize)]
#[serde(tag = "event", rename_all = "lowercase")]
enum MetricsLine {
    Epoch(EpochRecord),
}

fn metrics_line(record: &EpochRecord) -> Result<String> {
    Ok(serde_json::to_string(&MetricsLine::Epoch(record.clone()))? + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_history_is_thinned_and_a_torn_line_is_skipped() {
        let folder = tempfile::tempdir().unwrap();
        let run = RunDirectory::new(Some(folder.path()), Path::new("model.ini"))
            .lock()
            .unwrap();
        let line = |epoch| {
            format!(
                r#"{{"event":"epoch","epoch":{epoch},"steps":1,"train_loss":1,"train_seconds":2}}"#
            )
        };
        let lines: Vec<_> = (1..=2000).map(line).collect();
        fs::write(run.metrics(), lines.join("\n") + "\n{\"event\":\"epo").unwrap();

        let history = run.history().unwrap();
        let kept: Vec<_> = history.epochs.iter().map(|record| record.epoch).collect();
        assert_eq!(kept, Vec::from_iter((1..2000).step_by(4).chain([2000])));
        assert_eq!(history.train_seconds, 4000.0);
    }
}
