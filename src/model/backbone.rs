//! Turns sections into layers, splicing in the files that `backbone` names.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use super::family::{FAMILY, Family};
use super::load::SPECIAL_SECTIONS;
use super::net::{MOST_LAYERS, Net, Node};
use crate::config::{
    Connection, Entry, FilePath, Properties, Section, Table, Value, keys, read_sections,
};
use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::formats::huggingface::Folder;
use crate::formats::is_network_file;
use crate::layers::{COMMON, LayerType, find_type};

const DEEPEST_NESTING: usize = 32;

keys! { pub BACKBONE:
    /// An INI file whose layers stand here. A key LAYER.KEY changes one of them in this copy.
    backbone: FilePath = Path, required;
    use COMMON.input_layers.property.help("What its first layer reads.");
    use COMMON.input_shape.property.help("Given to its first layer.");
    use COMMON.trainable.property.help("If written, holds for all its layers, like the next two.");
    use COMMON.train_only.property;
    use COMMON.learning_rate_factor.property;
    use COMMON.prefix.property.help("Put, with a dot, before each of its layers' prefix or name.");
}

/// What a family section takes of those.
pub const OF_BLOCKS: Table = BACKBONE.table.split_at(1).1;

keys! { pub UNROLL:
    /// The number of steps. Step t's layers are named SECTION/LAYER/t, and share one set of weights.
    unroll_for: usize = Between(1, 20_000), required;
    /// For each of input_layers, the input of the cell that it feeds. Left out, those of the first
    /// layer.
    start_layers: Vec<Connection> = List(&Connection);
    /// The outputs that later layers can read, as SECTION/LAYER. Left out, the last layer.
    end_layers: Vec<Connection> = List(&Connection);
    /// The inputs that read the step before, from step 1 on.
    recurrent_input: Vec<Connection> = List(&Connection), required;
    /// For each of those, the output that it reads.
    recurrent_output: Vec<Connection> = List(&Connection), required;
    /// Those of end_layers that give every step, joined as concat joins them.
    as_sequence: Vec<Connection> = List(&Connection);
    /// Those of input_layers of which step t reads row t, or the layer SECTION/NAME/t if there is one.
    input_is_sequence: Vec<Connection> = List(&Connection);
    /// No effect.
    dynamic_time_seq: Option<bool> = Bool;
}

/// `sections` are the layer sections of the file at `path`. Also gives the files that they include, and
/// any family that was filled from the pretrained `folder`.
pub fn read_layers(
    path: &Path,
    sections: &[Section],
    folder: Option<&Folder>,
    errors: &mut Diagnostics,
) -> (Net, Vec<PathBuf>, Option<Family>) {
    let mut reader = Reader {
        errors,
        open_files: vec![identity(path)],
        files: HashMap::new(),
        layers_read: 0,
        clashes: 0,
        folder,
        family: None,
    };
    let net = reader.net_of(sections);
    let of_family = reader.family.as_ref().and_then(|it| it.file.clone());
    (
        net,
        reader.files.into_keys().chain(of_family).collect(),
        reader.family,
    )
}

fn identity(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

struct Reader<'a> {
    errors: &'a mut Diagnostics,
    open_files: Vec<PathBuf>,
    files: HashMap<PathBuf, Rc<Vec<Section>>>,
    layers_read: usize,
    /// NNTrainer ends a clashing name with this model-wide count.
    clashes: usize,
    folder: Option<&'a Folder>,
    family: Option<Family>,
}

