//! The list of layers that the passes rewrite.

use std::collections::HashMap;
use std::sync::Arc;

use crate::config::{Connection, Key, Properties, Section};
use crate::diagnostic::{Diagnostic, Diagnostics, Span};
use crate::layers::{COMMON, Layer, LayerType, Shape, find_type};

/// Counted after backbones are spliced and cells unrolled.
pub const MOST_LAYERS: usize = 100_000;

/// One output of a layer, as another layer or a key names it.
#[derive(Clone)]
pub struct Link {
    pub from: Connection,
    pub span: Span,
}

impl Link {
    pub fn new(layer: &str, index: usize, span: &Span) -> Self {
        let from = Connection {
            layer: layer.to_owned(),
            index,
        };
        Self {
            from,
            span: span.clone(),
        }
    }

    /// The connections that `key` lists.
    pub fn listed(keys: &Properties, key: &Key<Vec<Connection>>) -> Vec<Self> {
        let list = keys.span_of(key);
        let mut start = 0;
        let link = |(from, text): (Connection, Option<&str>)| {
            let text = text.unwrap_or_default();
            let item = list.slice(start..start + text.len()).find(text.trim());
            start = (start + text.len() + 1).min(list.text().len());
            Self { from, span: item }
        };
        let texts = list
            .text()
            .split(',')
            .map(Some)
            .chain(std::iter::repeat(None));
        keys.get(key).into_iter().zip(texts).map(link).collect()
    }
}

#[derive(Clone)]
pub struct Node {
    pub layer: Layer,
    pub inputs: Vec<Link>,
    /// For a layer that a pass added, the layer of the file that it came from.
    pub origin: Option<String>,
    /// The backbone sections that it lies in.
    pub blocks: Vec<String>,
    /// For a section with `unroll_for`, the layers to unroll.
    pub cell: Option<Arc<Net>>,
    /// The height that its input must have, where it supplies a row per unrolled step.
    pub steps: Option<usize>,
    pub turn: Option<Turn>,
    /// Its mistake has been reported, so neither it nor its readers are checked further.
    pub broken: bool,
}

/// Which copy of which layer of an unrolled cell it is.
#[derive(Clone)]
pub struct Turn {
    /// Where in the list the cell's first copy was put.
    pub section: usize,
    pub member: usize,
    pub step: usize,
    pub steps: usize,
}

impl Node {
    pub fn new(name: &str, kind: &'static LayerType, keys: Properties) -> Self {
        Self {
            inputs: Link::listed(&keys, COMMON.input_layers),
            layer: Layer {
                name: name.to_owned(),
                kind,
                shared_from: keys.get(COMMON.shared_from).map(str::to_lowercase),
                keys: Arc::new(keys),
                outputs_read: 0,
            },
            origin: None,
            blocks: Vec::new(),
            cell: None,
            steps: None,
            turn: None,
            broken: false,
        }
    }

    /// A layer that the user did not write. Errors about it point at `cause`.
    pub fn implied(
        name: &str,
        kind: &str,
        keys: &[(&str, &str)],
        inputs: Vec<Link>,
        cause: &Span,
    ) -> Self {
        let kind = find_type(kind).expect("passes add only known types");
        let mut section = Section::new(name, cause.clone());
        for (key, value) in keys {
            section.set_implied(key, value, cause);
        }
        let keys = Properties::parse(&section, &kind.tables(), &mut Diagnostics::default());
        Self {
            inputs,
            ..Self::new(name, kind, keys.expect("passes set only valid keys"))
        }
    }

    pub fn name(&self) -> &str {
        &self.layer.name
    }

    /// The name that the user knows it by.
    pub fn written_name(&self) -> &str {
        self.origin.as_deref().unwrap_or(self.name())
    }

    pub fn kind(&self) -> &'static str {
        if self.cell.is_some() {
            "backbone"
        } else {
            self.layer.kind.name
        }
    }

    pub fn keys(&self) -> &Properties {
        &self.layer.keys
    }

    pub fn keys_mut(&mut self) -> &mut Properties {
        Arc::make_mut(&mut self.layer.keys)
    }

    pub fn span(&self) -> &Span {
        &self.keys().span
    }

    pub fn input_shapes(&self) -> Vec<Shape> {
        self.keys().get(COMMON.input_shape)
    }

    pub fn is_model_input(&self) -> bool {
        self.inputs.is_empty() && !self.input_shapes().is_empty()
    }
}

#[derive(Clone, Default)]
pub struct Net {
    pub nodes: Vec<Node>,
    /// The first and last layer of each backbone section of the top file.
    pub backbones: HashMap<String, [String; 2]>,
    /// Some connections are unknown, so a layer may seem to have no reader, or not to exist.
    pub miswired: bool,
    /// The layers that end the graph, in the file's order; known from the loss pass on.
    pub outputs: Vec<String>,
    /// The layers that take the samples and the labels, in order; known after sorting.
    pub inputs: Vec<String>,
    pub labels: Vec<String>,
}

impl Net {
    pub fn positions(&self) -> HashMap<&str, usize> {
        self.nodes.iter().map(Node::name).zip(0..).collect()
    }

    /// For each node, the nodes that read it, in list order and once per link.
    pub fn readers(&self) -> Vec<Vec<usize>> {
        let positions = self.positions();
        let mut readers = vec![Vec::new(); self.nodes.len()];
        for (reader, node) in self.nodes.iter().enumerate() {
            for link in &node.inputs {
                if let Some(&source) = positions.get(&*link.from.layer) {
                    readers[source].push(reader);
                }
            }
        }
        readers
    }

    pub fn links_mut(&mut self) -> impl Iterator<Item = &mut Link> {
        self.nodes.iter_mut().flat_map(|node| &mut node.inputs)
    }

    /// The layer that takes what is fed to `name`.
    pub fn first_of<'a>(&'a self, name: &'a str) -> &'a str {
        self.backbones.get(name).map_or(name, |[first, _]| first)
    }

    /// The layer that gives what is read from `name`.
    pub fn last_of<'a>(&'a self, name: &'a str) -> &'a str {
        self.backbones.get(name).map_or(name, |[_, last]| last)
    }

    pub fn no_such_layer(&self, name: &str, span: &Span) -> Diagnostic {
        let names = self
            .nodes
            .iter()
            .map(Node::name)
            .chain(self.backbones.keys().map(String::as_str));
        Diagnostic::new(span, format!("there is no layer `{name}`")).suggest(name, names)
    }
}
