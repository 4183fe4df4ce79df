//! FlatBuffer tables by field id. Reading goes through the crate's verifier, so it needs no `unsafe`.

use std::cell::RefCell;

use anyhow::{Context, Result};
use bytemuck::Pod;
use flatbuffers::{
    FlatBufferBuilder, UnionWIPOffset, Verifier, VerifierOptions, WIPOffset,
    field_index_to_field_offset as slot,
};

/// No table that we read has a field with a higher id.
const FIELDS: usize = 10;

struct Source<'a> {
    bytes: &'a [u8],
    verifier: RefCell<Verifier<'a, 'a>>,
}

/// Calls `read` with the root table of `bytes`.
pub fn read_root<T>(bytes: &[u8], read: impl FnOnce(Table) -> Result<T>) -> Result<T> {
    // Offsets can point at the same bytes again and again; this bounds the work and the copies.
    let options = VerifierOptions {
        max_tables: bytes.len(),
        max_apparent_size: 4 * bytes.len() + (1 << 16),
        ..VerifierOptions::default()
    };
    let verifier = RefCell::new(Verifier::new(&options, bytes));
    read(Source { bytes, verifier }.table_behind(0)?)
}

impl<'a> Source<'a> {
    fn bytes(&self, position: usize, length: usize) -> Result<&'a [u8]> {
        let mut verifier = self.verifier.borrow_mut();
        verifier.range_in_buffer(position, length)?;
        Ok(&self.bytes[position..][..length])
    }

    fn follow(&self, position: usize) -> Result<usize> {
        let offset = self.verifier.borrow_mut().get_uoffset(position)?;
        Ok(position.saturating_add(offset as usize))
    }

    fn table_behind<'s>(&'s self, offset_position: usize) -> Result<Table<'s, 'a>> {
        let position = self.follow(offset_position)?;
        let mut verifier = self.verifier.borrow_mut();
        let mut table = verifier.visit_table(position)?;
        let mut fields = [None; FIELDS];
        for (id, field) in (0..).zip(&mut fields) {
            *field = table.deref(slot(id))?;
        }
        table.finish();
        Ok(Table {
            source: self,
            fields,
        })
    }
}

#[derive(Clone, Copy)]
pub struct Table<'s, 'a> {
    source: &'s Source<'a>,
    /// The position of each field that is present.
    fields: [Option<usize>; FIELDS],
}

impl<'a> Table<'_, 'a> {
    pub fn has(&self, id: usize) -> bool {
        self.fields[id].is_some()
    }

    /// Zero if the field is absent.
    pub fn scalar<T: Pod>(&self, id: usize) -> Result<T> {
        let Some(position) = self.fields[id] else {
            return Ok(T::zeroed());
        };
        let bytes = self.source.bytes(position, size_of::<T>())?;
        Ok(bytemuck::pod_read_unaligned(bytes))
    }

    /// The position of a vector's first element, and its bytes. An absent vector is empty.
    fn elements(&self, id: usize, width: usize) -> Result<(usize, &'a [u8])> {
        let Some(position) = self.fields[id] else {
            return Ok((0, &[]));
        };
        let start = self.source.follow(position)?;
        let count = self.source.verifier.borrow_mut().get_uoffset(start)?;
        let length = (count as usize).saturating_mul(width);
        Ok((start + 4, self.source.bytes(start + 4, length)?))
    }

    pub fn bytes(&self, id: usize) -> Result<&'a [u8]> {
        Ok(self.elements(id, 1)?.1)
    }

    /// Bytes that lie outside the FlatBuffer's own structure.
    pub fn bytes_at(&self, position: u64, length: u64) -> Result<&'a [u8]> {
        self.source.bytes(position.try_into()?, length.try_into()?)
    }

    pub fn text(&self, id: usize) -> Result<String> {
        Ok(String::from_utf8_lossy(self.bytes(id)?).into_owned())
    }

    pub fn vector<T: Pod>(&self, id: usize) -> Result<Vec<T>> {
        let (_, bytes) = self.elements(id, size_of::<T>())?;
        Ok(bytemuck::pod_collect_to_vec(bytes))
    }

    pub fn table(&self, id: usize) -> Result<Option<Self>> {
        let table = |position| self.source.table_behind(position);
        self.fields[id].map(table).transpose()
    }

    /// Reads each table of a vector.
    pub fn each<T>(&self, id: usize, mut read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let (start, offsets) = self.elements(id, 4)?;
        let positions = (start..start + offsets.len()).step_by(4);
        positions
            .map(|position| read(self.source.table_behind(position)?))
            .collect()
    }

    /// The first table of a vector.
    pub fn first(&self, id: usize) -> Result<Self> {
        let (start, offsets) = self.elements(id, 4)?;
        offsets.first().context("a list is empty")?;
        self.source.table_behind(start)
    }
}

pub type Offset = WIPOffset<UnionWIPOffset>;

/// A field to write.
pub enum Value {
    Byte(u8),
    Word(i32),
    Offset(Offset),
}

#[derive(Default)]
pub struct Writer(FlatBufferBuilder<'static>);

impl Writer {
    /// A table of `(field id, value)`.
    pub fn table(&mut self, fields: impl IntoIterator<Item = (u16, Value)>) -> Offset {
        let start = self.0.start_table();
        for (id, value) in fields {
            match value {
                Value::Byte(value) => self.0.push_slot_always(slot(id), value),
                Value::Word(value) => self.0.push_slot_always(slot(id), value),
                Value::Offset(value) => self.0.push_slot_always(slot(id), value),
            }
        }
        self.0.end_table(start).as_union_value()
    }

    pub fn text(&mut self, text: &str) -> Value {
        Value::Offset(self.0.create_string(text).as_union_value())
    }

    /// A vector of numbers, or of the offsets of tables.
    pub fn vector<T: flatbuffers::Push<Output: 'static> + 'static>(
        &mut self,
        items: &[T],
    ) -> Value {
        Value::Offset(self.0.create_vector(items).as_union_value())
    }

    /// A byte vector that starts at a multiple of 16 from the buffer's end.
    pub fn aligned_bytes(&mut self, bytes: &[u8]) -> Value {
        while !(self.0.unfinished_data().len() + bytes.len()).is_multiple_of(ALIGNMENT) {
            self.0.push(0u8);
        }
        self.vector(bytes)
    }

    /// The finished buffer. Its length is a multiple of 16, so `aligned_bytes` are aligned from its
    /// start too.
    pub fn finish(mut self, root: Offset, identifier: &str) -> Vec<u8> {
        // The root offset and the identifier follow.
        while !(self.0.unfinished_data().len() + 8).is_multiple_of(ALIGNMENT) {
            self.0.push(0u8);
        }
        self.0.finish(root, Some(identifier));
        let (mut bytes, start) = self.0.collapse();
        bytes.drain(..start);
        bytes
    }
}

pub const ALIGNMENT: usize = 16;
