//! The progress bar, which shows only on a terminal.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use trainer::{Event, Stage};

const TEMPLATE: &str = "{prefix} [{wide_bar}] {pos}/{len}  {msg}  {eta} left";
const REFRESH: Duration = Duration::from_millis(100);

pub struct Progress {
    is_shown: bool,
    pass: Option<Pass>,
}

struct Pass {
    bar: ProgressBar,
    /// The samples that an earlier process had done.
    resumed_at: usize,
    drawn: Instant,
}

impl Progress {
    pub fn new(quiet: bool) -> Self {
        let is_shown = !quiet && io::stderr().is_terminal();
        Self {
            is_shown,
            pass: None,
        }
    }

    /// Any event that is not progress clears the bar, so that its text gets a clean line.
    pub fn update(&mut self, event: &Event) {
        match *event {
            Event::Pass {
                stage,
                done,
                samples,
                ..
            } if self.is_shown => self.start(stage, done, samples),
            Event::Progress { done, loss, .. } => {
                if let Some(pass) = &mut self.pass
                    && pass.drawn.elapsed() >= REFRESH
                {
                    pass.draw(done, loss);
                }
            }
            _ => self.pass = None,
        }
    }

    fn start(&mut self, stage: Stage, done: usize, samples: usize) {
        self.pass = None;
        let title = match stage {
            Stage::CachingFrozenLayers => "frozen layers".to_owned(),
            Stage::Training { epoch, last_epoch } => format!("epoch {epoch}/{last_epoch}"),
            Stage::Evaluating => "evaluating".to_owned(),
            _ => "predicting".to_owned(),
        };
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        let bar = ProgressBar::new(samples as u64)
            .with_style(style.progress_chars("=> "))
            .with_prefix(title)
            .with_position(done as u64)
            .with_finish(ProgressFinish::AndClear);
        bar.reset_eta();
        self.pass = Some(Pass {
            bar,
            resumed_at: done,
            drawn: Instant::now(),
        });
    }
}

impl Pass {
    fn draw(&mut self, done: usize, loss: Option<f64>) {
        let speed = (done - self.resumed_at) as f64 / self.bar.elapsed().as_secs_f64();
        let loss = loss.map(|loss| format!("loss {loss:.4}  "));
        self.bar.update(|state| state.set_pos(done as u64));
        self.bar
            .set_message(format!("{}{speed:.0} samples/s", loss.unwrap_or_default()));
        self.drawn = Instant::now();
    }
}
