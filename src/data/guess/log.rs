//! Whether a log is better learnt from several rows at once, and from how many.

use std::collections::VecDeque;

use anyhow::{Result, bail, ensure};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::excerpt::Series;
use crate::data::csv::{Clock, Pace, Sheet};
use crate::data::stretch::Scale;

/// A label or a recording that lasts fewer rows is no stretch of a signal.
const LEAST_RUN: usize = 10;
/// Recordings up to this long are single events, such as gestures.
const LONGEST_EVENT: usize = 256;
/// A few repeats of a movement, at the usual rates of an IMU.
const USUAL_WINDOW: usize = 200;
const USUAL_SECONDS: f64 = 4.0;
/// More windows than this are mostly copies of each other.
const ENOUGH_WINDOWS: usize = 40_000;
/// Rows from which it is told whether a table is a signal.
const FIRST_ROWS: usize = 20_000;
/// A shorter table with no clock is too little for windows, and shows the order of its collecting, such as in pairs.
const LEAST_SIGNAL: usize = 1000;
const LAGS: [usize; 3] = [2, 3, 7];

/// The columns that bear on it.
pub struct Log<'a> {
    pub sheet: &'a Sheet,
    pub labels: &'a [usize],
    /// Inputs that are numbers in no order.
    pub measured: Vec<usize>,
    pub recordings: &'a [usize],
    pub clock: &'a [usize],
    pub rows: usize,
    pub is_forecast: bool,
}

/// How rows become samples.
pub struct Cutting {
    pub steps: usize,
    /// `None` takes whole recordings.
    pub hop: Option<usize>,
    pub samples: usize,
    pub at_blank_lines: bool,
    pub max_gap: Option<f64>,
    /// Whether a sample is all of a recording, or nearly.
    pub is_event: bool,
}

/// The lengths of some stretches of rows, sorted once all are known.
#[derive(Default)]
struct Lengths(Vec<usize>);

impl Lengths {
    fn add_row(&mut self, is_first: bool) {
        match self.0.last_mut().filter(|_| !is_first) {
            Some(length) => *length += 1,
            None => self.0.push(1),
        }
    }

    fn at(&self, percent: usize) -> usize {
        self.0[(self.0.len() - 1) * percent / 100]
    }
}

/// What one pass over the rows shows.
pub struct Course {
    /// Of recordings, and of the stretches with one label within them.
    parts: Lengths,
    runs: Lengths,
    at_blank_lines: bool,
    /// Whether some column's rows depend on those before them.
    is_signal: bool,
    pace: Option<Pace>,
    rows: usize,
}

