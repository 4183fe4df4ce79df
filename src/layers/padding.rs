//! The `padding` key of convolutions and pools.

use anyhow::Result;

use super::Context;
use crate::config::{FromValue, Kind, Word, keys};
use crate::ir::Window;

keys! { pub PADDING_2D:
    /// valid, same, one number, height,width or top,bottom,left,right.
    padding: Word = Text, default("valid");
}

keys! { pub PADDING_1D:
    /// valid, same, causal, one number or left,right.
    padding: Word = Text, default("valid");
}

/// A window with no padding yet.
pub fn window(size: [usize; 2], stride: [usize; 2], dilation: [usize; 2]) -> Window {
    Window {
        size,
        stride,
        dilation,
        pad_before: [0; 2],
        pad_after: [0; 2],
    }
}

/// Pads `window` as the key says. `same` gives the `[before, after]` of that word for an axis.
pub fn pad(cx: &Context, window: Window, same: impl Fn(usize) -> [usize; 2]) -> Result<Window> {
    let text: &str = cx.keys.get(PADDING_1D.padding);
    let one_dimension = cx.layer.kind.name == "conv1d";
    let numbers = match Kind::List(&Kind::Count).parse(text, cx.keys.span_of(PADDING_1D.padding)) {
        Ok(list) => Vec::<usize>::from_value(&list).unwrap_or_default(),
        Err(_) => Vec::new(),
    };
    let [[top, bottom], [left, right]] = match (&*text.to_lowercase(), one_dimension, &numbers[..])
    {
        ("valid", ..) => [[0; 2]; 2],
        ("same", ..) => [same(0), same(1)],
        ("causal", true, _) => [[0; 2], [same(1).iter().sum(), 0]],
        (_, true, &[both]) => [[0; 2], [both; 2]],
        (_, true, &[left, right]) => [[0; 2], [left, right]],
        (_, false, &[all]) => [[all; 2]; 2],
        (_, false, &[height, width]) => [[height; 2], [width; 2]],
        (_, false, &[top, bottom, left, right]) => [[top, bottom], [left, right]],
        _ => {
            let forms = if one_dimension {
                PADDING_1D.padding.property
            } else {
                PADDING_2D.padding.property
            }
            .help;
            let error = cx.keys.error(
                PADDING_1D.padding,
                format!("{} takes no padding `{text}`", cx.layer.kind.name),
            );
            return Err(error
                .suggest(text, ["valid", "same"])
                .help(format!("write {forms}"))
                .into());
        }
    };
    Ok(Window {
        pad_before: [top, left],
        pad_after: [bottom, right],
        ..window
    })
}
