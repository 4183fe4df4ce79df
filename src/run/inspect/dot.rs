//! Graphs in the language of Graphviz.

/// A Graphviz graph of nodes, each a name, a label and the names that it reads.
pub fn dot(nodes: impl Iterator<Item = (String, String, Vec<String>)>) -> String {
    let quoted = |text: &str| {
        let escaped = text
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('&', "&amp;");
        format!("\"{}\"", escaped.replace('\n', "\\n"))
    };
    let mut lines = vec![
        "digraph model {".to_owned(),
        "  node [shape=box];".to_owned(),
    ];
    for (name, label, sources) in nodes {
        lines.push(format!("  {} [label={}];", quoted(&name), quoted(&label)));
        lines.extend(
            sources
                .iter()
                .map(|source| format!("  {} -> {};", quoted(source), quoted(&name))),
        );
    }
    lines.join("\n") + "\n}"
}