impl Reader<'_> {
    fn net_of(&mut self, sections: &[Section]) -> Net {
        let mut net = Net::default();
        let mut taken: HashSet<_> = sections
            .iter()
            .map(|section| section.name.clone())
            .collect();
        for section in sections {
            self.layers_read += 1;
            if self.layers_read > MOST_LAYERS {
                if self.layers_read == MOST_LAYERS + 1 {
                    let message =
                        format!("the model has more than {MOST_LAYERS} layers, which is the limit");
                    self.errors.push(Diagnostic::new(&section.span, message));
                }
                net.nodes.push(stand_in(section));
                net.miswired = true;
                break;
            }
            self.errors.check(check_name(section));
            let is_ini = |entry: &Entry| entry.value.to_lowercase().ends_with(".ini");
            let is_block =
                section.get("backbone").is_some_and(is_ini) || section.get("family").is_some();
            let added = match is_block {
                true => self.add_backbone(section, &mut net, &mut taken),
                false => self.layer(section).map(|node| net.nodes.push(node)),
            };
            if added.is_none() {
                let node = stand_in(section);
                let lost_links = section.get("input_layers").is_some() && node.inputs.is_empty();
                net.miswired |= lost_links || is_block || section.get("backbone").is_some();
                net.nodes.push(node);
            }
        }
        let backbones = std::mem::take(&mut net.backbones);
        for link in net.links_mut() {
            if let Some([_, last]) = backbones.get(&link.from.layer) {
                link.from.layer.clone_from(last);
            }
        }
        Net { backbones, ..net }
    }

    fn layer(&mut self, section: &Section) -> Option<Node> {
        let section = self.errors.check(with_external_model(section))?;
        let kind = self.errors.check(layer_type(&section))?;
        let keys = Properties::parse(&section, &kind.tables(), self.errors)?;
        Some(Node::new(&section.name, kind, keys))
    }

    fn add_backbone(
        &mut self,
        section: &Section,
        net: &mut Net,
        taken: &mut HashSet<String>,
    ) -> Option<()> {
        let (changes, own): (Vec<_>, Vec<_>) = section
            .entries
            .iter()
            .cloned()
            .partition(|entry| entry.key.contains('.'));
        let own = Section {
            entries: own,
            ..section.clone()
        };
        let unrolled = UNROLL.table.iter().any(|key| own.get(key.name).is_some());
        let tables: &[Table] = match (unrolled, own.get("family")) {
            (_, Some(_)) => &[FAMILY.table, OF_BLOCKS],
            (true, _) => &[BACKBONE.table, UNROLL.table],
            (false, _) => &[BACKBONE.table],
        };
        let keys = Properties::parse(&own, tables, self.errors)?;
        let inner = self.inner_net(&keys, changes)?;
        net.miswired |= inner.miswired;
        let mut node = Node::new(&section.name, find_type("identity")?, keys);
        if unrolled {
            node.cell = Some(Arc::new(inner));
            net.nodes.push(node);
            return Some(());
        }
        let mut nodes = inner.nodes;
        self.rename_clashes(&mut nodes, &section.name, taken);
        for inner in &mut nodes {
            hand_down(&node, inner);
        }
        self.errors.check(feed_first(&node, nodes.first_mut()?));
        let ends = [nodes.first()?, nodes.last()?].map(|end| end.name().to_owned());
        net.backbones.insert(section.name.clone(), ends);
        net.nodes.extend(nodes);
        Some(())
    }

    fn inner_net(&mut self, keys: &Properties, changes: Vec<Entry>) -> Option<Net> {
        let path: Option<&Path> = keys.try_get(BACKBONE.backbone);
        let mut sections = match path {
            Some(path) => {
                let found = self.sections_of(path);
                self.errors
                    .check(found.map_err(|message| keys.error(BACKBONE.backbone, message)))?
            }
            None if self.family.is_some() => {
                self.errors
                    .push(keys.error(FAMILY.family, "a model takes one family"));
                return None;
            }
            None => {
                let (family, layers) = Family::fill(keys, self.folder, self.errors)?;
                self.family = Some(family);
                Rc::new(layers)
            }
        };
        for change in changes {
            self.errors.check(apply_change(
                Rc::make_mut(&mut sections).as_mut_slice(),
                change,
            ));
        }
        self.open_files.push(path.map(identity).unwrap_or_default());
        let net = self.net_of(&sections);
        self.open_files.pop();
        Some(net)
    }

    fn sections_of(&mut self, path: &Path) -> Result<Rc<Vec<Section>>, String> {
        let (file, shown) = (identity(path), path.display());
        if self.open_files.contains(&file) {
            return Err(format!("the backbone {shown} includes itself"));
        }
        if self.open_files.len() > DEEPEST_NESTING {
            return Err(format!("backbones may nest at most {DEEPEST_NESTING} deep"));
        }
        if !self.files.contains_key(&file) {
            let mut sections =
                read_sections(path.into(), self.errors).map_err(|error| format!("{error:#}"))?;
            sections.retain(|section| !SPECIAL_SECTIONS.contains(&&*section.name));
            self.files.insert(file.clone(), Rc::new(sections));
        }
        let sections = self.files[&file].clone();
        if sections.is_empty() {
            Err(format!("the backbone {shown} has no layers"))
        } else {
            Ok(sections)
        }
    }

    /// Makes a copy's names unique, keeping its connections inside it.
    fn rename_clashes(&mut self, nodes: &mut [Node], section: &str, taken: &mut HashSet<String>) {
        // The section's name stands for the last layer, so that one may have it.
        let shares_name = nodes.last().is_some_and(|last| last.name() == section);
        let clashing: Vec<_> = (nodes.iter())
            .map(|node| node.name().to_owned())
            .filter(|name| !(taken.insert(name.clone()) || shares_name && name == section))
            .collect();
        let mut renamed = HashMap::new();
        for name in clashing {
            let fresh = loop {
                let candidate = format!("{name}{}", self.clashes);
                self.clashes += 1;
                if taken.insert(candidate.clone()) {
                    break candidate;
                }
            };
            renamed.insert(name, fresh);
        }
        let loops: HashSet<_> = nodes
            .iter()
            .filter(|node| node.cell.is_some())
            .map(|node| node.name().to_owned())
            .collect();
        let rename = |name: &mut String| {
            // The layers of an unrolled cell are named after its section.
            let scope = name
                .split_once('/')
                .map(|(scope, _)| scope)
                .filter(|scope| loops.contains(*scope));
            let old = scope.unwrap_or(name);
            if let Some(fresh) = renamed.get(old) {
                name.replace_range(..old.len(), fresh);
            }
        };
        for node in nodes {
            rename(&mut node.layer.name);
            node.layer.shared_from.iter_mut().for_each(rename);
            node.inputs
                .iter_mut()
                .for_each(|link| rename(&mut link.from.layer));
        }
    }
}

