//! The names and layouts that PyTorch's modules give their tensors.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::archive::Archive;
use super::floats::check_finite;
use crate::weights::{Role, Values, WeightSpec};

/// The submodules that hold the query, key, value and output projections, in the usual libraries.
const PROJECTIONS: [[&str; 4]; 6] = [
    ["q_proj", "k_proj", "v_proj", "out_proj"],
    ["self.query", "self.key", "self.value", "output.dense"],
    [
        "attention.query",
        "attention.key",
        "attention.value",
        "o_proj",
    ],
    ["query", "key", "value", "proj"],
    ["q_lin", "k_lin", "v_lin", "out_lin"],
    ["q", "k", "v", "o"],
];

/// The file of a PEFT adapter's folder, and what its tensors' names start with.
pub const PEFT_WEIGHTS: &str = "adapter_model.safetensors";
pub const PEFT_ROOT: &str = "base_model.model.";

/// The folder of a PEFT adapter, if `adapter` is that or its file.
pub fn peft_folder(adapter: &Path) -> Option<&Path> {
    match adapter.ends_with(PEFT_WEIGHTS) {
        true => adapter.parent(),
        false => adapter.is_dir().then_some(adapter),
    }
}

/// Some files' tensors, found without regard to letter case, which layer names do not keep.
pub struct Modules<'a> {
    /// By the name without `root`, in lower case.
    names: HashMap<String, (String, &'a Archive<'a>)>,
    root: &'a str,
}

/// Where a file holds a weight.
pub struct Source {
    pub tensor: String,
    /// A second bias, for a layer that has one where PyTorch has two.
    pub addend: Option<String>,
    /// The shape of the part that is read.
    pub shape: Vec<usize>,
    pub expected: Layout,
    /// The table's length, if only its first rows are read.
    pub cut_from: Option<usize>,
    first_element: usize,
}

/// How PyTorch arranges a weight.
pub struct Layout {
    /// A reshape of the weight, whose axis `axes[i]` is the file's axis `i`.
    pub view: Vec<usize>,
    pub axes: Vec<usize>,
    /// The shape that the file must have, but for axes of size 1.
    pub shape: Vec<usize>,
}

struct Candidate {
    name: String,
    /// Which third, of a tensor that packs query, key and value.
    third: Option<usize>,
}

fn whole(name: String) -> Candidate {
    Candidate { name, third: None }
}

impl<'a> Modules<'a> {
    /// `root` is as `Pretrained` has it.
    pub fn new(archives: impl IntoIterator<Item = &'a Archive<'a>>, root: &'a str) -> Self {
        let mut modules = Self {
            names: HashMap::new(),
            root,
        };
        for archive in archives {
            for name in archive.names() {
                modules
                    .names
                    .insert(modules.without_root(&name).to_lowercase(), (name, archive));
            }
        }
        modules
    }

