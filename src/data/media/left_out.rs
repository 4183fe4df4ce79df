//! What stands in for the decoders of a build without their feature: each refuses its files.

#[cfg(not(feature = "pictures"))]
pub mod picture {
    use std::path::Path;

    use anyhow::{Result, bail};

    use crate::data::media::{Framing, Picture};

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
pub mod wav {
    use std::path::Path;

    use anyhow::{Result, bail};

    pub struct Wav {
        pub rate: u32,
        pub frames: u64,
    }

    impl Wav {
        pub fn open(_: &Path) -> Result<Self> {
            bail!("this build reads no sound; it needs the feature `sound`")
        }

        pub fn read_into(&mut self, _: &mut Vec<f32>) -> Result<bool> {
            Ok(false)
        }
    }
}
