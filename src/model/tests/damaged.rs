//! Damaged model files must give a model or an error, and never a panic.

use super::*;
use crate::config::Unset;
use crate::layers::LayerType;

const ODD_VALUES: &[&str] = &[
    "",
    "0",
    "1",
    "2",
    "3",
    "4",
    "7",
    "-1",
    "0.5",
    "1e30",
    "nan",
    "2147483647",
    "99999999999999999999",
    "true",
    "false",
    "1,1",
    "2,1",
    "1,2,3",
    "2147483647,2147483647",
    "2:2:4",
    "4:4",
    "2147483647:2147483647:2147483647",
    "same",
    "causal",
    "x",
    "x,x",
    "x,x,x",
    "x(1)",
    "x(",
    "y",
    "loop",
    "loop/cell",
    "model.ini",
    "cell.ini",
    "Q4_0",
    "FP16",
    "softmax",
    "\"",
    "é|é=é",
    "*",
];

const CELL: &str = "[in];type=identity;[cell];type=lstmcell;unit=4;input_layers=in,in(1),in(2)";

const MODEL: &str = "[Model];loss=cross;batch_size=2;input_layers=x,h;freeze=conv;[Optimizer];type=sgd;momentum=0.5;\
    [LearningRateScheduler];type=step;learning_rate=1,2;iteration=3;[x];type=input;input_shape=1:4:4;[h];type=input;input_shape=4;\
    [conv];type=conv2d;input_layers=x;filters=1;kernel_size=3,3;padding=same;activation=relu;\
    [loop];backbone=cell.ini;input_layers=conv,h,h;start_layers=in,in(1),in(2);end_layers=cell;unroll_for=4;input_is_sequence=conv;\
    recurrent_input=in(1),in(2);recurrent_output=cell,cell(1);as_sequence=cell;\
    [again];backbone=cell.ini;input_layers=h,h,h;[sum];type=addition;input_layers=loop,again;flatten=true;\
    [y];type=fully_connected;unit=2;activation=softmax";

/// Whether it loads. If so, it must also survive being lowered and written out.
fn loads(folder: &Path, model: &[u8], cell: &[u8]) -> bool {
    std::fs::write(folder.join("model.ini"), model).unwrap();
    std::fs::write(folder.join("cell.ini"), cell).unwrap();
    let outcome = std::panic::catch_unwind(|| match load(&folder.join("model.ini")) {
        Ok(model) => {
            let _ = (
                model.lower(Mode::Train { batch: 2 }, 2),
                model.lower_streaming(1),
                model.to_ini(folder, true),
            );
            true
        }
        Err(error) => format!("{error:#}").is_empty(),
    });
    let [model, cell] = [model, cell].map(String::from_utf8_lossy);
    outcome.unwrap_or_else(|_| panic!("on this model:\n{model}\nwith this cell:\n{cell}"))
}

fn damage(text: &str, random: &mut fastrand::Rng) -> Vec<u8> {
    let mut lines: Vec<Vec<u8>> = text.split(';').map(Vec::from).collect();
    for _ in 0..random.usize(0..3) {
        let (at, other) = (random.usize(..lines.len()), random.usize(..lines.len()));
        let byte = random.usize(..=lines[at].len());
        let key_length = lines[at]
            .iter()
            .position(|&byte| byte == b'=')
            .map_or(0, |equals| equals + 1);
        match random.u8(..8) {
            0 => lines[at].clear(),
            1 => lines.swap(at, other),
            2 => lines[at] = lines[other].clone(),
            3 => lines[at].truncate(byte),
            4 => lines[at].insert(byte, random.u8(1..)),
            _ => drop(lines[at].splice(
                key_length..,
                ODD_VALUES[random.usize(..ODD_VALUES.len())].bytes(),
            )),
        }
    }
    lines.join(&b'\n')
}

#[test]
fn damaged_files_never_panic() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let loaded = (0..1500)
        .filter(|_| {
            loads(
                folder.path(),
                &damage(MODEL, &mut random),
                &damage(CELL, &mut random),
            )
        })
        .count();
    assert!((100..1400).contains(&loaded), "{loaded} loaded");
}

#[test]
fn no_layer_panics_on_odd_keys_or_shapes() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
    let span = crate::diagnostic::Span::on_command_line("");
    let mut loaded = 0;
    for kind in LayerType::all().flat_map(|kind| [kind; 40]) {
        let shape = [
            "4",
            "4:4",
            "4:1:4",
            "4:4:4",
            "1",
            "2147483647",
            "1048576:1048576",
        ][random.usize(..7)];
        let inputs =
            vec![
                "x";
                random.usize(kind.inputs.start().max(&1).to_owned()..=4.min(*kind.inputs.end()))
            ];
        let mut text = format!(
            "[Model]\nloss=mse\n[x]\ntype=input\ninput_shape={shape}\n[y]\ntype={}\ninput_layers={}\n",
            kind.name,
            inputs.join(",")
        );
        for key in kind
            .tables()
            .concat()
            .iter()
            .filter(|key| !["type", "input_layers"].contains(&key.name))
        {
            let valid = ODD_VALUES
                .iter()
                .filter(|value| key.kind.parse(value, &span).is_ok());
            let choices = if let crate::config::Kind::Choice(words) = key.kind {
                words.to_vec()
            } else {
                valid.copied().collect()
            };
            if key.unset == Unset::Required || random.u8(..12) == 0 {
                text += &format!(
                    "{}={}\n",
                    key.name,
                    random.choice(choices).unwrap_or_default()
                );
            }
        }
        loaded += usize::from(loads(folder.path(), text.as_bytes(), b""));
    }
    assert!(loaded > 300, "only {loaded} loaded");
}
