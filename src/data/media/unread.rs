//! The formats of pictures and sound that are not read, so that errors can name them.

use std::path::Path;

use anyhow::{Result, bail};

use crate::diagnostic::has_extension;

#[derive(Clone, Copy, PartialEq)]
pub struct Unread {
    pub name: &'static str,
    pub is_sound: bool,
    extensions: &'static [&'static str],
    /// Bytes that tell the format, each with its offset.
    marks: Marks,
}

type Marks = &'static [(usize, &'static [u8])];

const fn picture(name: &'static str, extensions: &'static [&str], marks: Marks) -> Unread {
    Unread {
        name,
        is_sound: false,
        extensions,
        marks,
    }
}

const fn sound(name: &'static str, extensions: &'static [&str], marks: Marks) -> Unread {
    Unread {
        is_sound: true,
        ..picture(name, extensions, marks)
    }
}

const FORMATS: &[Unread] = &[
    picture(
        "HEIC",
        &["heic", "heif"],
        &[(4, b"ftyphei"), (4, b"ftypmif1")],
    ),
    picture("AVIF", &["avif"], &[(4, b"ftypavi")]),
    picture("JPEG XL", &["jxl"], &[]),
    picture("JPEG 2000", &["jp2"], &[]),
    picture("Netpbm (PGM, PPM)", &["pbm", "pgm", "ppm", "pnm"], &[]),
    picture("TGA", &["tga"], &[]),
    picture("DICOM", &["dcm"], &[]),
    picture("camera raw", &["dng", "cr2", "cr3", "nef", "arw"], &[]),
    sound("Opus", &["opus"], &[(28, b"OpusHead")]),
    sound("AAC (M4A)", &["m4a", "aac", "3gp"], &[(4, b"ftyp")]),
    sound("WebM", &["webm"], &[(0, b"\x1a\x45\xdf\xa3")]),
    sound("AIFF", &["aif", "aiff", "aifc"], &[(0, b"FORM")]),
    sound("Wave64", &["w64"], &[(0, b"riff")]),
    sound("NIST SPHERE", &["sph"], &[(0, b"NIST_1A")]),
    sound("Sun AU", &["au"], &[(0, b".snd")]),
    sound("CAF", &["caf"], &[(0, b"caff")]),
    sound("AMR", &["amr"], &[(0, b"#!AMR")]),
    sound("WMA", &["wma"], &[]),
];

impl Unread {
    /// By the file's extension.
    pub fn of(path: &Path) -> Option<Self> {
        let named = |format: &Self| has_extension(path, format.extensions);
        FORMATS.iter().copied().find(named)
    }

    /// The formats to convert it to.
    pub fn substitutes(self) -> &'static str {
        match self.is_sound {
            true => "WAV or FLAC",
            false => "PNG or JPEG",
        }
    }
}

/// Refuses a file whose extension is that of such a format.
pub fn check_extension(path: &Path) -> Result<()> {
    match Unread::of(path) {
        Some(format) => bail!(
            "{} is {}, which is not read; convert it to {}",
            path.display(),
            format.name,
            format.substitutes()
        ),
        None => Ok(()),
    }
}

/// Refuses a file that starts as such a format does.
#[cfg(any(feature = "pictures", feature = "sound"))]
pub fn check_content(head: &[u8]) -> Result<()> {
    let holds = |&(at, mark): &(usize, &[u8])| head.get(at..at + mark.len()) == Some(mark);
    match FORMATS.iter().find(|format| format.marks.iter().any(holds)) {
        Some(format) => bail!(
            "despite its name it is {}, which is not read; convert it to {}",
            format.name,
            format.substitutes()
        ),
        None => Ok(()),
    }
}
