//! Layers as `--keep-float` names them.

use anyhow::{Result, bail};
use wildmatch::WildMatch;

use crate::diagnostic::did_you_mean;
use crate::formats::tflite;

/// A layer with an `activation` or `flatten` key is several layers by now, but one to the user.
pub fn written_name(layer: &str) -> &str {
    layer
        .trim_end_matches(tflite::quantize::TRAINED_RANGE)
        .trim_end_matches("/activation_realized")
        .trim_end_matches("/flatten_realized")
}

/// Layers that follow each other.
pub fn as_list(layers: &[&str]) -> String {
    match layers {
        [first, _, _, .., last] => format!("{first}..{last}"),
        few => few.join(","),
    }
}

/// The option with these values, quoted if a shell needs that.
pub fn as_option(lists: &[&str]) -> String {
    let list = lists.join(",");
    match list
        .chars()
        .all(|it| it.is_alphanumeric() || "_/.,:-".contains(it))
    {
        true => format!("--keep-float {list}"),
        false => format!("--keep-float '{list}'"),
    }
}

/// The parts of a backbone are named `layer:tensor`.
fn names_it(pattern: &WildMatch, layer: &str) -> bool {
    pattern.matches(layer)
        || layer
            .split_once(':')
            .is_some_and(|(whole, _)| pattern.matches(whole))
}

/// Tells whether one of these lists, of names, patterns and ranges between commas, holds a layer.
pub fn matcher(lists: &[&str], float: &tflite::Model) -> Result<impl Fn(&str) -> bool + use<>> {
    let layers = || float.operators.iter().map(|op| written_name(&op.layer));
    let pattern = |name: &str| {
        let pattern = WildMatch::new_case_insensitive(name.trim());
        if layers().any(|layer| names_it(&pattern, layer)) {
            return Ok(pattern);
        }
        let advice = match did_you_mean(name, layers()) {
            Some(layer) => format!("did you mean `{layer}`?"),
            None => "a batch norm or a ReLU is part of the layer before it".to_owned(),
        };
        bail!("--keep-float: the export has no layer `{name}`\nhelp: {advice}")
    };
    let place = |name: &str| layers().position(|it| it.eq_ignore_ascii_case(name.trim()));
    let range = |name: &str| {
        let (first, last) = name.split_once("..")?;
        let within = layers().take(place(last)? + 1).skip(place(first)?);
        Some(Vec::from_iter(within)).filter(|it| !it.is_empty())
    };
    let names = lists.iter().flat_map(|list| list.split(','));
    let names = names.flat_map(|name| range(name).unwrap_or(vec![name]));
    let patterns = names.map(pattern).collect::<Result<Vec<_>>>()?;
    Ok(move |layer: &str| patterns.iter().any(|it| names_it(it, written_name(layer))))
}
