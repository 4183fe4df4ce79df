//! What the name of a column suggests that it holds.

/// A word of a name that only a time stamp has.
const STAMP_WORDS: &str =
    "timestamp timestamps stamp datetime millis micros unix unixtime uptime utc zeitstempel";
/// Words that name a time stamp if they are all that there is of a name, but for a unit.
const TIME_WORDS: &str = "time date ts elapsed epoch tick ticks clock zeit datum temps tiempo fecha tempo tijd 时间 時間 時刻";
/// A duration or a temperature may have these too.
const UNIT_WORDS: &str =
    "t s sec secs second seconds ms msec milliseconds us µs microseconds ns min minutes";
const ROW_WORDS: &str = "row rows rowname rownames rownum rowid index idx ix no nr num number \
     serial sno srno slno seq sequence record entry obs observation counter \
     packet key pk case item instance unnamed";
/// What may follow any of the other words.
const NUMBER_WORDS: &str = "id no nr num number name names index idx 0";
/// Whose rows they are.
const PERSON_WORDS: &str =
    "subject subj user person participant patient volunteer speaker wearer driver animal customer";
/// When they were made.
const RECORDING_WORDS: &str = "recording rec session trial take run experiment exp utterance file \
     filename sequence series segment clip episode trip capture device unit engine machine sample";

/// A column's name as lower-case words: `userID (raw)` has `user`, `id` and `raw`.
pub struct Name(Vec<String>);

impl Name {
    pub fn new(name: &str) -> Self {
        let (mut spaced, mut previous) = (String::new(), ' ');
        for letter in name.chars() {
            if previous.is_lowercase() && letter.is_uppercase() {
                spaced.push(' ');
            }
            spaced.push(if letter.is_alphanumeric() {
                letter
            } else {
                ' '
            });
            previous = letter;
        }
        Self(spaced.split_whitespace().map(str::to_lowercase).collect())
    }

    fn has(&self, lists: &[&str]) -> bool {
        self.0.iter().any(|word| is_among(word, lists))
    }

    fn has_only(&self, lists: &[&str]) -> bool {
        self.0.iter().all(|word| is_among(word, lists))
    }

    /// Whether it is one of these words, as in `trial`, `trial_no` or `trialid`.
    fn is_a(&self, list: &str) -> bool {
        let is_joined = |word: &String| {
            word.strip_suffix("id")
                .is_some_and(|it| is_among(it, &[list]))
        };
        self.has(&[list]) && self.has_only(&[list, NUMBER_WORDS])
            || matches!(&self.0[..], [word] if is_joined(word))
    }

    pub fn is_an_id(&self) -> bool {
        self.0
            .last()
            .is_some_and(|word| is_among(word, &["id uid uuid guid"]))
    }

    pub fn is_a_stamp(&self) -> bool {
        self.has(&[STAMP_WORDS])
    }

    /// As `timestamp` and `Time (s)` are.
    pub fn is_time(&self) -> bool {
        self.is_a_stamp() || self.has(&[TIME_WORDS]) && self.has_only(&[TIME_WORDS, UNIT_WORDS])
    }

    /// As `t` and `cooking_time` may.
    pub fn may_be_time(&self) -> bool {
        self.is_time()
            || self.has(&[TIME_WORDS])
            || !self.0.is_empty() && self.has_only(&[UNIT_WORDS])
    }

    pub fn is_of_the_calendar(&self) -> bool {
        self.has(&["year month week day hour minute age"])
    }

    /// As `No.`, `Unnamed: 0` and `Customer Number` are.
    pub fn is_a_number(&self) -> bool {
        let is_numbered = self
            .0
            .last()
            .is_some_and(|word| is_among(word, &["no nr num number"]));
        is_numbered || self.has_only(&[ROW_WORDS, NUMBER_WORDS, "sample line frame"])
    }

    /// R and loggers call row numbers so, but measurements have these names too.
    pub fn may_count(&self) -> bool {
        self.has_only(&["x n i count sample line frame step"])
    }

    /// As `activity_id` and `Type` do.
    pub fn names_classes(&self) -> bool {
        self.has(&["label class category type kind code id digit letter activity gesture species state cluster group"])
    }

    /// As `age` and `visit_count` do.
    pub fn names_a_quantity(&self) -> bool {
        !self.names_classes() && self.has(&["count counts total amount age rings price cost years days hours minutes visits qty quantity"])
    }

    pub fn is_a_person(&self) -> bool {
        self.is_a(PERSON_WORDS)
    }

    pub fn is_a_recording(&self) -> bool {
        self.is_a(RECORDING_WORDS)
    }
}

fn is_among(word: &str, lists: &[&str]) -> bool {
    lists
        .iter()
        .any(|list| list.split(' ').any(|it| it == word))
}
