//! The two output streams: results on stdout; logs and progress on stderr.

use std::fmt;
use std::io::{self, Write};

use anyhow::Result;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;
use trainer::commands::stdout_holds_a_file;

/// Prints whole lines, if there are any.
pub fn print(text: &str) -> Result<()> {
    let end = if text.is_empty() || text.ends_with('\n') {
        ""
    } else {
        "\n"
    };
    write(&format!("{text}{end}"))
}

/// Unlike `print!`, it does not panic on a closed pipe.
pub fn write(text: &str) -> Result<()> {
    let out: &mut dyn Write = match stdout_holds_a_file() {
        true => &mut io::stderr().lock(),
        false => &mut io::stdout().lock(),
    };
    out.write_all(text.as_bytes())
        .and_then(|()| out.flush())
        .map_err(|cause| {
            let message = format!("cannot write to stdout: {cause}");
            anyhow::Error::new(cause).context(message)
        })
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Sends `tracing` events of `level` and above to stderr.
pub fn start_logging(level: Level) {
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .event_format(PlainLog)
        .init();
}

struct PlainLog;

impl<S, N> FormatEvent<S, N> for PlainLog
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let label = match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO => "",
            _ => "debug: ",
        };
        writer.write_str(label)?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
