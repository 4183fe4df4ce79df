//! Reads a `.tflite` file. Every index in the result is in range.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::builtin::{CUSTOM, name_of_code};
use super::{
    Builtin, Endpoint, Field, Metadata, Model, Operator, Options, Quantization, Tensor, Type,
};
use crate::formats::flatbuffer::{Table, read_root};

const MOST_ENDPOINTS: usize = 4096;
/// Google's converter joins the names of fused ops, which gives a few thousand bytes at most.
const LONGEST_NAME: usize = 1 << 16;

type Buffers = [Option<Arc<[u8]>>];

impl Model {
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        ensure!(
            bytes.get(4..8) == Some(b"TFL3"),
            "it is not a .tflite file: bytes 4 to 8 are not `TFL3`"
        );
        read_root(bytes, |root| read_model(root, bytes))
            .map_err(|error| anyhow::anyhow!("{}", format!("{error:#}").trim_end()))
            .context("the file is truncated or damaged")
    }
}

fn read_model(root: Table, file: &[u8]) -> Result<Model> {
    let version: u32 = root.scalar(0)?;
    ensure!(version == 3, "its schema version is {version}, not 3");
    let mut model = Model::default();
    let kinds = root.each(1, |code| read_kind(code, &mut model.other_ops))?;
    let buffers = root.each(4, read_buffer)?;
    let signature = root.first(7).ok();
    let mut graphs = root.each(2, |graph| read_graph(graph, &kinds, &buffers))?;
    let mut main = std::mem::take(graphs.first_mut().context("it has no graph")?);
    for (field, endpoints) in [&mut main.inputs, &mut main.outputs]
        .into_iter()
        .enumerate()
    {
        let entry = |entry: Table| Ok((entry.scalar::<u32>(1)? as usize, entry.text(0)?));
        let names = signature.map(|it| it.each(field, entry)).transpose()?;
        let mut names: HashMap<_, _> = names.into_iter().flatten().collect();
        for endpoint in endpoints {
            endpoint.name = names
                .remove(&endpoint.tensor)
                .unwrap_or(std::mem::take(&mut endpoint.name));
        }
    }
    (model.tensors, model.inputs, model.outputs) = (main.tensors, main.inputs, main.outputs);
    for mut operator in main.operators {
        if operator.kind == Builtin::While {
            // Each subgraph serves once, so that a small file cannot grow large here.
            let [condition, body] = [Field::Condition, Field::Body].map(|field| {
                let graph = graphs.get_mut(operator.options.get(field) as usize);
                graph.map(std::mem::take).unwrap_or_default()
            });
            if model.add_loop(&operator, &condition, &body) {
                continue;
            }
            operator.kind = Builtin::Other(model.other_ops.len());
            model
                .other_ops
                .push("WHILE (other than a plain count)".to_owned());
        }
        model.operators.push(operator);
    }

    let entries = root.each(6, |entry| {
        let buffer = buffers.get(entry.scalar::<u32>(1)? as usize);
        Ok((entry.text(0)?, buffer.cloned().flatten()))
    })?;
    let entry = |name: &str| entries.iter().find(|entry| entry.0 == name)?.1.as_deref();
    model.metadata = Metadata::read(entry, file)?;
    Ok(model)
}

fn read_graph(graph: Table, kinds: &[Builtin], buffers: &Buffers) -> Result<Model> {
    let tensors = graph.each(0, |tensor| read_tensor(tensor, buffers))?;
    let endpoints = |field| {
        let indices = graph.vector::<i32>(field)?;
        ensure!(
            indices.len() <= MOST_ENDPOINTS,
            "it lists {} inputs or outputs; the limit is {MOST_ENDPOINTS}",
            indices.len()
        );
        let endpoint = |index| {
            let tensor = checked_index(index, tensors.len())?;
            let name = tensors[tensor].name.clone();
            Ok(Endpoint { name, tensor })
        };
        indices.into_iter().map(endpoint).collect::<Result<_>>()
    };
    Ok(Model {
        operators: graph.each(3, |operator| read_operator(operator, kinds, tensors.len()))?,
        inputs: endpoints(1)?,
        outputs: endpoints(2)?,
        tensors,
        ..Model::default()
    })
}

