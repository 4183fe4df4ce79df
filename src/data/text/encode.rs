//! Examples as tokens that fit the model's input, in a spool.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, ensure};
use unicode_normalization::UnicodeNormalization;
use xxhash_rust::xxh3::xxh3_64;

use super::examples::Example;
use super::records::Place;
use super::{COUNTS, Record, TextKind};
use crate::data::storage::Spool;
use crate::formats::huggingface::{Chat, Folder, Token, Tokenizer};
use crate::model::Tokens;

const MOST_CLASSES: usize = 10_000;

pub enum Coder {
    Encoder(Box<Tokenizer>),
    Decoder(Box<Chat>),
}

impl Coder {
    pub fn open(folder: &Folder, model: Tokens) -> Result<Self> {
        if model.is_decoder {
            return Ok(Self::Decoder(Chat::open(folder, model.vocabulary)?.into()));
        }
        let tokenizer = Tokenizer::open(folder, model.vocabulary)?;
        ensure!(
            tokenizer.added.contains_key(&(model.pad_id as u32))
                && tokenizer
                    .mark("pad_token")
                    .is_none_or(|id| id as usize == model.pad_id),
            "the tokenizer in {} is of another model: it does not pad with the id {}",
            folder.path.display(),
            model.pad_id
        );
        Ok(Self::Encoder(tokenizer.into()))
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        match self {
            Self::Encoder(tokenizer) => tokenizer,
            Self::Decoder(chat) => &chat.tokenizer,
        }
    }
}

/// Spellings that differ only in letter case or Unicode form are one class.
pub fn fold_class(name: &str) -> String {
    name.to_lowercase().nfc().collect()
}

/// A class as the file has it.
pub struct Class {
    pub spellings: Vec<(String, u64)>,
    /// The index of its first sample.
    pub first: usize,
}

impl Class {
    /// Its commonest spelling.
    pub fn name(&self) -> &str {
        self.spellings
            .iter()
            .max_by_key(|(name, count)| (count, name))
            .map_or("", |(name, _)| name)
    }
}

/// How many samples something happened to, and where first.
#[derive(Default)]
pub struct Tally(pub Option<(u64, String)>);

impl Tally {
    fn add(&mut self, place: Place, path: &Path) {
        self.0.get_or_insert_with(|| (0, place.within(path))).0 += 1;
    }
}

pub struct Encoder<'a> {
    coder: &'a Coder,
    most: usize,
    pub ids: Spool,
    pub records: Spool,
    pub count: usize,
    next_id: u64,
    pub classes: Vec<Class>,
    class_of: HashMap<String, usize>,
    pub kind: TextKind,
    pub cut: Tally,
    pub blank: Tally,
    /// The tokens of a document that have yet to fill a sample.
    waiting: Vec<u32>,
}

impl<'a> Encoder<'a> {
    pub fn new(coder: &'a Coder, most: usize) -> Self {
        Self {
            coder,
            most,
            ids: Spool::new(),
            records: Spool::new(),
            count: 0,
            next_id: 0,
            classes: Vec::new(),
            class_of: HashMap::new(),
            kind: if matches!(coder, Coder::Encoder(_)) {
                TextKind::Classes
            } else {
                TextKind::Documents
            },
            cut: Tally::default(),
            blank: Tally::default(),
            waiting: Vec::new(),
        }
    }

    /// `file` is the index of `path`.
    pub fn add(
        &mut self,
        example: Example,
        (file, path): (usize, &Path),
        place: Place,
    ) -> Result<()> {
        let (codec, most) = (&self.coder.tokenizer().codec, self.most);
        match (example, self.coder) {
            (Example::Labelled(text, class), _) => {
                let mut ids = codec.encode(&text, true, None)?;
                let identity = xxh3_64(bytemuck::cast_slice(&ids));
                if ids.len() > most {
                    self.cut.add(place, path);
                    ids = codec.encode(&text, true, Some(most.max(2)))?;
                    ids.truncate(most);
                }
                let class = class.map_or(Ok(0), |name| self.class(name))?;
                self.push(&ids, identity, class, file, place)
            }
            (Example::Chat(messages), Coder::Decoder(chat)) => {
                let mut tokens = chat.tokens(&messages, most)?;
                let identity = xxh3_64(bytemuck::cast_slice(&Vec::from_iter(
                    tokens.iter().map(|it| it.id),
                )));
                if tokens.len() > most {
                    self.cut.add(place, path);
                    shorten(&mut tokens, most);
                }
                self.kind = TextKind::Chats;
                let ids = Vec::from_iter(
                    tokens
                        .iter()
                        .map(|it| if it.counts { it.id | COUNTS } else { it.id }),
                );
                self.push(&ids, identity, 0, file, place)
            }
            (Example::Document(text), _) => self.add_piece(&text, true, file, place),
            _ => {
                self.blank.add(place, path);
                Ok(())
            }
        }
    }

