//! Finds the sound in a WAV file, and has Symphonia decode it. Symphonia's own reader of the
//! container takes neither RF64 nor RIFX, nor a number of bits such as 12 or 20.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek};
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use symphonia::core::audio::{Channels, GenericAudioBufferRef};
use symphonia::core::codecs::audio::{
    AudioCodecId, AudioCodecParameters, AudioDecoder, well_known as codec,
};
use symphonia::core::packet::PacketRef;
use symphonia::core::units::Timestamp;

use super::{RATES, unread};

/// A recorder that writes to a pipe cannot go back to the header, and leaves 0 or one of these.
const UNKNOWN_LENGTHS: RangeInclusive<u64> = 0x7fff_0000..=0xffff_ffff;
const PACKET_BYTES: usize = 16 << 10;

const PCM: u64 = 1;
const MS_ADPCM: u64 = 2;
const FLOAT: u64 = 3;
const A_LAW: u64 = 6;
const MU_LAW: u64 = 7;
const IMA_ADPCM: u64 = 0x11;
const EXTENSIBLE: u64 = 0xfffe;

pub struct Wav {
    pub rate: u32,
    /// At least 1.
    pub frames: u64,
    file: BufReader<File>,
    format: Format,
    decoder: Box<dyn AudioDecoder>,
    bytes_left: u64,
    frames_left: u64,
}

impl Wav {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = BufReader::new(File::open(path)?);
        let (format, bytes, frames) = read_header(&mut file).map_err(|error| {
            match error.downcast_ref().map(std::io::Error::kind) {
                Some(ErrorKind::UnexpectedEof) => anyhow::anyhow!("it is truncated"),
                _ => error,
            }
        })?;
        ensure!(frames > 0, "it holds no sound");
        let mut parameters = AudioCodecParameters::new();
        parameters
            .for_codec(format.codec)
            .with_sample_rate(format.rate)
            .with_channels(Channels::Discrete(format.channels as u16))
            .with_frames_per_block(format.frames_in(format.block as u64))
            .with_max_frames_per_packet(format.frames_in(format.packet() as u64));
        let codecs = symphonia::default::get_codecs();
        Ok(Self {
            rate: format.rate,
            frames,
            file,
            decoder: codecs.make_audio_decoder(&parameters, &Default::default())?,
            format,
            bytes_left: bytes,
            frames_left: frames,
        })
    }

    /// Appends the next frames, mixed to mono and from -1 to 1. Returns false at the end.
    pub fn read_into(&mut self, mono: &mut Vec<f32>) -> Result<bool> {
        if self.frames_left == 0 {
            return Ok(false);
        }
        let format = &self.format;
        let count = self.bytes_left.min(format.packet() as u64) as usize;
        let mut bytes = vec![0; count.next_multiple_of(format.block)];
        self.file.read_exact(&mut bytes[..count])?;
        self.bytes_left -= count as u64;
        let duration = format.frames_in(bytes.len() as u64);
        if let Some(kept) = &format.kept_bytes {
            let values = bytes.chunks(format.block / format.channels);
            bytes = Vec::from_iter(values.flat_map(|value| &value[kept.clone()]).copied());
        }
        let packet = PacketRef::new(0, Timestamp::ZERO, duration.into(), &bytes);
        let frames = duration.min(self.frames_left);
        self.frames_left -= frames;
        mix_into(&self.decoder.decode_ref(&packet)?, frames as usize, mono).map(|()| true)
    }
}

/// Appends at most so many frames, each the mean of its channels.
pub fn mix_into(decoded: &GenericAudioBufferRef, frames: usize, mono: &mut Vec<f32>) -> Result<()> {
    let (mut values, channels) = (Vec::<f32>::new(), decoded.spec().channels().count().max(1));
    decoded.copy_to_vec_interleaved(&mut values);
    if let Some(value) = values.iter().find(|value| !value.is_finite()) {
        bail!("it holds the value {value}");
    }
    let mix = |frame: &[f32]| {
        frame
            .iter()
            .fold(0.0, |sum, value| sum + value / channels as f32)
    };
    mono.extend(values.chunks(channels).map(mix).take(frames));
    Ok(())
}

