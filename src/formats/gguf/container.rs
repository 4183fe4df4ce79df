//! A file's settings and tensors, written and read a tensor at a time.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use gguf_rs_lib::format::{
    GGUF_DEFAULT_ALIGNMENT as ALIGNMENT, GGUFHeader, GGUFValueType, Metadata, MetadataArray,
    MetadataValue, TensorInfo,
};
use gguf_rs_lib::reader::open_gguf_file;

use super::{Setting, Tensor};

fn value_of(setting: &Setting) -> Result<MetadataValue> {
    Ok(match setting {
        Setting::Whole(number) => MetadataValue::U32(*number),
        Setting::Signed(number) => MetadataValue::I32(*number),
        Setting::Number(number) => MetadataValue::F32(*number),
        Setting::Flag(flag) => MetadataValue::Bool(*flag),
        Setting::Text(text) => MetadataValue::String(text.clone()),
        Setting::List(items) => {
            let items = items.iter().map(value_of).collect::<Result<Vec<_>>>()?;
            let kind = items
                .first()
                .map_or(GGUFValueType::String, MetadataValue::value_type);
            MetadataValue::Array(Box::new(MetadataArray::new(kind, items)?))
        }
    })
}

/// `values` gives those of the tensor with that index.
pub fn write(
    out: &mut dyn Write,
    settings: &[(String, Setting)],
    tensors: &[Tensor],
    values: impl Fn(usize) -> Result<Vec<f32>>,
) -> Result<()> {
    let (mut metadata, mut head, mut offset) = (Metadata::new(), Vec::new(), 0);
    for (key, setting) in settings {
        metadata.insert(key.clone(), value_of(setting)?);
    }
    GGUFHeader::new(tensors.len() as u64, metadata.len() as u64).write_to(&mut head)?;
    metadata.write_to(&mut head)?;
    for Tensor {
        name,
        shape,
        encoding,
    } in tensors
    {
        let sizes = shape.iter().rev().map(|&size| size as u64).collect();
        TensorInfo::new(name.clone(), sizes, *encoding as u32, offset).write_to(&mut head)?;
        offset += encoding
            .bytes(shape.iter().product())
            .next_multiple_of(ALIGNMENT) as u64;
    }
    let mut write_aligned = |mut bytes: Vec<u8>| {
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        anyhow::Ok(out.write_all(&bytes)?)
    };
    write_aligned(head)?;
    tensors
        .iter()
        .enumerate()
        .try_for_each(|(index, tensor)| write_aligned(tensor.encoding.encode(&values(index)?)))
}

/// Gives `visit` the index and the values of each of these tensors.
pub fn read_back(
    path: &Path,
    tensors: &[Tensor],
    mut visit: impl FnMut(usize, Vec<f32>) -> Result<()>,
) -> Result<()> {
    let mut file = open_gguf_file(path)?;
    for (index, Tensor { name, encoding, .. }) in tensors.iter().enumerate() {
        let data = file
            .load_tensor_data(name)?
            .with_context(|| format!("it lacks `{name}`"))?;
        file.unload_all_tensor_data();
        visit(index, encoding.decode(data.as_slice()))?;
    }
    Ok(())
}
