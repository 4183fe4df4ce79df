//! What stands in for the libraries of the feature `pretrained`. Without it, no `Folder` opens to lead here.

const ABSENT: &str = "this build has no feature `pretrained`";

pub mod codec {
    use anyhow::{Result, bail};

    pub enum Codec {}

    impl Codec {
        pub fn parse(_: &str) -> Result<Self> {
            bail!(super::ABSENT)
        }

        pub fn encode(&self, _: &str, _: bool, _: Option<usize>) -> Result<Vec<u32>> {
            match *self {}
        }

        pub fn decode(&self, _: &[u32]) -> Result<String> {
            match *self {}
        }

        pub fn id_of(&self, _: &str) -> Option<u32> {
            match *self {}
        }

        pub fn tokens(&self) -> Vec<(String, u32)> {
            match *self {}
        }

        pub fn added(&self) -> Vec<(u32, bool)> {
            match *self {}
        }
    }
}

pub mod jinja {
    use anyhow::{Result, bail};
    use serde_json::{Map, Value};

    use super::super::Folder;
    use crate::diagnostic::Span;

    pub fn fill(_: &[(String, String)], _: &Folder, _: Map<String, Value>) -> Result<Vec<Span>> {
        bail!(super::ABSENT)
    }

    pub enum Template {}

    impl Template {
        pub fn parse(_: &str) -> Result<Self> {
            bail!(super::ABSENT)
        }

        pub fn render(&self, _: &Value) -> Result<String> {
            match *self {}
        }
    }
}
