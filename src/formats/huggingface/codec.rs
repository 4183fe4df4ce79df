//! Text to ids and back, by the `tokenizers` library.

use anyhow::{Error, Result};
use tokenizers::{DecodeOptions, EncodeOptions, Override, Tokenizer, TruncationParams};

pub struct Codec(Tokenizer);

impl Codec {
    pub fn parse(json: &str) -> Result<Self> {
        tokenizers::from_str(json)
            .map(Self)
            .map_err(Error::from_boxed)
    }

    /// Never padded, and cut only to `most`, whatever the file says. `with_marks` adds such as `[CLS]`, which stay.
    pub fn encode(&self, text: &str, with_marks: bool, most: Option<usize>) -> Result<Vec<u32>> {
        let mut options = EncodeOptions::default();
        (
            options.add_special_tokens,
            options.padding,
            options.truncation,
        ) = (with_marks, Override::Off, Override::Off);
        if let Some(most) = most {
            let mut cut = TruncationParams::default();
            cut.max_length = most;
            options.truncation = cut.into();
        }
        let encodings = self
            .0
            .encode(text, &options)
            .wait()
            .map_err(Error::from_boxed)?;
        Ok(encodings.first().map_or(Vec::new(), |it| it.ids().to_vec()))
    }

    /// Without the special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.0
            .decode(ids, &DecodeOptions::default())
            .map_err(Error::from_boxed)
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    pub fn tokens(&self) -> Vec<(String, u32)> {
        self.0.get_vocab(true).collect()
    }

    /// The ids of the tokens that are never split, and whether each is special.
    pub fn added(&self) -> Vec<(u32, bool)> {
        let added = self.0.get_added_vocabulary().get_added_tokens_decoder();
        added.map(|(id, token)| (id, token.special)).collect()
    }
}
