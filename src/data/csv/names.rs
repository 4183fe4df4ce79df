//! Many short texts in little memory, and tables to find them by.

use std::borrow::Cow;
use std::fmt;
use std::ops::Index;
use std::sync::Arc;

use hashbrown::HashTable;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use xxhash_rust::xxh3::xxh3_64;

use crate::data::listed;

/// A list of texts in one buffer, which its clones share.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Names(Option<Arc<Buffer>>);

#[derive(Clone, Debug, Default, PartialEq)]
struct Buffer {
    text: String,
    ends: Vec<usize>,
}

impl Names {
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |buffer| buffer.ends.len())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn iter(&self) -> impl Iterator<Item = &str> + Clone {
        (0..self.len()).map(|index| &self[index])
    }

    pub fn to_vec(&self) -> Vec<String> {
        self.iter().map(str::to_owned).collect()
    }

    /// For a message.
    pub fn listed(&self) -> String {
        listed(&Vec::from_iter(self.iter()))
    }

    pub fn push(&mut self, name: &str) {
        let buffer = Arc::make_mut(self.0.get_or_insert_default());
        buffer.text.push_str(name);
        buffer.ends.push(buffer.text.len());
    }
}

impl Index<usize> for Names {
    type Output = str;

    fn index(&self, index: usize) -> &str {
        let Buffer { text, ends } = &**self.0.as_ref().expect("an index into no names");
        &text[index.checked_sub(1).map_or(0, |before| ends[before])..ends[index]]
    }
}

impl<T: AsRef<str>> FromIterator<T> for Names {
    fn from_iter<I: IntoIterator<Item = T>>(all: I) -> Self {
        let mut names = Self::default();
        all.into_iter().for_each(|name| names.push(name.as_ref()));
        names
    }
}

impl Serialize for Names {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Names {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of names")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(name) = list.next_element::<String>()? {
            self.push(&name);
        }
        Ok(self)
    }
}

/// Names, each found by its key. It holds four bytes for each, and no copy of it.
#[derive(Clone)]
pub struct Lookup {
    pub names: Names,
    key: fn(&str) -> Cow<str>,
    indices: HashTable<u32>,
}

impl Default for Lookup {
    fn default() -> Self {
        Self::exact(Names::default())
    }
}

impl Lookup {
    pub fn exact(names: Names) -> Self {
        Self::new(names, |name| name.into())
    }

    pub fn new(names: Names, key: fn(&str) -> Cow<str>) -> Self {
        let indices = HashTable::with_capacity(names.len());
        let mut lookup = Self {
            names,
            key,
            indices,
        };
        (0..lookup.names.len()).for_each(|index| lookup.enter(index));
        lookup
    }

    fn enter(&mut self, index: usize) {
        let hash = |&index: &u32| xxh3_64((self.key)(&self.names[index as usize]).as_bytes());
        let index = index as u32;
        self.indices.insert_unique(hash(&index), index, hash);
    }

    /// The indices of the names that have this key, in any order.
    pub fn all<'a>(&'a self, key: &'a str) -> impl Iterator<Item = usize> + 'a {
        let candidates = self.indices.iter_hash(xxh3_64(key.as_bytes()));
        let candidates = candidates.map(|&index| index as usize);
        candidates.filter(move |&index| (self.key)(&self.names[index]) == key)
    }

    #[inline]
    pub fn find(&self, key: &str) -> Option<usize> {
        self.all(key).next()
    }

    /// Gives its index.
    pub fn add(&mut self, name: &str) -> usize {
        let index = self.names.len();
        self.names.push(name);
        self.enter(index);
        index
    }
}
