//! A file of sound in any format, as mono samples at its own rate.

use std::path::Path;

use anyhow::Result;

use super::compressed::Compressed;
use super::wav::Wav;
use crate::data::storage::first_bytes;
use crate::diagnostic::has_extension;

pub struct Sound {
    pub rate: u32,
    /// At least 1.
    pub frames: u64,
    decoder: Decoder,
}

enum Decoder {
    Wav(Box<Wav>),
    Compressed(Compressed),
}

impl Sound {
    /// The file's content counts, and not its name.
    pub fn open(path: &Path) -> Result<Self> {
        let head = first_bytes(path, 12).unwrap_or_default();
        let is_compressed = [&b"fLaC"[..], b"OggS", b"ID3", b"\xff"]
            .iter()
            .any(|it| head.starts_with(it));
        if head.ends_with(b"WAVE")
            || head.is_empty()
            || !is_compressed && has_extension(path, &["wav", "wave"])
        {
            let wav = Wav::open(path)?;
            return Ok(Self {
                rate: wav.rate,
                frames: wav.frames,
                decoder: Decoder::Wav(wav.into()),
            });
        }
        let file = Compressed::open(path)?;
        Ok(Self {
            rate: file.rate,
            frames: file.frames,
            decoder: Decoder::Compressed(file),
        })
    }

    /// Appends the next frames, from -1 to 1. Returns false at the end.
    pub fn read_into(&mut self, mono: &mut Vec<f32>) -> Result<bool> {
        match &mut self.decoder {
            Decoder::Wav(wav) => wav.read_into(mono),
            Decoder::Compressed(file) => file.read_into(mono),
        }
    }
}