fn checked_index(index: i32, count: usize) -> Result<usize> {
    let checked = usize::try_from(index).ok().filter(|&index| index < count);
    checked.with_context(|| format!("it refers to tensor {index} of {count}"))
}

fn read_kind(table: Table, other_ops: &mut Vec<String>) -> Result<Builtin> {
    // Old files set only the one-byte field.
    let code = table.scalar::<i32>(3)?.max(table.scalar::<i8>(0)?.into());
    if let Some(kind) = Builtin::from_code(code) {
        return Ok(kind);
    }
    other_ops.push(match name_of_code(code) {
        _ if code == CUSTOM => format!("{} (custom)", table.text(1)?.escape_debug()),
        Some(name) => name.to_owned(),
        None => format!("builtin op {code}"),
    });
    Ok(Builtin::Other(other_ops.len() - 1))
}

fn read_buffer(table: Table) -> Result<Option<Arc<[u8]>>> {
    let bytes = match table.scalar::<u64>(1)? {
        0 | 1 => table.bytes(0)?,
        offset => table.bytes_at(offset, table.scalar(2)?)?,
    };
    Ok((!bytes.is_empty()).then(|| bytes.into()))
}

fn read_tensor(table: Table, buffers: &Buffers) -> Result<Tensor> {
    let name = table.text(3)?;
    ensure!(name.len() <= LONGEST_NAME, "a tensor's name is too long");
    let shape = table.vector::<i32>(0)?.into_iter().map(usize::try_from);
    let shape = shape.collect::<Result<_, _>>();
    let signature = table.vector::<i32>(7)?;
    let data = buffers.get(table.scalar::<u32>(2)? as usize);
    let tensor = Tensor {
        kind: Type(table.scalar(1)?),
        shape: shape.with_context(|| format!("the tensor `{name}` has a negative size"))?,
        free_axes: (0..signature.len())
            .filter(|&axis| signature[axis] < 0)
            .collect(),
        quantization: table.table(4)?.map_or(Ok(None), read_quantization)?,
        data: data
            .with_context(|| format!("the tensor `{name}` has no buffer"))?
            .clone(),
        name,
    };
    ensure!(
        tensor.size() <= Tensor::MOST_VALUES,
        "the tensor `{}` has the impossible shape {:?}",
        tensor.name,
        tensor.shape
    );
    Ok(tensor)
}

fn read_quantization(table: Table) -> Result<Option<Quantization>> {
    let scales = table.vector::<f32>(2)?;
    if scales.is_empty() {
        return Ok(None);
    }
    ensure!(
        scales
            .iter()
            .all(|scale| scale.is_finite() && *scale >= 0.0),
        "a quantization scale is negative or not finite"
    );
    // One zero point may stand for all channels.
    let mut zero_points = table.vector::<i64>(3)?;
    zero_points.resize(scales.len(), zero_points.first().copied().unwrap_or(0));
    Ok(Some(Quantization {
        scales,
        zero_points,
        axis: table.scalar::<u32>(6)? as usize,
    }))
}

fn read_operator(table: Table, kinds: &[Builtin], tensors: usize) -> Result<Operator> {
    let kind = kinds.get(table.scalar::<u32>(0)? as usize);
    let kind = *kind.context("an operator has no op code")?;
    let input = |index| (index != -1).then(|| checked_index(index, tensors));
    let inputs = table.vector::<i32>(1)?.into_iter();
    let outputs = table.vector::<i32>(2)?.into_iter();

    let mut options = Options::default();
    if let (Some((union, fields)), Some(values)) = (kind.option_table(), table.table(4)?) {
        let name = kind.name();
        ensure!(
            table.scalar::<u8>(3)? == union,
            "a {name} has the options of another op"
        );
        for (id, &field) in fields.iter().enumerate().filter(|&(id, _)| values.has(id)) {
            let value = match field.is_byte() {
                true => values.scalar::<u8>(id)?.into(),
                false => values.scalar(id)?,
            };
            options.set(field, value);
        }
    }
    Ok(Operator {
        kind,
        inputs: inputs
            .map(|index| input(index).transpose())
            .collect::<Result<_>>()?,
        outputs: outputs
            .map(|index| checked_index(index, tensors))
            .collect::<Result<_>>()?,
        options,
        layer: String::new(),
    })
}
