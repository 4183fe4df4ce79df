//! What the layers show about the meaning of a model's inputs.

use std::collections::HashSet;

use super::Model;
use super::net::Node;

impl Model {
    /// The layers that `sources` reach through layers that `pass`, with the sources themselves.
    pub(super) fn reached<'a>(
        &'a self,
        sources: impl IntoIterator<Item = &'a String>,
        pass: impl Fn(usize, &Node) -> bool,
    ) -> HashSet<&'a str> {
        let mut reached: HashSet<_> = sources.into_iter().map(String::as_str).collect();
        for (index, node) in self.net.nodes.iter().enumerate() {
            let mut links = node.inputs.iter();
            if links.any(|link| reached.contains(&*link.from.layer)) && pass(index, node) {
                reached.insert(node.name());
            }
        }
        reached
    }

    /// Each `log_mel` layer that hears an input at that input's rate, with its `sample_rate`.
    pub fn sample_rates(&self) -> Vec<(String, u32)> {
        let keeps_rate = |_, node: &Node| {
            let stride = node.keys().iter().find(|(key, _)| *key == "stride");
            let stride = stride.map_or("1".to_owned(), |(_, value)| value.to_string());
            node.kind() != "upsample2d" && stride.split(',').all(|step| step.trim() == "1")
        };
        let unchanged = self.reached(&self.net.inputs, keeps_rate);
        let hears = |node: &&Node| node.kind() == "log_mel" && unchanged.contains(node.name());
        let rate = |node: &Node| {
            let rate: usize = node.keys().get("sample_rate");
            (node.name().to_owned(), rate.try_into().unwrap_or(u32::MAX))
        };
        self.net.nodes.iter().filter(hears).map(rate).collect()
    }
}
