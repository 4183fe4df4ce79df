//! Digests by which a checkpoint names what it stands on.

use std::io::{BufRead, BufReader};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::shards::shard_paths;
use crate::diagnostic::Input;
use crate::weights::{Role, Store, Values, Weight};

fn text(hasher: Sha256) -> String {
    String::from_iter(hasher.finalize().iter().map(|byte| format!("{byte:02x}")))
}

/// As `sha256sum` prints it. A model's folder has that of its weights' file, or of its shards' digests.
pub fn file_digest(input: Input) -> Result<String> {
    if input.is_folder() {
        let shards = shard_paths(input.path)?;
        let each = shards
            .iter()
            .map(|path| file_digest(path.into()))
            .collect::<Result<Vec<_>>>()?;
        return Ok(match &each[..] {
            [only] => only.clone(),
            _ => text(Sha256::new_with_prefix(each.concat())),
        });
    }
    let read = || {
        let file = input.open()?;
        let (mut file, mut hasher) = (BufReader::with_capacity(1 << 16, &file), Sha256::new());
        while let bytes @ [_, ..] = file.fill_buf()? {
            hasher.update(bytes);
            let count = bytes.len();
            file.consume(count);
        }
        anyhow::Ok(text(hasher))
    };
    read().with_context(|| format!("cannot read {}", input.path.display()))
}

/// What an adapter was trained over. Either digest proves a base: the file's holds at any tensor
/// type, and the weights' in any file format.
#[derive(Serialize, Deserialize)]
pub struct Base {
    file: Option<String>,
    weights: String,
}

impl Base {
    pub fn new(file: Option<&str>, store: &Store, in_adapter: impl Fn(&str) -> bool) -> Self {
        let is_base = |it: &&Weight| it.spec.role != Role::Adapter && !in_adapter(&it.spec.name);
        let mut weights: Vec<_> = store.weights.iter().filter(is_base).collect();
        weights.sort_by_key(|weight| &weight.spec.name);
        let mut hasher = Sha256::new();
        for weight @ Weight { spec, values, .. } in weights {
            match values {
                Values::Float(values) => hasher.update(bytemuck::cast_slice(values)),
                Values::Encoded(encoded) => {
                    let [rows, columns] = spec.matrix_shape();
                    let mut values = vec![0.0; columns];
                    for row in 0..rows {
                        encoded.expand(row..row + 1, 0..columns, &mut values, columns);
                        hasher.update(bytemuck::cast_slice(&values));
                    }
                }
            }
            weight.release();
        }
        Self {
            file: file.map(str::to_owned),
            weights: text(hasher),
        }
    }

    /// `store` holds what was loaded from `input`.
    pub fn check(
        &self,
        input: Input,
        store: &Store,
        in_adapter: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let found = file_digest(input)?;
        let wanted = match &self.file {
            Some(digest) => format!("the file whose SHA-256 is {digest}"),
            None => "a checkpoint of the run that made it".to_owned(),
        };
        ensure!(
            self.file == Some(found) || Self::new(None, store, in_adapter).weights == self.weights,
            "the adapter was trained over another base, and would give wrong results over this one\n\
             help: give --weights {wanted}"
        );
        Ok(())
    }
}