    pub fn without_root<'n>(&self, name: &'n str) -> &'n str {
        let name = name.strip_prefix(PEFT_ROOT).unwrap_or(name);
        name.strip_prefix(self.root).unwrap_or(name)
    }

    fn entry(&self, name: &str) -> Option<&(String, &'a Archive<'a>)> {
        self.names.get(&self.without_root(name).to_lowercase())
    }

    pub fn archive_of(&self, tensor: &str) -> Result<&'a Archive<'a>> {
        Ok(self
            .entry(tensor)
            .with_context(|| format!("there is no tensor `{tensor}`"))?
            .1)
    }

    /// Sorted.
    pub fn names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.names.values().map(|(name, _)| name.clone()));
        names.sort();
        names
    }

    pub fn find(&self, spec: &WeightSpec) -> Option<Source> {
        let spelt = |name: &str| Some(self.entry(name)?.0.clone());
        let found = |candidate: Candidate| Some((spelt(&candidate.name)?, candidate.third));
        let (tensor, third) = candidates(spec).into_iter().find_map(found)?;
        let mut shape = self.entry(&tensor)?.1.info(&tensor)?.shape.clone();
        let expected = layout(spec, &shape);
        let (mut first_element, mut cut_from) = (0, None);
        if let Some(third) = third
            && shape.first().is_some_and(|rows| rows % 3 == 0)
        {
            shape[0] /= 3;
            first_element = third * spec.size();
        }
        // A `weight` layer stands for an `nn.Embedding` that is read at the positions 0, 1, 2...
        if let [rows, width] = shape[..]
            && spec.pretrained.layer_type == "weight"
            && tensor.ends_with(".weight")
            && expected.shape.last() == Some(&width)
            && rows * width > spec.size()
        {
            shape[0] = spec.size() / width;
            cut_from = Some(rows);
        }
        let integrated = spec.name.ends_with("bias_h");
        let addend = integrated
            .then(|| spelt(&tensor.replace("bias_ih", "bias_hh")))
            .flatten();
        Some(Source {
            tensor,
            addend,
            shape,
            expected,
            cut_from,
            first_element,
        })
    }

    /// The caller has checked the shape.
    pub fn read_values(&self, spec: &WeightSpec, source: &Source) -> Result<Values> {
        let Layout { view, axes, .. } = &source.expected;
        let archive = self.archive_of(&source.tensor)?;
        let floats = archive.floats(&source.tensor, source.first_element, axes)?;
        let is_gru = matches!(&*spec.pretrained.layer_type, "gru" | "grucell");
        if !is_gru && source.addend.is_none() && spec.pretrained.layer_type != "conv2dtranspose" {
            return floats.read_values(spec);
        }
        let mut values = floats.read(view)?;
        if let Some(addend) = &source.addend {
            ensure!(
                !is_gru,
                "a PyTorch GRU's two biases cannot be added up; set `integrate_bias = false`"
            );
            let archive = self.archive_of(addend)?;
            archive.seek_to(addend, values.len() * floats.element.bytes())?;
            let addend = archive.floats(addend, 0, axes)?.read(view)?;
            values
                .iter_mut()
                .zip(addend)
                .for_each(|(value, addend)| *value += addend);
        }
        if is_gru {
            // PyTorch's gates are r, z, n; ours are z, r, n.
            let [_, width] = spec.matrix_shape();
            for row in values.chunks_mut(width) {
                row[..width / 3 * 2].rotate_left(width / 3);
            }
        }
        check_finite(&values)?;
        Ok(Values::from_floats(spec, values))
    }
}

/// The name that a weight most likely has.
pub fn usual_name(spec: &WeightSpec) -> Option<String> {
    candidates(spec)
        .into_iter()
        .next()
        .map(|candidate| candidate.name)
}

pub fn layout(spec: &WeightSpec, found: &[usize]) -> Layout {
    let (_, name) = spec.name_parts();
    let mut layout = Layout {
        view: spec.shape.clone(),
        axes: spec.file.axes.clone(),
        shape: spec.file.shape.clone(),
    };
    if let [height, width, filters, channels] = spec.shape[..]
        && spec.pretrained.layer_type == "conv2dtranspose"
    {
        // Ours has every filter and one group's channels; PyTorch's has the reverse.
        let groups = found.first().map(|all| all / channels);
        let groups = groups
            .filter(|&groups| filters.is_multiple_of(groups))
            .unwrap_or(1);
        layout.view = vec![height * width, groups, filters / groups, channels];
        layout.axes = vec![1, 3, 2, 0];
        layout.shape = vec![groups * channels, filters / groups, height, width];
    } else if spec.role == Role::Adapter
        || spec.pretrained.layer_type != "weight"
            && name.contains("weight")
            && spec.shape.len() > 1
            && !spec.pretrained.inputs_first
    {
        // A matrix has a row for each output.
        let [inputs, outputs] = spec.matrix_shape();
        layout.axes.rotate_right(1);
        layout.shape = vec![outputs, inputs];
    }
    layout
}

