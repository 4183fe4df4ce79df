//! NNTrainer interleaves the blocks of several units into one record, for its kernels.

use std::io::Write;

use anyhow::Result;

use super::floats::read_vec;
use crate::diagnostic::Opened;
use crate::weights::encoded::{Blocks, pack_six_bit_pairs, six_bit_pair};
use crate::weights::{Role, TensorType, WeightSpec};

/// How many lines share a record.
pub fn interleave(spec: &WeightSpec) -> usize {
    match spec.dtype {
        _ if spec.role == Role::Table => 1,
        TensorType::Q4_0 if spec.bin.for_arm => 4,
        TensorType::Q4_0 | TensorType::Q4K => 8,
        _ => 1,
    }
}

pub fn write(out: &mut dyn Write, spec: &WeightSpec, blocks: &Blocks) -> Result<()> {
    let (count, size) = (interleave(spec), spec.dtype.block_bytes());
    for first in (0..blocks.lines).step_by(count) {
        let lines: Vec<_> = (first..first + count)
            .map(|line| blocks.line(line))
            .collect();
        for offset in (0..blocks.line_bytes).step_by(size) {
            let parts: Vec<_> = lines.iter().map(|line| &line[offset..][..size]).collect();
            out.write_all(&merge(spec.dtype, &parts))?;
        }
    }
    Ok(())
}

pub fn read(file: &Opened, spec: &WeightSpec) -> Result<Blocks> {
    let mut blocks = Blocks::zeros(spec, spec.dtype);
    let (count, size) = (interleave(spec), spec.dtype.block_bytes());
    for first in (0..blocks.lines).step_by(count) {
        let records = read_vec::<u8>(file, count * blocks.line_bytes)?;
        for (position, record) in records.chunks(count * size).enumerate() {
            for line in 0..count {
                blocks.set_line(
                    first + line,
                    position * size,
                    &extract(spec.dtype, record, line),
                );
            }
        }
    }
    Ok(blocks)
}

/// The bytes of a block that come before its codes, and the mask that a record's codes are XORed with.
fn codes_start_and_mask(dtype: TensorType) -> (usize, u8) {
    if dtype == TensorType::Q4_0 {
        (2, 0x88)
    } else {
        (16, 0)
    }
}

fn merge(dtype: TensorType, blocks: &[&[u8]]) -> Vec<u8> {
    if let [block] = blocks {
        return block.to_vec();
    }
    let mut record: Vec<u8> = blocks
        .iter()
        .flat_map(|block| &block[..2])
        .copied()
        .collect();
    if dtype == TensorType::Q4K {
        record.extend(blocks.iter().flat_map(|block| &block[2..4]));
        for group in 0..8 {
            let pair = |line: usize| six_bit_pair(|index| blocks[line][4 + index], group);
            record.extend(pack_six_bit_pairs(std::array::from_fn(pair)));
        }
    }
    let (start, mask) = codes_start_and_mask(dtype);
    for chunk in (start..dtype.block_bytes()).step_by(8) {
        let codes = blocks.iter().flat_map(|block| &block[chunk..][..8]);
        record.extend(codes.map(|byte| byte ^ mask));
    }
    record
}

/// One line's block out of a record.
fn extract(dtype: TensorType, record: &[u8], line: usize) -> Vec<u8> {
    let count = record.len() / dtype.block_bytes();
    if count == 1 {
        return record.to_vec();
    }
    let mut block = record[2 * line..][..2].to_vec();
    if dtype == TensorType::Q4K {
        block.extend(&record[16 + 2 * line..][..2]);
        let pair = |group: usize| six_bit_pair(|index| record[32 + 12 * group + index], line);
        block.extend(pack_six_bit_pairs(std::array::from_fn(pair)));
    }
    let (start, mask) = codes_start_and_mask(dtype);
    let codes = record[count * start..].chunks(8).skip(line).step_by(count);
    block.extend(codes.flatten().map(|byte| byte ^ mask));
    block
}
