//! The model as one file with every default spelt out.

use std::fmt::Write;
use std::path::{Path, absolute};

use super::Model;
use super::net::Node;
use super::settings::MODEL;
use crate::config::{Properties, Property, Value};

struct Line {
    key: &'static str,
    value: String,
    /// The default of a key that NNTrainer lacks. It is written as a comment, so that NNTrainer
    /// can read the file.
    commented: bool,
    is_default: bool,
}

impl Line {
    fn new(key: &'static str, value: impl Into<String>) -> Self {
        Self {
            key,
            value: value.into(),
            commented: false,
            is_default: false,
        }
    }
}

pub struct SpeltKey {
    pub section: String,
    pub key: String,
    pub value: String,
    /// Whether this is the default of a key that NNTrainer lacks.
    pub is_added_default: bool,
}

impl Model {
    /// Every key, with paths relative to the model's file.
    pub fn spelt_out(&self) -> Vec<SpeltKey> {
        let sections = self.sections(self.path.parent().unwrap_or(Path::new("")));
        let keys = sections.into_iter().flat_map(|(name, lines)| {
            lines.into_iter().map(move |line| SpeltKey {
                section: name.to_lowercase(),
                key: line.key.to_owned(),
                value: line.value,
                is_added_default: line.commented,
            })
        });
        keys.collect()
    }

    /// The text of a model file in `folder` that needs no INI backbone, and takes the same weights.
    pub fn to_ini(&self, folder: &Path, with_defaults: bool) -> String {
        let mut text = String::new();
        for (name, lines) in self.sections(folder) {
            let _ = writeln!(text, "{}[{name}]", if text.is_empty() { "" } else { "\n" });
            for Line {
                key,
                value,
                commented,
                ..
            } in lines
                .into_iter()
                .filter(|line| with_defaults || !line.is_default)
            {
                let _ = writeln!(
                    text,
                    "{}{key} = {}",
                    if commented { "# " } else { "" },
                    quoted(&value)
                );
            }
        }
        text
    }

    fn sections(&self, folder: &Path) -> Vec<(&str, Vec<Line>)> {
        let mut sections = vec![("Model", self.model_lines(folder))];
        let optimizer = self
            .optimizer
            .as_ref()
            .map_or(Vec::new(), |optimizer| optimizer.sections());
        for (&(kind, keys), name) in optimizer.iter().zip(["Optimizer", "LearningRateScheduler"]) {
            let overridden = name == "Optimizer" && optimizer.len() > 1;
            let left_out: &[_] = if overridden {
                &["learning_rate", "warmup_steps"]
            } else {
                &[]
            };
            let mut lines = lines(keys, left_out, folder);
            lines.insert(0, Line::new("type", kind));
            sections.push((name, lines));
        }
        for keys in &self.data {
            let is_default =
                |key: &Property| !keys.is_set(key) && !matches!(key.name, "type" | "buffer_size");
            sections.push((&keys.name, lines_with(keys, &[], folder, is_default)));
        }
        sections.extend(
            self.written
                .nodes
                .iter()
                .map(|node| (node.name(), layer_lines(node, folder))),
        );
        sections
    }

    fn model_lines(&self, folder: &Path) -> Vec<Line> {
        let keys = &self.settings.keys;
        // The patterns have become keys of the layers that they matched.
        let resolved = [
            "input_layers",
            "label_layers",
            "freeze",
            "lora",
            "lora_rank",
            "lora_alpha",
            "pretrained",
            "pretrained_root",
        ];
        let is_added = |key: &Property| {
            keys.is_added_default(key) || !keys.is_set(key) && !MODEL.table.contains(key)
        };
        let mut lines = lines_with(keys, &resolved, folder, is_added);
        if let Some(base) = &self.base {
            let is_cached = !base.folder.path.ends_with(&base.folder.name);
            let path = spell(&Value::Path(base.folder.path.clone()), folder);
            lines.push(Line::new(
                "pretrained",
                if is_cached { &base.folder.name } else { &path },
            ));
            lines.extend(
                base.weights
                    .root
                    .strip_suffix('.')
                    .map(|root| Line::new("pretrained_root", root)),
            );
        }
        let inputs: Vec<_> = self.inputs.iter().map(|port| port.name.clone()).collect();
        for (key, names) in [
            ("input_layers", &inputs),
            ("label_layers", &self.net.labels),
        ] {
            if names.len() > 1 {
                lines.push(Line::new(key, names.join(", ")));
            }
        }
        lines
    }
}

fn layer_lines(node: &Node, folder: &Path) -> Vec<Line> {
    let mut all = vec![Line::new("type", node.kind())];
    if !node.inputs.is_empty() {
        let inputs: Vec<_> = node
            .inputs
            .iter()
            .map(|link| link.from.to_string())
            .collect();
        all.push(Line::new("input_layers", inputs.join(", ")));
    }
    all.extend(
        node.layer
            .shared_from
            .as_ref()
            .map(|owner| Line::new("shared_from", owner)),
    );
    all.extend(lines(
        node.keys(),
        &["type", "name", "input_layers", "shared_from"],
        folder,
    ));
    all
}

fn lines(keys: &Properties, left_out: &[&str], folder: &Path) -> Vec<Line> {
    lines_with(keys, left_out, folder, |key| keys.is_added_default(key))
}

fn lines_with(
    keys: &Properties,
    left_out: &[&str],
    folder: &Path,
    is_commented: impl Fn(&Property) -> bool,
) -> Vec<Line> {
    let line = |(key, value): (&Property, _)| Line {
        key: key.name,
        value: spell(value, folder),
        commented: is_commented(key),
        is_default: !keys.is_set(key),
    };
    keys.iter()
        .filter(|(key, _)| !left_out.contains(&key.name))
        .map(line)
        .collect()
}

fn spell(value: &Value, folder: &Path) -> String {
    match value {
        Value::Path(path) => {
            let full = |path: &Path| {
                absolute(Path::new(".").join(path)).unwrap_or_else(|_| path.to_owned())
            };
            let path = full(path);
            let shown = path.strip_prefix(full(folder)).unwrap_or(&path);
            if shown == Path::new("") {
                ".".to_owned()
            } else {
                shown.display().to_string()
            }
        }
        Value::List(items) => {
            Vec::from_iter(items.iter().map(|item| spell(item, folder))).join(", ")
        }
        other => other.to_string(),
    }
}

fn quoted(value: &str) -> String {
    let plain = value.trim() == value
        && !value.contains(['#', ';', '|', '"', '\''])
        && !value.ends_with('\\');
    match (plain, value.contains('"')) {
        (true, _) => value.to_owned(),
        (false, false) => format!("\"{value}\""),
        (false, true) => format!("'{value}'"),
    }
}