fn check_name(section: &Section) -> Result<(), Diagnostic> {
    let name = &section.name;
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    if name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed) {
        return Ok(());
    }
    let error = Diagnostic::new(&section.span, format!("`{name}` cannot name a layer"));
    Err(error.help("a name starts with a letter or digit, and may also hold - _ . /"))
}

fn layer_type(section: &Section) -> Result<&'static LayerType, Diagnostic> {
    let Some(entry) = section.get("type") else {
        let error = Diagnostic::new(
            &section.span,
            format!("[{}] has neither a `type` nor a `backbone`", section.name),
        );
        let keys = section.entries.iter().map(|entry| entry.key.as_str());
        return Err(match crate::diagnostic::did_you_mean("type", keys) {
            Some(typo) => error.help(format!("it has `{typo}`; did you mean `type`?")),
            None => error.suggest(&section.name, SPECIAL_SECTIONS),
        });
    };
    find_type(&entry.value).ok_or_else(|| {
        let error = Diagnostic::new(
            &entry.value_span,
            format!("there is no layer type `{}`", entry.value),
        );
        let error = match &*entry.value.to_lowercase() {
            "time_dist" => error.help("write `distribute = true` on the layer to repeat"),
            "cross" => {
                error.help("write `loss = cross` in [Model], or use cross_softmax or cross_sigmoid")
            }
            name => error.suggest(name, LayerType::all().map(|kind| kind.name)),
        };
        match crate::diagnostic::did_you_mean(&section.name, SPECIAL_SECTIONS) {
            Some(special) => error.help(format!(
                "if this is not a layer, did you mean `[{special}]`?"
            )),
            None => error.help(
                "`trainer layers` lists the types; plug-in layers and NNStreamer are not supported",
            ),
        }
    })
}

