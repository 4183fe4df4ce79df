//! llama.cpp's files.

#[cfg(feature = "pretrained")]
mod container;
mod encoding;
mod vocabulary;

#[cfg(feature = "pretrained")]
pub use container::{read_back, write};
pub use encoding::Encoding;
pub use vocabulary::describe_tokenizer;

#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "pretrained"), allow(dead_code))]
pub enum Setting {
    Whole(u32),
    Signed(i32),
    Number(f32),
    Flag(bool),
    Text(String),
    List(Vec<Setting>),
}

impl Setting {
    /// As a family file spells it: a number with a point or an exponent is a float.
    pub fn parse(text: &str) -> Self {
        let whole = text.parse().map(Self::Whole).ok();
        let flag = || text.parse().map(Self::Flag).ok();
        whole
            .or_else(|| text.parse().map(Self::Number).ok())
            .or_else(flag)
            .unwrap_or_else(|| Self::Text(text.to_owned()))
    }
}

#[cfg_attr(not(feature = "pretrained"), allow(dead_code))]
pub struct Tensor {
    pub name: String,
    /// The outermost axis first, as everywhere here; the file has them the other way round.
    pub shape: Vec<usize>,
    pub encoding: Encoding,
}

#[cfg(not(feature = "pretrained"))]
pub fn write(
    _: &mut dyn std::io::Write,
    _: &[(String, Setting)],
    _: &[Tensor],
    _: impl Fn(usize) -> anyhow::Result<Vec<f32>>,
) -> anyhow::Result<()> {
    anyhow::bail!("this build writes no GGUF; it needs the feature `pretrained`")
}

#[cfg(not(feature = "pretrained"))]
pub fn read_back(
    _: &std::path::Path,
    _: &[Tensor],
    _: impl FnMut(usize, Vec<f32>) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    anyhow::bail!("this build reads no GGUF; it needs the feature `pretrained`")
}
