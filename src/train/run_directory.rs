//! The folder that holds one run's files, and the lock that gives it one writer.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::ops::Deref;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::EpochRecord;
use crate::diagnostic::{TEMPORARY_PREFIX, write_atomically};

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

    pub fn report(&self) -> PathBuf {
        self.path.join("report.html")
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
        let mut files = vec![self.last(), self.best(), self.metrics(), self.report()];
        files.retain(|file| file.exists());
        if files.is_empty() {
            return Ok(None);
        }
        let moved = || -> io::Result<PathBuf> {
            let entries = fs::read_dir(&self.path)?.flatten();
            let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            let highest: u32 = numbers.max().unwrap_or(0);
            let folder = self.path.join((u64::from(highest) + 1).to_string());
            fs::create_dir(&folder)?;
            for file in files {
                fs::rename(&file, folder.join(file.file_name().unwrap_or_default()))?;
            }
            Ok(folder)
        };
        let context = || format!("cannot move the earlier run in {}", self.path.display());
        moved().map(Some).with_context(context)
    }

    pub fn append_epoch(&self, record: &EpochRecord) -> Result<()> {
        let path = self.metrics();
        let append = || -> Result<()> {
            let mut file = OpenOptions::new().create(true).append(true).open(&path)?;
            file.write_all(metrics_line(record)?.as_bytes())?;
            Ok(file.sync_data()?)
        };
        append().with_context(|| format!("cannot write {}", path.display()))
    }

    /// The epochs in `metrics.jsonl`, without a line that a kill cut short.
    pub fn epochs(&self) -> Result<Vec<EpochRecord>> {
        let path = self.metrics();
        if !path.exists() {
            return Ok(Vec::new());
        }
        let text = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let lines = text.split(|&byte| byte == b'\n');
        let records = lines.filter_map(|line| serde_json::from_slice::<MetricsLine>(line).ok());
        Ok(records.map(|MetricsLine::Epoch(record)| record).collect())
    }

    /// Drops the lines that are ahead of the checkpoint, since those epochs will be run again.
    pub fn keep_epochs(&self, finished: usize) -> Result<()> {
        let mut records = self.epochs()?;
        records.retain(|record| record.epoch <= finished);
        write_atomically(&self.metrics(), |file| {
            for record in &records {
                file.write_all(metrics_line(record)?.as_bytes())?;
            }
            Ok(())
        })
    }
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
