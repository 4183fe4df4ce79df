//! The files that a model runs as layers. It is lowered many times, and each is read once.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;

use super::{Imported, Network};
use crate::diagnostic::Input;
use crate::ir::{Constant, Graph, Op};

pub struct Backbone {
    pub file: Network,
    pub digest: String,
    /// By the arguments of the import.
    imports: Mutex<HashMap<String, Arc<Imported>>>,
}

impl Backbone {
    /// As `Network::import`, but only once.
    pub fn import(
        &self,
        shapes: &[Vec<usize>],
        tensors: &[&str],
        learns: bool,
    ) -> Result<Arc<Imported>> {
        let mut imports = self.imports.lock().unwrap_or_else(PoisonError::into_inner);
        let key = format!("{:?}", (shapes, tensors, learns));
        if !imports.contains_key(&key) {
            imports.insert(
                key.clone(),
                self.file.import(shapes, tensors, learns)?.into(),
            );
        }
        Ok(imports[&key].clone())
    }
}

#[derive(Default)]
pub struct Backbones {
    files: Mutex<HashMap<PathBuf, Arc<Backbone>>>,
    constants: Mutex<HashSet<Constant>>,
}

impl Backbones {
    /// Whatever was first read under this path stays.
    pub fn get(&self, input: Input) -> Result<Arc<Backbone>> {
        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        if !files.contains_key(input.path) {
            let (file, digest) = Network::read(input)?;
            let backbone = Backbone {
                file,
                digest,
                imports: Mutex::default(),
            };
            files.insert(input.path.to_owned(), backbone.into());
        }
        Ok(files[input.path].clone())
    }

    /// Frozen filters are constants. This gives all the graphs of a model one copy of each.
    pub fn share_constants(&self, graph: &mut Graph) {
        if self.files.lock().is_ok_and(|files| files.is_empty()) {
            return;
        }
        let mut known = self
            .constants
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        known.retain(|constant| Arc::strong_count(&constant.0) > 1);
        for node in &mut graph.nodes {
            if let Op::Const(constant) = &mut node.op {
                *constant = known.get(constant).unwrap_or(constant).clone();
                known.insert(constant.clone());
            }
        }
    }
}