impl Log<'_> {
    /// Without `is_wanted`, it is `None` as soon as the rows show that they are unrelated or out of order.
    pub fn course(&self, is_wanted: bool) -> Result<Option<Course>> {
        let mut pace = Pace::of(self.sheet, self.clock)?;
        pace.iter_mut()
            .filter(|_| self.is_forecast)
            .for_each(|it| it.max_gap = it.max_gap_in_forecast);
        if let Some(pace) = pace.as_ref().filter(|it| it.backward > 0.2) {
            let order = if pace.backward > 0.5 && pace.backward + pace.still > 0.95 {
                "runs from the newest row to the oldest"
            } else {
                "is not in the order of its time"
            };
            ensure!(
                !is_wanted,
                "{} {order}; sort it from the oldest row to the newest, and any series one after the other",
                self.sheet.path().display()
            );
            return Ok(None);
        }
        let mut course = self.scan(pace, true, is_wanted)?;
        // Some programs leave a blank line after every row.
        if course.at_blank_lines && course.parts.at(50) < LEAST_RUN {
            course = self.scan(course.pace, false, is_wanted)?;
        }
        Ok(Some(course).filter(|it| is_wanted || self.hangs_together(it)))
    }

    fn hangs_together(&self, course: &Course) -> bool {
        let is_cut =
            course.at_blank_lines || !self.recordings.is_empty() && course.parts.0.len() > 1;
        course.is_signal && self.rows >= LEAST_SIGNAL || course.pace.is_some() || is_cut
    }

    fn scan(&self, pace: Option<Pace>, heeds_blank_lines: bool, is_wanted: bool) -> Result<Course> {
        let (mut clock, mut sheet) = (Clock::new(self.sheet, self.clock)?, self.sheet.reopen()?);
        let max_gap = pace.as_ref().map_or(f64::INFINITY, |it| it.max_gap);
        let mut course = Course {
            parts: Lengths::default(),
            runs: Lengths::default(),
            at_blank_lines: false,
            is_signal: false,
            pace,
            rows: self.rows,
        };
        let (mut motion, mut previous) = (Motion::new(self.measured.len()), None);
        for row in 0.. {
            if !sheet.advance()? {
                break;
            }
            let hash = |columns: &[usize], seed| {
                columns.iter().fold(seed, |seed, &it| {
                    xxh3_64_with_seed(sheet.cell(it).as_bytes(), seed)
                })
            };
            let now = (
                hash(self.recordings, sheet.file_number() as u64),
                hash(self.labels, 0),
                sheet.line(),
                clock.read(&sheet)?,
            );
            let (is_new, is_new_label) =
                previous
                    .replace(now)
                    .map_or((true, true), |(recording, label, line, time)| {
                        let is_new = recording != now.0 || (now.3 - time).abs() > max_gap;
                        let follows_blank = heeds_blank_lines && !is_new && now.2 > line + 1;
                        course.at_blank_lines |= follows_blank;
                        (is_new || follows_blank, label != now.1)
                    });
            course.parts.add_row(is_new);
            course.runs.add_row(is_new || is_new_label);
            if row < FIRST_ROWS {
                motion.add(
                    self.measured.iter().map(|&it| sheet.amount(it)).collect(),
                    is_new || is_new_label,
                );
            } else if row == FIRST_ROWS {
                course.is_signal = motion.is_signal();
                if !is_wanted
                    && (!self.hangs_together(&course) || course.runs.0.len() > FIRST_ROWS / 2)
                {
                    break;
                }
            }
        }
        course.is_signal = motion.is_signal();
        course.parts.0.sort_unstable();
        course.runs.0.sort_unstable();
        Ok(course)
    }
}

/// Whether columns are nearer to the row before than to earlier ones, or farther. Between unrelated rows, it is
/// each as often.
struct Motion {
    latest: VecDeque<Vec<Option<f64>>>,
    /// For each column and lag, how often it was farther, and how often nearer.
    counts: Vec<[[f64; 2]; LAGS.len()]>,
}

impl Motion {
    fn new(columns: usize) -> Self {
        Self {
            latest: VecDeque::new(),
            counts: vec![Default::default(); columns],
        }
    }

    fn add(&mut self, row: Vec<Option<f64>>, is_first: bool) {
        self.latest
            .truncate(if is_first { 0 } else { LAGS[LAGS.len() - 1] });
        self.latest.push_front(row);
        for (column, counts) in self.counts.iter_mut().enumerate() {
            let distance =
                |lag: usize| Some((self.latest[0][column]? - self.latest.get(lag)?[column]?).abs());
            for (counts, lag) in counts.iter_mut().zip(LAGS) {
                if let Some((near, far)) = distance(1)
                    .zip(distance(lag))
                    .filter(|(near, far)| near != far)
                {
                    counts[usize::from(near < far)] += 1.0;
                }
            }
        }
    }

    fn is_signal(&self) -> bool {
        let is_uneven = |&[farther, nearer]: &[f64; 2]| {
            (nearer / (farther + nearer) - 0.5).abs() > 0.12 + 2.0 / (farther + nearer).sqrt()
        };
        let moving = self
            .counts
            .iter()
            .filter(|it| it.iter().any(is_uneven))
            .count();
        moving > 0 && 4 * moving >= self.counts.len()
    }
}