fn number(bytes: &[u8], big_endian: bool) -> u64 {
    let append = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
    match big_endian {
        true => bytes.iter().fold(0, append),
        false => bytes.iter().rev().fold(0, append),
    }
}

/// Leaves `file` at the sound, and gives its format, its bytes and its frames.
fn read_header(file: &mut BufReader<File>) -> Result<(Format, u64, u64)> {
    ensure!(!file.fill_buf()?.is_empty(), "it is empty");
    unread::check_content(file.buffer())?;
    let mut head = [0; 12];
    file.read_exact(&mut head)?;
    ensure!(
        matches!(&head[..4], b"RIFF" | b"RIFX" | b"RF64" | b"BW64") && head.ends_with(b"WAVE"),
        "it does not start with a WAV header"
    );
    let big_endian = head.starts_with(b"RIFX");
    let (mut format, mut long_length, mut stated_frames) = (None, None, None);
    let length = loop {
        let mut chunk = [0; 8];
        file.read_exact(&mut chunk)?;
        let (name, length) = (&chunk[..4], number(&chunk[4..], big_endian));
        if name == b"data" {
            break long_length.unwrap_or(length);
        }
        let mut body = vec![0; length.min(40) as usize];
        file.read_exact(&mut body)?;
        file.seek_relative(length as i64 - body.len() as i64)?;
        match (name, body.len()) {
            (b"fmt ", 16..) => format = Some(Format::parse(&body, big_endian)?),
            (b"ds64", 16..) => long_length = Some(number(&body[8..16], big_endian)),
            (b"fact", 4..) => stated_frames = Some(number(&body[..4], big_endian)),
            _ => {}
        }
        // A chunk of odd length is padded, unless its writer forgot and the next name follows.
        let next = file.fill_buf()?.first();
        if length % 2 == 1 && next.is_some_and(|byte| !byte.is_ascii_alphabetic()) {
            file.consume(1);
        }
    };
    let format = format.context("no `fmt` chunk comes before its sound")?;
    let present = file.get_ref().metadata()?.len() - file.stream_position()?;
    let bytes = match length {
        0 if !starts_with_chunk(file.fill_buf()?, present, big_endian) => present,
        _ if UNKNOWN_LENGTHS.contains(&length) || length == u64::MAX => length.min(present),
        _ => length,
    };
    ensure!(
        bytes <= present,
        "it is truncated: it has {present} of the {bytes} bytes of sound that its header states"
    );
    // The last block of ADPCM is filled up past the end of the sound.
    let frames = format.frames_in(bytes);
    let stated = stated_frames.filter(|&stated| format.preamble.is_some() && stated > 0);
    let frames = stated.map_or(frames, |stated| stated.min(frames));
    Ok((format, bytes, frames))
}

fn starts_with_chunk(bytes: &[u8], available: u64, big_endian: bool) -> bool {
    let is_letter = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b' ';
    bytes.len() >= 8
        && bytes[..4].iter().all(is_letter)
        && 8 + number(&bytes[4..8], big_endian) <= available
}

/// What the `fmt` chunk says.
struct Format {
    codec: AudioCodecId,
    rate: u32,
    channels: usize,
    /// The bytes of a frame, or of a block of ADPCM.
    block: usize,
    /// The bytes of each value that the codec takes, if not all.
    kept_bytes: Option<Range<usize>>,
    /// What starts a block of ADPCM: its bytes for each channel, and its frames.
    preamble: Option<(u64, u64)>,
}

