//! MNIST's format: two zero bytes, a type, a rank, then big-endian sizes and values.

use anyhow::{Context, Result, bail};

use super::Header;
use super::element::{Element, Number};

pub fn header(head: &[u8]) -> Result<Header> {
    let &[0, 0, code, rank, ref rest @ ..] = head else {
        bail!("it does not start with an IDX header");
    };
    let number = match code {
        0x08 => Number::U8,
        0x09 => Number::I8,
        0x0b => Number::I16,
        0x0c => Number::I32,
        0x0d => Number::F32,
        0x0e => Number::F64,
        _ => bail!("{code:#04x} is not one of its number types"),
    };
    let sides = rest
        .as_chunks()
        .0
        .get(..rank.into())
        .context("its header is truncated")?;
    Ok(Header {
        start: 4 + 4 * u64::from(rank),
        element: Element {
            number,
            big_endian: true,
        },
        shape: sides
            .iter()
            .map(|&side| u32::from_be_bytes(side) as usize)
            .collect(),
        column_major: false,
    })
}
