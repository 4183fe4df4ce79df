//! Names and values as C spells them.

/// An identifier made of a file's stem.
pub fn identifier(stem: &str) -> String {
    let safe = |c: char| {
        if c.is_ascii_alphanumeric() {
            c.to_ascii_lowercase()
        } else {
            '_'
        }
    };
    let name: String = stem.chars().map(safe).collect();
    match name.starts_with(|c: char| c.is_ascii_alphabetic()) {
        true => name,
        false => format!("model_{name}"),
    }
}

/// Octal escapes have a fixed length, and `?` could begin a trigraph.
pub fn string_literal(text: &str) -> String {
    let escaped = text.bytes().map(|byte| match byte {
        b' '..=b'~' if !b"\"\\?".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    });
    format!("\"{}\"", escaped.collect::<String>())
}

pub fn float_literal(value: f32) -> String {
    format!("{value:e}f")
}

/// The items of an array, a few on each line.
pub fn items(items: impl Iterator<Item = String>) -> String {
    let items = Vec::from_iter(items);
    Vec::from_iter(items.chunks(6).map(|line| line.join(", "))).join(",\n    ")
}

/// A template with `@name@` and `@NAME@` filled in, and then each of the `others`.
pub fn filled(template: &str, name: &str, others: &[(&str, String)]) -> String {
    let named = template
        .replace("@name@", name)
        .replace("@NAME@", &name.to_uppercase());
    others.iter().fold(named, |text, (key, value)| {
        text.replace(&format!("@{key}@"), value)
    })
}
