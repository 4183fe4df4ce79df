//! What stands in for the decoders of a build without their feature: each refuses its files.

#[cfg(not(feature = "pictures"))]
pub mod picture {
    use std::path::Path;

    use anyhow::{Result, bail};

    use crate::data::media::masks::{MaskFile, Masks};
    use crate::data::media::{Framing, Picture};

    impl MaskFile {
        pub fn open(path: &Path) -> Result<Self> {
            sides(path).map(|_| unreachable!())
        }
    }

    impl Masks {
        pub fn is_predicted(_: &Path) -> bool {
            false
        }

        pub fn write(
            &self,
            _: &mut dyn std::io::Write,
            picture: &Path,
            _: (&[String], [usize; 2]),
            _: &[f32],
        ) -> Result<()> {
            sides(picture).map(drop)
        }
    }

    pub fn is_deep(_: &Path) -> bool {
        false
    }

    pub fn sides(path: &Path) -> Result<[usize; 2]> {
        picture_shape(path).map(|_| unreachable!())
    }

    pub fn decoding_bytes(_: &Path, _: usize, _: u64) -> Result<u64> {
        Ok(0)
    }

    pub fn picture_shape(_: &Path) -> Result<[usize; 3]> {
        bail!("this build reads no images; it needs the feature `pictures`")
    }

    pub fn decode(path: &Path, _: [usize; 3], _: Framing) -> Result<Picture> {
        picture_shape(path).map(|_| unreachable!())
    }
}

#[cfg(not(feature = "sound"))]
pub mod sound {
    use std::path::Path;

    use anyhow::{Result, bail};

    pub struct Sound {
        pub rate: u32,
        pub frames: u64,
    }

    impl Sound {
        pub fn open(_: &Path) -> Result<Self> {
            bail!("this build reads no sound; it needs the feature `sound`")
        }

        pub fn read_into(&mut self, _: &mut Vec<f32>) -> Result<bool> {
            Ok(false)
        }
    }
}
