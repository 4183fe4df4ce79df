//! The files that a model runs as layers. It is lowered many times, and each is read once.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};

use super::tflite;
use crate::diagnostic::Input;
use crate::ir::{Constant, Graph, Op};
use crate::weights::file_digest;

pub struct Backbone {
    pub file: tflite::Model,
    pub digest: String,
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
            let backbone =
                read(input).with_context(|| format!("cannot read {}", input.path.display()))?;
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

fn read(input: Input) -> Result<Backbone> {
    let bytes = match input.bytes {
        Some(bytes) => Cow::Borrowed(bytes),
        None => fs::read(input.path)?.into(),
    };
    let digest = file_digest(Input {
        bytes: Some(&bytes),
        ..input
    })?;
    Ok(Backbone {
        file: tflite::Model::from_bytes(&bytes)?,
        digest,
    })
}
