//! NumPy's format.

use anyhow::{Result, bail, ensure};
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use super::Header;
use super::element::{Element, Number};
use crate::data::storage::{Spool, Storage};

pub const MAGIC: &[u8] = b"\x93NUMPY";

pub fn header(head: &[u8]) -> Result<Header> {
    ensure!(
        !head.starts_with(b"PK"),
        "it is an .npz archive; unzip it, and name the .npy files inside"
    );
    ensure!(
        head.starts_with(MAGIC),
        "it does not start with NumPy's header"
    );
    check_limits(head)?;
    let mut rest = head;
    let parsed = NpyHeader::from_reader(&mut rest)?;
    let DType::Plain(kind) = parsed.dtype() else {
        bail!("it holds records; save a plain array of numbers");
    };
    let number = match (kind.type_char(), kind.size_field()) {
        (TypeChar::Uint | TypeChar::Bool, 1) => Number::U8,
        (TypeChar::Uint, 2) => Number::U16,
        (TypeChar::Uint, 4) => Number::U32,
        (TypeChar::Uint, 8) => Number::U64,
        (TypeChar::Int, 1) => Number::I8,
        (TypeChar::Int, 2) => Number::I16,
        (TypeChar::Int, 4) => Number::I32,
        (TypeChar::Int, 8) => Number::I64,
        (TypeChar::Float, 2) => Number::F16,
        (TypeChar::Float, 4) => Number::F32,
        (TypeChar::Float, 8) => Number::F64,
        (TypeChar::Object, _) => bail!("it holds pickled Python objects; save an array of numbers"),
        _ => bail!("its dtype is {kind}; save integers, floats or booleans"),
    };
    let sides = parsed.shape().iter().map(|&side| side.try_into());
    let shape: Vec<usize> = sides.collect::<Result<_, _>>()?;
    Ok(Header {
        start: (head.len() - rest.len()) as u64,
        element: Element {
            number,
            big_endian: kind.endianness() == Endianness::Big,
        },
        column_major: parsed.order() == Order::Fortran && shape.len() > 1,
        shape,
    })
}

/// The parser allocates the length that it is told, recurses into brackets, and multiplies sizes.
fn check_limits(head: &[u8]) -> Result<()> {
    const MOST_BRACKETS: usize = 4;
    const MOST_VALUES: f64 = 1e18;
    let (length, text) = match head[MAGIC.len()..] {
        [1, _, a, b, ref text @ ..] => (u16::from_le_bytes([a, b]).into(), text),
        [_, _, a, b, c, d, ref text @ ..] => (u32::from_le_bytes([a, b, c, d]), text),
        _ => (u32::MAX, head),
    };
    let Some(text) = text.get(..length as usize) else {
        bail!("its header is truncated or damaged");
    };
    let brackets = text.iter().filter(|byte| b"([{".contains(byte)).count();
    ensure!(
        brackets <= MOST_BRACKETS,
        "it holds records; save a plain array of numbers"
    );
    let numbers = text
        .split(|byte| !byte.is_ascii_digit())
        .map(String::from_utf8_lossy);
    let values: f64 = numbers
        .filter_map(|digits| digits.parse().ok())
        .map(|side: f64| side.max(1.0))
        .product();
    ensure!(values < MOST_VALUES, "its shape is absurdly large");
    Ok(())
}

/// Copies a Fortran-order array, whose samples are interleaved, a block of samples at a time.
pub fn to_row_major(storage: &Storage, header: &Header) -> Result<Storage> {
    const BLOCK_BYTES: usize = 1 << 20;
    let (len, sides, width) = (header.shape[0], &header.shape[1..], header.element.bytes());
    let record: usize = sides.iter().product();
    let block = (BLOCK_BYTES / (record * width)).clamp(1, len);
    let (mut rows, mut column) = (vec![0; block * record * width], vec![0; block * width]);
    let mut spool = Spool::new();
    for first in (0..len).step_by(block) {
        let count = block.min(len - first);
        for stored in 0..record {
            let offset = (stored as u64 * len as u64 + first as u64) * width as u64;
            storage.read(header.start + offset, &mut column[..count * width])?;
            // The same digits, read in the other direction.
            let (place, _) = sides.iter().fold((0, stored), |(place, rest), side| {
                (place * side + rest % side, rest / side)
            });
            for (row, value) in rows.chunks_mut(record * width).zip(column.chunks(width)) {
                row[place * width..][..width].copy_from_slice(value);
            }
        }
        spool.push::<u8>(&rows[..count * record * width])?;
    }
    spool.finish()
}
