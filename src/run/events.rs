//! What a command tells its caller as it goes.

use anyhow::Result;

use super::wording::Report;

/// What the work has come to.
#[non_exhaustive]
pub enum Event<'a> {
    /// A pass over a data set begins.
    #[non_exhaustive]
    Pass {
        /// What it is for.
        stage: Stage,
        /// The samples that were done before it was resumed.
        done: usize,
        /// All of its samples.
        samples: usize,
    },
    /// A batch of the pass is done.
    #[non_exhaustive]
    Progress {
        /// In samples.
        done: usize,
        /// While training, the mean so far.
        loss: Option<f64>,
    },
    /// An epoch has ended, and any files of it are saved.
    #[non_exhaustive]
    Epoch {
        /// Its mean.
        loss: f64,
        /// With what was measured on the validation set.
        report: &'a dyn Report,
    },
    /// The first weights came from a file that is not of exactly this model.
    Pretrained(&'a dyn Report),
    /// The answer for one sample.
    Prediction(&'a dyn Report),
    /// More of the text that is being written. It is empty while a letter is incomplete.
    Text(&'a str),
    /// Where a training step's time went.
    Profile(&'a dyn Report),
    /// A fold, or a trial of a search, has ended.
    Trial(&'a dyn Report),
    /// How training ended, and how well its best weights do.
    Done(&'a dyn Report),
}

/// What a pass over a data set is for.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Stage {
    /// Keeping what the frozen first layers give.
    CachingFrozenLayers,
    /// An epoch.
    Training {
        /// From 1.
        epoch: usize,
        /// The one that training ends with.
        last_epoch: usize,
    },
    /// Measuring.
    Evaluating,
    /// Predicting.
    Predicting,
}

/// Takes the events. An error ends the work, and `Failure::Interrupted` asks it to save first.
pub type Listener<'a> = &'a mut dyn FnMut(Event<'_>) -> Result<()>;