    /// More of a document. Its samples share a token at each seam, so that every token is asked for once.
    pub fn add_piece(
        &mut self,
        text: &str,
        is_last: bool,
        file: usize,
        place: Place,
    ) -> Result<()> {
        let mut ids = std::mem::take(&mut self.waiting);
        ids.extend(
            self.coder
                .tokenizer()
                .codec
                .encode(text, ids.is_empty(), None)?,
        );
        if let (Coder::Decoder(chat), true) = (self.coder, is_last) {
            ids.push(chat.end);
        }
        let mut rest = &ids[..];
        while rest.len() >= if is_last { 2 } else { self.most } {
            let window = &rest[..rest.len().min(self.most)];
            let counted = Vec::from_iter(window.iter().map(|id| id | COUNTS));
            self.push(
                &counted,
                xxh3_64(bytemuck::cast_slice(window)),
                0,
                file,
                place,
            )?;
            rest = &rest[window.len() - 1..];
        }
        self.waiting.extend(rest.iter().filter(|_| !is_last));
        Ok(())
    }

    fn class(&mut self, name: String) -> Result<usize> {
        let class = *self
            .class_of
            .entry(fold_class(&name))
            .or_insert(self.classes.len());
        ensure!(
            class < MOST_CLASSES,
            "the label has more than {MOST_CLASSES} different values, so it holds no classes; pick another with --label"
        );
        if class == self.classes.len() {
            self.classes.push(Class {
                spellings: Vec::new(),
                first: self.count,
            });
        }
        let spellings = &mut self.classes[class].spellings;
        match spellings.iter_mut().find(|(other, _)| *other == name) {
            Some((_, count)) => *count += 1,
            None => spellings.push((name, 1)),
        }
        Ok(class)
    }

    fn push(
        &mut self,
        ids: &[u32],
        identity: u64,
        class: usize,
        file: usize,
        place: Place,
    ) -> Result<()> {
        self.ids.push(ids)?;
        let [tokens, class, file] = [ids.len(), class, file].map(|it| it as u32);
        self.records.push(&[Record {
            first: self.next_id,
            identity,
            number: place.number,
            is_line: place.is_line.into(),
            tokens,
            class,
            file,
        }])?;
        (self.next_id, self.count) = (self.next_id + ids.len() as u64, self.count + 1);
        Ok(())
    }
}

/// Cuts the end off. Where that would leave the first answer less than half of the room, and less than it
/// needs, the middle of the question goes first: its start and its end say most about what is asked.
fn shorten(tokens: &mut Vec<Token>, most: usize) {
    let start = tokens.iter().position(|it| it.counts).unwrap_or(0);
    let answer = tokens[start..].iter().take_while(|it| it.counts).count();
    let room = most - answer.min(most / 2);
    if start > room {
        tokens.drain(room / 2..start - room.div_ceil(2));
    }
    tokens.truncate(most);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortened_chat_keeps_an_answer_and_the_ends_of_its_question() {
        let kept = |question: u32, answer: u32, most| {
            let mut tokens = Vec::from_iter((0..question + answer).map(|id| Token {
                id,
                counts: id >= question,
            }));
            shorten(&mut tokens, most);
            Vec::from_iter(tokens.iter().map(|it| it.id))
        };
        assert_eq!(kept(3, 20, 8), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(kept(20, 2, 8), [0, 1, 2, 17, 18, 19, 20, 21]);
        assert_eq!(kept(20, 20, 8), [0, 1, 18, 19, 20, 21, 22, 23]);
        assert_eq!(kept(20, 20, 2), [19, 20]);
    }
}
