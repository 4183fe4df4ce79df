//! Samples by index, whatever file they come from.

use anyhow::Result;

use super::stretch::Stretch;

pub trait Source: Send + Sync {
    fn len(&self) -> usize;

    /// Writes the inputs, then the labels, before any scaling. `scratch` is the caller's, so that
    /// reading allocates nothing.
    fn read(&self, index: usize, sample: &mut [f32], scratch: &mut Vec<f32>) -> Result<()>;

    /// Where a user would look for this sample.
    fn name(&self, index: usize) -> Result<String>;

    /// Where it lies in a log or a clip, if it is a window of one.
    fn stretch(&self, _index: usize) -> Result<Option<Stretch>> {
        Ok(None)
    }

    /// Whether NaN marks padding, which the model sees as 0 whatever the scaling.
    fn is_padded(&self) -> bool {
        false
    }

    /// Of a text, the tokens before its padding.
    fn tokens(&self, _index: usize) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Makes later reads see the files as they are now.
    fn drop_read_ahead(&self) {}

    /// A hash of the sample's inputs as the user's file has them, which no size, scaling or order of
    /// categories changes. `None` if the values that `read` gives serve as well.
    fn identity(&self, _index: usize) -> Result<Option<u64>> {
        Ok(None)
    }
}

/// Several sources, one after the other.
pub struct Chain {
    /// Each with the index of its first sample.
    parts: Vec<(usize, Box<dyn Source>)>,
    len: usize,
}

impl Chain {
    pub fn new(sources: Vec<Box<dyn Source>>) -> Self {
        let mut len = 0;
        let place = |source: Box<dyn Source>| {
            let first = len;
            len += source.len();
            (first, source)
        };
        let parts = sources.into_iter().map(place).collect();
        Self { parts, len }
    }

    fn find(&self, index: usize) -> (&dyn Source, usize) {
        let after = self.parts.partition_point(|(first, _)| *first <= index);
        let (first, source) = &self.parts[after - 1];
        (source.as_ref(), index - first)
    }
}

impl Source for Chain {
    fn len(&self) -> usize {
        self.len
    }

    fn read(&self, index: usize, sample: &mut [f32], scratch: &mut Vec<f32>) -> Result<()> {
        let (source, index) = self.find(index);
        source.read(index, sample, scratch)
    }

    fn name(&self, index: usize) -> Result<String> {
        let (source, index) = self.find(index);
        source.name(index)
    }

    fn stretch(&self, index: usize) -> Result<Option<Stretch>> {
        let (source, index) = self.find(index);
        source.stretch(index)
    }

    fn tokens(&self, index: usize) -> Result<Option<usize>> {
        let (source, index) = self.find(index);
        source.tokens(index)
    }

    fn is_padded(&self) -> bool {
        self.parts.iter().any(|(_, source)| source.is_padded())
    }
}