/// Spells `backbone = x.tflite` or `x.onnx` as the layer that it stands for.
fn with_external_model(section: &Section) -> Result<Section, Diagnostic> {
    let mut section = section.clone();
    let Some(entry) = section.remove("backbone") else {
        return Ok(section);
    };
    let kind = if entry.value.to_lowercase().ends_with(".onnx") {
        "backbone_onnx"
    } else {
        "backbone_tflite"
    };
    if !is_network_file(entry.value.as_ref()) {
        let error = Diagnostic::new(
            &entry.value_span,
            format!("`{}` cannot be a backbone", entry.value),
        );
        return Err(error.help(
            "a backbone is an .ini, a .tflite or an .onnx file; convert any other model to one of those",
        ));
    }
    if let Some(kind) = section
        .get("type")
        .filter(|given| !given.value.eq_ignore_ascii_case(kind))
    {
        return Err(Diagnostic::new(
            &kind.key_span,
            "a section takes a `type` or a `backbone`, not both",
        ));
    }
    section.set_implied("type", kind, &entry.value_span);
    section.set(Entry {
        key: "model_path".to_owned(),
        ..entry
    });
    Ok(section)
}

/// Holds a faulty section's name and connections, so that its neighbours can still be checked.
fn stand_in(section: &Section) -> Node {
    let kind = find_type("identity").expect("a built-in type");
    let keys = Properties::parse_what_is_right(section, &kind.tables());
    Node {
        broken: true,
        ..Node::new(&section.name, kind, keys)
    }
}

/// Applies a backbone section's `LAYER.KEY = value`.
fn apply_change(sections: &mut [Section], change: Entry) -> Result<(), Diagnostic> {
    let is_target = |section: &Section| {
        change
            .key
            .strip_prefix(&section.name)
            .is_some_and(|rest| rest.starts_with('.'))
    };
    let targets = sections
        .iter()
        .enumerate()
        .filter(|(_, section)| is_target(section));
    let Some((index, _)) = targets.max_by_key(|(_, section)| section.name.len()) else {
        let layer = change.key.rsplit_once('.').map_or("", |(layer, _)| layer);
        let error = Diagnostic::new(
            &change.key_span,
            format!("the backbone has no layer `{layer}`"),
        );
        return Err(error.suggest(layer, sections.iter().map(|section| section.name.as_str())));
    };
    let key = change.key[sections[index].name.len() + 1..].to_owned();
    sections[index].set(Entry { key, ..change });
    Ok(())
}

/// Gives one of a backbone's layers the keys that hold for them all.
pub fn hand_down(backbone: &Node, inner: &mut Node) {
    let keys = backbone.keys();
    inner.blocks.push(backbone.name().to_owned());
    inner.blocks.extend_from_slice(&backbone.blocks);
    inner.keys_mut().inherit(
        keys,
        &[
            COMMON.trainable,
            COMMON.train_only,
            COMMON.learning_rate_factor,
        ],
    );
    if let Some(outer) = keys.get(COMMON.prefix) {
        let own = inner
            .keys()
            .get(COMMON.prefix)
            .unwrap_or(&inner.keys().name);
        let joined: Vec<_> = own
            .split(',')
            .map(|module| format!("{outer}.{}", module.trim()))
            .collect();
        inner.keys_mut().set(
            COMMON.prefix,
            Value::Text(joined.join(", ")),
            keys.span_of(COMMON.prefix),
        );
    }
}

fn feed_first(backbone: &Node, first: &mut Node) -> Result<(), Diagnostic> {
    let (given, own) = (backbone.input_shapes(), first.input_shapes());
    if !given.is_empty() && !own.is_empty() && given != own {
        let error = backbone.keys().error(
            COMMON.input_shape,
            "the backbone's first layer has another `input_shape`",
        );
        return Err(error.related(first.keys().span_of(COMMON.input_shape), "here"));
    }
    first
        .keys_mut()
        .inherit(backbone.keys(), &[COMMON.input_shape]);
    if !backbone.inputs.is_empty() {
        first.inputs.clone_from(&backbone.inputs);
    }
    Ok(())
}