impl Course {
    /// Rows a second, where the unit of time is known. Steps of a fraction are taken for seconds.
    fn rate(&self) -> Option<f64> {
        let pace = self
            .pace
            .as_ref()
            .filter(|it| it.scale != Scale::Numbers || it.step < 0.5)?;
        Some(1.0 / pace.step / (1.0 - pace.still))
    }

    pub fn recordings(&self) -> usize {
        self.parts.0.len()
    }

    /// Windows that start every so many rows, unless those would be too many.
    fn windows(&self, steps: usize, ahead: usize, hop: usize) -> Cutting {
        let hop = hop.max(self.rows / ENOUGH_WINDOWS).clamp(1, steps);
        let count = |length: &usize| {
            length
                .checked_sub(steps + ahead)
                .map_or(0, |spare| spare / hop + 1)
        };
        Cutting {
            steps,
            hop: Some(hop),
            samples: self.parts.0.iter().map(count).sum(),
            at_blank_lines: self.at_blank_lines,
            max_gap: self.pace.as_ref().map(|it| it.max_gap),
            is_event: false,
        }
    }

    pub fn given(&self, window: usize) -> Cutting {
        self.windows(window, 0, window / 8)
    }

    /// `None` if the label changes too often to be that of a stretch.
    pub fn for_labels(&self) -> Option<Cutting> {
        let Self { parts, runs, .. } = self;
        if runs.at(50) < LEAST_RUN {
            return None;
        }
        let long = parts.at(95);
        if parts.0.len() == runs.0.len() && parts.0.len() >= 5 && long <= LONGEST_EVENT {
            // The start or the end of a capture may be cut short.
            let shortest = parts
                .0
                .iter()
                .find(|&&length| 5 * length >= 4 * long)
                .filter(|&&it| it <= parts.at(10));
            let cutting = match shortest {
                Some(&steps) => self.windows(steps, 0, steps / 4),
                None => Cutting {
                    hop: None,
                    samples: parts.0.len(),
                    ..self.given(long)
                },
            };
            return Some(Cutting {
                is_event: true,
                ..cutting
            });
        }
        let of_seconds = self
            .rate()
            .map_or(USUAL_WINDOW, |rate| (USUAL_SECONDS * rate) as usize);
        Some(
            self.given(
                of_seconds
                    .clamp(32, USUAL_WINDOW)
                    .min(runs.at(25) / 2)
                    .max(LEAST_RUN / 2),
            ),
        )
    }

    /// `None` if each row is better judged alone.
    pub fn for_anomalies(&self, columns: usize) -> Option<Cutting> {
        let is_slow = self.rate().is_some_and(|rate| rate < 5.0) && columns > 2;
        let fits = |&steps: &usize| {
            32 * steps <= self.rows && steps <= self.parts.at(25) && steps <= 4 * self.runs.at(25)
        };
        let steps = [256, 128, 64, 32, 16].into_iter().find(fits)?;
        (self.is_signal && !is_slow).then(|| self.given(steps))
    }

    /// By default two of the label's seasons.
    pub fn for_forecast(
        &self,
        label: &Series,
        horizon: usize,
        window: Option<usize>,
    ) -> Result<Cutting> {
        if self.pace.as_ref().is_some_and(|it| it.still > 0.3) {
            bail!(
                "many rows have the time of the row before, so they are not one series; put each series' rows together, from the oldest to the newest"
            );
        }
        let length = self.parts.at(75);
        ensure!(
            length >= 8 + 2 * horizon,
            "a series of {length} rows is too short to learn a horizon of {horizon} from"
        );
        let usual = (2 * label.season().unwrap_or(0))
            .max(4 * horizon)
            .clamp(24, 400);
        Ok(self.windows(
            window.unwrap_or(usual.min((length - horizon) / 4).max(2)),
            horizon,
            1,
        ))
    }
}
