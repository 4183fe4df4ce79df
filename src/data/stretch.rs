//! Where a window lies in its log or its clip.

use serde_json::Value;

use super::calendar::spell_time;

#[derive(Clone, Debug)]
pub struct Stretch {
    pub file: String,
    /// The same for windows with no break between them.
    pub recording: u64,
    pub start: f64,
    pub end: f64,
    pub scale: Scale,
}

/// What a place in a recording is counted in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scale {
    Lines,
    /// From a clip's start.
    Seconds,
    /// Those of the log's time column.
    Numbers,
    /// Seconds since midnight.
    Clock,
    /// Seconds since 1970.
    Dates,
}

impl Stretch {
    pub fn ends(&self) -> [Value; 2] {
        [self.start, self.end].map(|place| self.scale.spell(place))
    }

    pub fn ends_as_text(&self) -> [String; 2] {
        self.ends()
            .map(|it| it.as_str().map_or_else(|| it.to_string(), str::to_owned))
    }
}

impl Scale {
    /// A number, or a time as text.
    fn spell(self, place: f64) -> Value {
        match self {
            Self::Lines => (place.round() as u64).into(),
            Self::Seconds | Self::Numbers => ((place * 1e6).round() / 1e6).into(),
            Self::Clock | Self::Dates => spell_time(place, self == Self::Dates).into(),
        }
    }
}