impl Format {
    fn parse(body: &[u8], big_endian: bool) -> Result<Self> {
        let field = |bytes: Range<usize>| number(&body[bytes], big_endian);
        let tag = match field(0..2) {
            EXTENSIBLE if body.len() >= 28 => field(24..28),
            tag => tag,
        };
        let [channels, block, bits] = [2..4, 12..14, 14..16].map(|bytes| field(bytes) as usize);
        let rate = field(4..8) as u32;
        ensure!(
            RATES.contains(&rate),
            "its sample rate is {rate} Hz, outside {RATES:?}"
        );
        ensure!(channels > 0, "it has no channels");
        let width = match block % channels == 0 && bits <= 8 * (block / channels) {
            true => block / channels,
            false => 0,
        };
        let either = |little, big| if big_endian { big } else { little };
        let s24 = either(codec::CODEC_ID_PCM_S24LE, codec::CODEC_ID_PCM_S24BE);
        let s32 = either(codec::CODEC_ID_PCM_S32LE, codec::CODEC_ID_PCM_S32BE);
        let (mut kept_bytes, mut preamble) = (None, None);
        // Fewer bits lie at the top of their bytes, so the width alone picks the codec.
        let codec = match (tag, width) {
            (PCM, 1) => codec::CODEC_ID_PCM_U8,
            (PCM, 2) => either(codec::CODEC_ID_PCM_S16LE, codec::CODEC_ID_PCM_S16BE),
            (PCM, 3) => s24,
            // But ALSA's `S24_LE` has them at the bottom.
            (PCM, 4) if bits == 24 && !big_endian => {
                kept_bytes = Some(0..3);
                s24
            }
            (PCM, 4) => s32,
            (PCM, 5..=8) => {
                kept_bytes = Some(if big_endian { 0..4 } else { width - 4..width });
                s32
            }
            (FLOAT, 4) => either(codec::CODEC_ID_PCM_F32LE, codec::CODEC_ID_PCM_F32BE),
            (FLOAT, 8) => either(codec::CODEC_ID_PCM_F64LE, codec::CODEC_ID_PCM_F64BE),
            (A_LAW, 1) => codec::CODEC_ID_PCM_ALAW,
            (MU_LAW, 1) => codec::CODEC_ID_PCM_MULAW,
            (MS_ADPCM, 8..) if bits == 4 && !big_endian => {
                preamble = Some((7, 2));
                codec::CODEC_ID_ADPCM_MS
            }
            (IMA_ADPCM, 8..) if bits == 4 && !big_endian => {
                preamble = Some((4, 1));
                codec::CODEC_ID_ADPCM_IMA_WAV
            }
            (PCM | FLOAT | A_LAW | MU_LAW, _) => bail!(
                "its header is inconsistent: {channels} channel(s) of {bits} bits \
                 cannot be read from frames of {block} bytes"
            ),
            _ => bail!(
                "its sound is encoded as {} (format {tag:#x}); save it as PCM",
                encoding_name(tag)
            ),
        };
        Ok(Self {
            codec,
            rate,
            channels,
            block,
            kept_bytes,
            preamble,
        })
    }

    /// The bytes to decode at a time.
    fn packet(&self) -> usize {
        PACKET_BYTES.next_multiple_of(self.block)
    }

    fn frames_in(&self, bytes: u64) -> u64 {
        let (block, channels) = (self.block as u64, self.channels as u64);
        let Some((preamble, first_frames)) = self.preamble else {
            return bytes / block;
        };
        let in_block = |bytes: u64| {
            let coded = (bytes / channels).checked_sub(preamble);
            coded.map_or(0, |coded| first_frames + 2 * coded)
        };
        bytes / block * in_block(block) + in_block(bytes % block)
    }
}

fn encoding_name(tag: u64) -> &'static str {
    match tag {
        MS_ADPCM | IMA_ADPCM | 0x10 | 0x14 | 0x40 | 0x45 | 0x64 => "a rare form of ADPCM",
        0x22 => "TrueSpeech",
        0x31 => "GSM 6.10",
        0x50 => "MPEG audio",
        0x55 => "MP3",
        0x65 | 0x28f => "G.722",
        0xff => "AAC",
        0x160..=0x163 => "WMA",
        0x2000 => "AC-3",
        0xf1ac => "FLAC",
        _ => "something unknown",
    }
}