fn candidates(spec: &WeightSpec) -> Vec<Candidate> {
    let (layer, name) = spec.name_parts();
    let Some((stem, side)) = name
        .split_once("lora")
        .filter(|_| spec.role == Role::Adapter)
    else {
        return candidates_of(spec, layer, name);
    };
    // PEFT keeps a pair within the module of the matrix that it adapts.
    let beside = |base: Candidate| {
        let module = base
            .name
            .strip_suffix(".weight")
            .filter(|_| base.third.is_none())?;
        Some(whole(format!("{module}.lora_{side}.weight")))
    };
    candidates_of(spec, layer, &format!("{stem}weight"))
        .into_iter()
        .filter_map(beside)
        .collect()
}

fn candidates_of(spec: &WeightSpec, layer: &str, name: &str) -> Vec<Candidate> {
    let module = spec
        .pretrained
        .prefix
        .clone()
        .unwrap_or_else(|| layer.replace('/', "."));
    let members = |names: &[&str]| {
        names
            .iter()
            .map(|name| whole(format!("{module}.{name}")))
            .collect()
    };
    match (&*spec.pretrained.layer_type, name) {
        ("gated_mlp", _) => members(&[&name.replace('_', "_proj.")]),
        ("weight" | "position_embedding", _) => [
            format!("{module}.weight"),
            format!("{module}.{name}"),
            module,
        ]
        .map(whole)
        .into(),
        ("multi_head_attention", _) => attention_candidates(&module, name),
        ("rnn" | "lstm" | "gru" | "rnncell" | "lstmcell" | "grucell" | "zoneout_lstmcell", _) => {
            recurrent_candidates(&module, name)
        }
        (_, "filter" | "Embedding") => members(&["weight"]),
        (_, "gamma") => members(&["weight", "gamma"]),
        (_, "beta") => members(&["bias", "beta"]),
        (_, "moving_mean") => members(&["running_mean"]),
        (_, "moving_variance") => members(&["running_var"]),
        _ => members(&[name]),
    }
}

/// `module` may instead list the four projections: `block.attention.wq, wk, wv, wo`.
fn attention_candidates(module: &str, name: &str) -> Vec<Candidate> {
    let Some((input, member @ ("weight" | "bias"))) = name.split_once("fc_") else {
        return Vec::new();
    };
    let index = ["query_", "key_", "value_"]
        .iter()
        .position(|name| *name == input)
        .unwrap_or(3);
    let listed: Vec<_> = module.split(',').map(str::trim).collect();
    if listed.len() == 4 {
        let parent = &listed[0][..listed[0].rfind('.').map_or(0, |dot| dot + 1)];
        let path = format!("{}.{member}", listed[index]);
        return vec![whole(path.clone()), whole(format!("{parent}{path}"))];
    }
    let mut candidates = Vec::new();
    if index < 3 {
        for joined in ["in_proj_", "qkv."] {
            candidates.push(Candidate {
                name: format!("{module}.{joined}{member}"),
                third: Some(index),
            });
        }
        candidates.push(whole(format!(
            "{module}.{}_{member}",
            PROJECTIONS[0][index]
        )));
    }
    candidates
        .extend(PROJECTIONS.map(|names| whole(format!("{module}.{}.{member}", names[index]))));
    candidates
}

/// `rnn.l1` is the second layer of the stacked module `rnn`.
fn recurrent_candidates(module: &str, name: &str) -> Vec<Candidate> {
    let (name, direction) = name
        .strip_prefix("reverse_")
        .map_or((name, ""), |name| (name, "_reverse"));
    let name = if name == "bias_h" { "bias_ih" } else { name };
    let stacked = module
        .rsplit_once(".l")
        .filter(|(_, depth)| depth.parse::<u32>().is_ok());
    let stacked = stacked.map(|(stack, depth)| format!("{stack}.{name}_l{depth}{direction}"));
    let plain = [
        format!("{module}.{name}_l0{direction}"),
        format!("{module}.{name}{direction}"),
    ];
    stacked.into_iter().chain(plain).map(whole).collect()
}
