//! The forms of WAV, and clips of other lengths and rates than the model's.

use super::*;

#[derive(Clone, Copy)]
pub struct Format {
    pub container: &'static [u8; 4],
    pub tag: u16,
    pub channels: u16,
    pub sample_rate: u32,
    /// The bytes of a block, for each channel.
    pub width: u16,
    pub bits: u16,
    pub extension: &'static [u8],
}

pub const PCM: Format = Format {
    container: b"RIFF",
    tag: 1,
    channels: 1,
    sample_rate: 16_000,
    width: 2,
    bits: 16,
    extension: &[],
};

impl Format {
    fn number(self, value: impl Into<u64>, bytes: usize) -> Vec<u8> {
        match self.container {
            b"RIFX" => value.into().to_be_bytes()[8 - bytes..].to_vec(),
            _ => value.into().to_le_bytes()[..bytes].to_vec(),
        }
    }

    fn chunk(self, name: &[u8], body: &[u8]) -> Vec<u8> {
        [name, &self.number(body.len() as u64, 4), body].concat()
    }

    /// A file in which `chunks` follow the format.
    fn with_chunks(self, chunks: &[&[u8]]) -> Vec<u8> {
        let block = self.channels * self.width;
        let fields = [
            self.number(self.tag, 2),
            self.number(self.channels, 2),
            self.number(self.sample_rate, 4),
            self.number(self.sample_rate * u32::from(block), 4),
            self.number(block, 2),
            self.number(self.bits, 2),
            self.extension.to_vec(),
        ];
        let format = self.chunk(b"fmt ", &fields.concat());
        let body = [b"WAVE", &format[..], &chunks.concat()].concat();
        self.chunk(self.container, &body)
    }

    pub fn file(self, sound: &[u8]) -> Vec<u8> {
        self.with_chunks(&[&self.chunk(b"data", sound)])
    }

    fn encoding(self, tag: u16, width: u16, bits: u16) -> Self {
        Self {
            tag,
            width,
            bits,
            ..self
        }
    }
}

/// The windows that `predict` makes of this file, one after the other.
fn heard(input_shape: &'static str, file: &[u8]) -> Result<Vec<f32>> {
    let project = Project::new(input_shape, 2);
    let set = project.predict(project.write("clip.wav", file), &Fitted::default())?;
    Ok(port(&samples(&set), 0).concat())
}

/// 0.5 and -0.25 in 16 bits.
const SOUND: &[u8] = &[0, 0x40, 0, 0xe0];

#[test]
fn every_encoding_gives_the_same_values() {
    let big = Format {
        container: b"RIFX",
        ..PCM
    };
    let extensible = Format {
        extension: b"\x16\0\x18\0\x04\0\0\0\x01\0\0\0\0\0\x10\0\x80\0\0\xaa\0\x38\x9b\x71",
        ..PCM.encoding(0xfffe, 4, 32)
    };
    let floats = [0.5_f32, -0.25].map(f32::to_be_bytes).concat();
    let doubles = [0.5_f64, -0.25].map(f64::to_le_bytes).concat();
    let cases: [(Format, &[u8]); 10] = [
        (PCM.encoding(1, 1, 8), &[0xc0, 0x60]),
        (PCM.encoding(1, 2, 12), SOUND),
        (PCM.encoding(1, 3, 20), &[0, 0, 0x40, 0, 0, 0xe0]),
        (PCM.encoding(1, 4, 24), &[0, 0, 0x40, 0, 0, 0, 0xe0, 0xff]),
        (extensible, &[0, 0, 0, 0x40, 0, 0, 0, 0xe0]),
        (
            PCM.encoding(1, 5, 36),
            &[0, 0, 0, 0, 0x40, 0, 0, 0, 0, 0xe0],
        ),
        (PCM.encoding(3, 8, 64), &doubles),
        (big, &[0x40, 0, 0xe0, 0]),
        (big.encoding(1, 3, 24), &[0x40, 0, 0, 0xe0, 0, 0]),
        (big.encoding(3, 4, 32), &floats),
    ];
    for (index, (format, sound)) in cases.into_iter().enumerate() {
        let values = heard("2", &format.file(sound)).unwrap();
        assert_eq!(values, [0.5, -0.25], "case {index}");
    }
    // The loudest codes of G.711, then a block of IMA ADPCM: its first value, and steps of 0.
    for (format, sound, expected) in [
        (PCM.encoding(7, 1, 8), &[0x80, 0][..], [32124., -32124.]),
        (PCM.encoding(6, 1, 8), &[0xaa, 0x2a], [32256., -32256.]),
        (PCM.encoding(0x11, 8, 4), &[9, 0, 0, 0, 0, 0, 0, 0], [9.; 2]),
    ] {
        let values = heard("2", &format.file(sound)).unwrap();
        assert_eq!(values[..2], expected.map(|value: f32| value / 32768.));
    }
}

