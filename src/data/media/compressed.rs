//! FLAC, MP3 and Ogg Vorbis. Their headers may not state a length, so each is decoded whole, into a spool.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use symphonia::core::formats::TrackType;
use symphonia::core::io::MediaSourceStream;

use super::wav::mix_into;
use super::{RATES, unread};
use crate::data::storage::{Spool, Storage, first_bytes};

const FRAMES_AT_ONCE: u64 = 4096;
/// Six hours at 48 kHz.
const MOST_FRAMES: u64 = 1 << 30;

pub struct Compressed {
    pub rate: u32,
    /// At least 1.
    pub frames: u64,
    samples: Storage,
    position: u64,
}

impl Compressed {
    pub fn open(path: &Path) -> Result<Self> {
        unread::check_content(&first_bytes(path, 64)?)?;
        let source = MediaSourceStream::new(Box::new(File::open(path)?), Default::default());
        let probed = symphonia::default::get_probe().probe(
            &Default::default(),
            source,
            Default::default(),
            Default::default(),
        );
        let mut container = probed.context("it is no WAV, FLAC, MP3 or Ogg file, or is damaged")?;
        let track = container
            .default_track(TrackType::Audio)
            .context("it holds no sound")?
            .clone();
        let parameters = track
            .codec_params
            .as_ref()
            .and_then(|it| it.audio())
            .context("it holds no sound")?;
        let decoder =
            symphonia::default::get_codecs().make_audio_decoder(parameters, &Default::default());
        let mut decoder = decoder.context("its codec is not read; convert it to WAV or FLAC")?;
        let (mut samples, mut mono, mut frames, mut rate) = (Spool::new(), Vec::new(), 0, None);
        while let Some(packet) = container
            .next_packet()
            .context("it is truncated or damaged")?
        {
            if packet.track_id != track.id {
                continue;
            }
            let decoded = decoder.decode(&packet).context("it is damaged")?;
            ensure!(
                *rate.get_or_insert(decoded.spec().rate()) == decoded.spec().rate(),
                "its sample rate changes"
            );
            mono.clear();
            mix_into(&decoded, usize::MAX, &mut mono)?;
            samples.push(&mono)?;
            frames += mono.len() as u64;
            ensure!(
                frames <= MOST_FRAMES,
                "it has more than 2^30 samples; split it"
            );
        }
        let rate = rate.filter(|_| frames > 0).context("it holds no sound")?;
        ensure!(
            RATES.contains(&rate),
            "its sample rate is {rate} Hz, outside {RATES:?}"
        );
        // An MP3's length may be an estimate.
        let stated = track
            .num_frames
            .filter(|_| {
                parameters.codec != symphonia::core::codecs::audio::well_known::CODEC_ID_MP3
            })
            .unwrap_or(0);
        ensure!(
            frames + FRAMES_AT_ONCE > stated,
            "it is truncated: it has {frames} of the {stated} samples that its header states"
        );
        Ok(Self {
            rate,
            frames,
            samples: samples.finish()?,
            position: 0,
        })
    }

    /// As `Wav::read_into`.
    pub fn read_into(&mut self, mono: &mut Vec<f32>) -> Result<bool> {
        let (start, count) = (mono.len(), FRAMES_AT_ONCE.min(self.frames - self.position));
        mono.resize(start + count as usize, 0.0);
        self.samples.read(4 * self.position, &mut mono[start..])?;
        self.position += count;
        Ok(count > 0)
    }
}
