//! The command line: arguments, all printing, signals, the allocator and exit codes.

mod allocator;
mod arguments;
mod code_pages;
mod commands;
mod manual;
mod output;
mod progress;
mod signals;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::Level;
use trainer::commands::{Ranks, join_ranks};
use trainer::{Engine, ErrorKind, Options, Override, parse_size};

use crate::commands::Commands;

const EXAMPLES: &str = "\
Examples:
  trainer init penguins.csv --label species   Write a model.ini that fits the data
  trainer train                               Train ./model.ini into runs/model/
  trainer train --resume --set Model.epochs=50
  trainer eval                                Measure the best weights
  trainer predict model.ini new.csv           Print classes with probabilities
  trainer export --tflite                     Write model.tflite
  trainer init chats.jsonl --from MODEL       Fine-tune a downloaded model

Exit status: 0 done, 1 bad input or a failed run, 2 wrong usage, 128 + N stopped by signal N after saving.";

const SHARED_OPTIONS: &str = "Options of every command";
const MOST_THREADS: u64 = 1024;
/// Most errors come to every rank. The others wait so long for the first to report its own and end the job.
const PATIENCE_OF_OTHER_RANKS: Duration = Duration::from_secs(5);

#[derive(Parser)]
#[command(name = "trainer", version, about, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

#[derive(Subcommand)]
enum Command {
    /// Look at your data, and write a model file that fits it
    Init(arguments::Init),
    /// Train a model, and write its checkpoints and report to the run directory
    Train(arguments::Train),
    /// Search for the best model that fits a microcontroller
    Tune(arguments::Tune),
    /// Set runs side by side, with what differs
    Compare(arguments::Compare),
    /// Measure trained weights on the test or validation set
    Eval(arguments::Eval),
    /// Run a trained model on new inputs
    Predict(arguments::Predict),
    /// Have a language model answer a prompt
    Generate(arguments::Generate),
    /// Show a model's layers, shapes, parameters and planned memory
    Inspect(arguments::Inspect),
    /// List the layer types, or the keys of one
    Layers(arguments::Layers),
    /// Write a .tflite, an .onnx, a .gguf, a Hugging Face folder, NNTrainer's .bin, the full INI file, or an adapter
    Export(arguments::Export),
    /// List the GPUs that --device can choose
    Devices,
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(trainer completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, with every command
    #[command(after_help = "Example:\n  trainer man | man -l -")]
    Man,
    /// Print a small table to try trainer on: the Palmer penguins (Gorman and the Palmer Station LTER, CC0)
    #[command(after_help = "Example:\n  trainer example > penguins.csv")]
    Example,
}

#[derive(clap::Args)]
#[command(next_help_heading = SHARED_OPTIONS)]
struct Globals {
    /// The `--set` values, in order.
    #[arg(skip)]
    set: Vec<Override>,
    /// What to compute on [default: the model file's `engine`, else cpu]
    #[arg(long, global = true)]
    engine: Option<Engine>,
    /// The GPU to compute on, by its number in `trainer devices` [default: 0]
    #[arg(long, global = true, value_name = "N")]
    device: Option<usize>,
    /// Keep the whole process, with a GPU's memory, within this much, such as 150MB
    #[arg(long, global = true, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<u64>,
    /// Threads to compute on; results do not depend on it [default: one per core]
    #[arg(long, global = true, value_name = "N")]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..=MOST_THREADS))]
    threads: Option<usize>,
    /// Seed of initial weights, shuffling, augmentation and dropout [default: 0]
    #[arg(long, global = true, value_name = "N")]
    seed: Option<u64>,
    /// Print JSON Lines on stdout, and nothing else
    #[arg(long, global = true)]
    json: bool,
    /// Log more detail
    #[arg(short, long, global = true, action = ArgAction::Count, conflicts_with = "quiet")]
    verbose: u8,
    /// Log only errors
    #[arg(short, long, global = true)]
    quiet: bool,
}

impl Globals {
    fn log_level(&self) -> Level {
        match (self.quiet, self.verbose) {
            (true, _) => Level::ERROR,
            (false, 0) => Level::INFO,
            (false, _) => Level::DEBUG,
        }
    }
}

/// `--set` is declared on each level: as a global option, values given after the command's name
/// would replace those given before it.
fn command_line() -> clap::Command {
    let set = Arg::new("set")
        .long("set")
        .value_name("SECTION.KEY=VALUE")
        .value_parser(clap::value_parser!(Override))
        .action(ArgAction::Append)
        .help("Override or add one key of the model file; repeatable")
        .help_heading(SHARED_OPTIONS);
    Cli::command()
        .mut_subcommands(|command| command.arg(set.clone()))
        .arg(set)
}

fn parse_arguments() -> Cli {
    let matches = command_line().get_matches();
    let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let levels = std::iter::successors(Some(&matches), |level| Some(level.subcommand()?.1));
    let values = levels.filter_map(|level| level.get_many::<Override>("set"));
    cli.globals.set = values.flatten().cloned().collect();
    cli
}

fn run(
    Cli {
        command,
        mut globals,
    }: Cli,
    ranks: &mut Ranks,
) -> Result<()> {
    if matches!(command, Command::Train(_)) {
        *ranks = join_ranks()?;
    }
    globals.quiet |= ranks.index() > 0;
    output::start_logging(globals.log_level());
    code_pages::release();
    let mut options = Options::default();
    (options.overrides, options.threads, options.seed) =
        (globals.set, globals.threads, globals.seed);
    (options.memory_limit, options.engine, options.device) =
        (globals.memory_limit, globals.engine, globals.device);
    options.whole_process = Some(allocator::return_free_memory);
    let commands = Commands {
        options,
        json: globals.json && ranks.index() == 0,
        quiet: globals.quiet,
    };
    match command {
        Command::Init(args) => commands.init(args),
        Command::Train(args) => commands.train(args, *ranks),
        Command::Tune(args) => commands.tune(args),
        Command::Compare(args) => commands.compare(args),
        Command::Eval(args) => commands.eval(args),
        Command::Predict(args) => commands.predict(args),
        Command::Generate(args) => commands.generate(args),
        Command::Inspect(args) => commands.inspect(args),
        Command::Layers(args) => commands.layers(args),
        Command::Export(args) => commands.export(args),
        Command::Example => output::write(include_str!("../../../datasets/penguins.csv")),
        Command::Man => output::write(&manual::page(command_line())?),
        Command::Devices => commands.devices(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command_line(), "trainer", &mut script);
            output::print(&String::from_utf8(script)?)
        }
    }
}

fn main() -> ExitCode {
    let mut ranks = Ranks::default();
    let status = match run(parse_arguments(), &mut ranks) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref().map(trainer::Error::kind) == Some(ErrorKind::Cancelled) =>
        {
            // Without a signal, it has stopped with another rank, whose status the launcher passes on.
            signals::exit_status()
                .map_or(ExitCode::from(u8::from(ranks.count() == 1)), ExitCode::from)
        }
        Err(error) => {
            let mut place = String::new();
            if ranks.index() > 0 {
                std::thread::sleep(PATIENCE_OF_OTHER_RANKS);
                place = format!("on rank {}: ", ranks.index());
            }
            // With stderr closed too, the exit status is all that can be said.
            let _ = io::stderr().write_all(format!("error: {place}{error}\n").as_bytes());
            ranks.abort();
            return ExitCode::FAILURE;
        }
    };
    ranks.leave();
    status
}