#[test]
fn the_sound_is_found_whatever_surrounds_it() {
    let (data, odd) = (PCM.chunk(b"data", SOUND), PCM.chunk(b"note", b"odd"));
    let long = Format {
        container: b"RF64",
        ..PCM
    };
    let sizes = PCM.chunk(b"ds64", bytemuck::cast_slice(&[0_u64, 4, 2]));
    let (unknown, zero) = (b"data\xff\xff\xff\xff", b"data\0\0\0\0");
    for file in [
        PCM.with_chunks(&[&odd, &[0], &data, &odd]),
        PCM.with_chunks(&[&odd, &data]),
        PCM.with_chunks(&[unknown, SOUND]),
        PCM.with_chunks(&[zero, SOUND]),
        long.with_chunks(&[&sizes, unknown, SOUND, &odd]),
    ] {
        assert_eq!(heard("2", &file).unwrap(), [0.5, -0.25]);
    }
    let whole = PCM.file(&[1; 60_000]);
    for (file, cause) in [
        (&whole[..50_000], "truncated: it has 49956 of the 60000"),
        (&whole[..30], "truncated"),
        (&PCM.with_chunks(&[zero, &odd]), "no sound"),
        (&PCM.encoding(0x55, 1, 0).file(SOUND), "encoded as MP3"),
        (&PCM.encoding(1, 2, 24).file(SOUND), "inconsistent"),
        (b"FORM and more", "it is AIFF"),
    ] {
        assert_refused(heard("2", file), &["clip.wav", cause]);
    }
}

#[test]
fn the_windows_of_a_long_clip_join_up() {
    let ramp = Vec::from_iter((0..30_000).map(|time| (time % 777 * 40) as i16));
    for (rate, windows) in [(16_000, 10), (44_100, 4), (12_000, 14)] {
        let file = wav(rate, 1, &ramp);
        let (parts, whole) = (
            heard("3000", &file).unwrap(),
            heard("42000", &file).unwrap(),
        );
        let (len, last) = (30_000 * 16_000 / rate as usize, 3000 * (windows - 1));
        assert_eq!(parts, [&whole[..last], &whole[len - 3000..len]].concat());
    }
}

#[test]
fn a_clip_s_identity_follows_all_its_samples_and_its_rate() {
    let project = Project::new("1", 2);
    project.write("d/a/1.wav", PCM.file(SOUND));
    project.write("d/a/2.wav", PCM.encoding(1, 1, 8).file(&[0xc0, 0x60]));
    project.write("d/b/3.wav", wav(16_000, 1, &[0x4000, 1]));
    project.write("d/b/4.wav", wav(8000, 1, &[0x4000, -0x2000]));
    let source = project.open("type = dir / path = d").unwrap().train.source;
    let [first, same, later, slower] = [0, 1, 2, 3].map(|index| source.identity(index).unwrap());
    assert!(first == same && first != later && first != slower);
}
