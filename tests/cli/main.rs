//! Tests that drive the real executable, and the helpers that they share.

mod anomalies;
mod app;
mod cells;
mod command_line;
mod data;
mod embeddings;
mod export;
mod finetune;
mod folders;
mod forecasts;
mod gpu;
mod gradients;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod header;
mod init;
mod init_tables;
mod inspect;
mod judging;
mod language;
mod layouts;
mod library;
mod logs;
mod media;
mod memory;
mod metrics;
mod mixed_model;
mod outputs;
mod passes;
mod precision;
mod pretrained;
mod provenance;
mod quantize;
#[cfg(unix)]
mod ranks;
mod resume;
mod rounding;
mod samples;
mod statistics;
mod texts;
mod tiny_models;
mod training;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A path inside the repository, such as `configs/digits.ini`.
fn repository(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// A temporary working directory to run `trainer` in.
struct Project {
    folder: TempDir,
}

impl Project {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self { folder }
    }

    /// A project that holds `ini` as `model.ini`.
    fn with_model(ini: &str) -> Self {
        let project = Self::new();
        project.write("model.ini", ini);
        project
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file, and the folders above it.
    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    fn write_floats(&self, name: &str, values: &[f32]) {
        self.write(name, bytemuck::cast_slice(values));
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    fn read_text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    fn read_floats(&self, name: &str) -> Vec<f32> {
        bytemuck::pod_collect_to_vec(&self.read(name))
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_trainer"));
        command.args(arguments).current_dir(self.folder.path());
        command
    }

    fn run(&self, arguments: &[&str]) -> Finished {
        self.command(arguments).output().unwrap().into()
    }

    /// Runs a command that must succeed.
    #[track_caller]
    fn ok(&self, arguments: &[&str]) -> Finished {
        let finished = self.run(arguments);
        assert_eq!(finished.code, Some(0), "{arguments:?}: {}", finished.stderr);
        finished
    }

    /// Runs a line of shell, in which `$0` is the executable.
    #[cfg(unix)]
    fn shell(&self, script: &str) -> Finished {
        let mut command = Command::new("sh");
        command.args(["-c", script, env!("CARGO_BIN_EXE_trainer")]);
        command.current_dir(self.path("")).output().unwrap().into()
    }

    /// Runs a command with `--json`, which must succeed, and returns its lines.
    #[track_caller]
    fn json(&self, arguments: &[&str]) -> Vec<Value> {
        json_lines(&self.ok(&[arguments, &["--json"]].concat()).stdout)
    }

    /// Runs a command that must exit with 1 and say each of `causes`, and returns its stderr.
    #[track_caller]
    fn fails(&self, arguments: &[&str], causes: &[&str]) -> String {
        let Finished { code, stderr, .. } = self.run(arguments);
        assert_eq!(code, Some(1), "{arguments:?}: {stderr}");
        for cause in causes {
            assert!(stderr.contains(cause), "no {cause:?} in: {stderr}");
        }
        stderr
    }
}

struct Finished {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl From<Output> for Finished {
    fn from(output: Output) -> Self {
        Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

/// Arguments that have no spaces in them.
fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

fn json_lines(text: &str) -> Vec<Value> {
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
    text.lines().map(parse).collect()
}

/// Seeded values, uniform between -1 and 1.
fn random_floats(seed: u64, count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= tolerance,
            "value {index} is {actual}, expected {expected}"
        );
    }
}
