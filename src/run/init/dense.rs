//! The layers for a table's rows, for anomalies and for forecasts.

use super::ini::Ini;
use crate::data::Input;

fn dense(ini: &mut Ini, name: &str, units: usize) {
    ini.layer(name, "fully_connected");
    ini.key("unit", units);
    ini.key("activation", "relu");
}

fn table_input(ini: &mut Ini, width: usize) {
    ini.layer("features", "input");
    ini.explained(
        "input_shape",
        format!("1:1:{width}"),
        "one per column of numbers, five per date, and one per value of a text column",
    );
}

/// Up to the layer that gives each member's answer.
pub fn ensemble_layers(ini: &mut Ini, width: usize, ramps: usize) {
    table_input(ini, width);
    ini.layer("ramps", "bins");
    ini.explained("unit", ramps, "pieces between the columns' quantiles");
    ini.layer("members", "ensemble");
    ini.explained("members", 8, "networks that share their dense layers");
    ini.key("spread", 3);
    ini.explained(
        "learning_rate_factor",
        5,
        "so that each soon finds the columns that matter",
    );
    for block in 1..=2 {
        dense(ini, &format!("hidden{block}"), 128);
        ini.layer(&format!("drop{block}"), "dropout");
        ini.key("dropout_rate", 0.2);
    }
    ini.layer("heads", "ensemble");
}

/// It learns to rebuild normal samples through a narrow layer, which others do not fit.
pub fn anomaly_layers(ini: &mut Ini, input: Input) {
    let (given, width) = match input {
        Input::Series { width, steps } => {
            let frame = (4..=64)
                .rfind(|&frame| steps % frame == 0 && 4 * frame <= steps.max(32))
                .unwrap_or(steps);
            ini.layer("sensors", "input");
            ini.explained(
                "input_shape",
                format!("{width}:1:{steps}"),
                "columns:1:rows",
            );
            ini.layer("features", "spectrum");
            ini.key("frame", frame);
            ("features", width * (frame / 2 + 1))
        }
        Input::Features { width, .. } => {
            table_input(ini, width);
            ini.layer("usual", "clip");
            ini.explained("limit", 4, "deviations; what lies beyond is not rebuilt");
            ("features", width)
        }
        Input::Image(_) | Input::Sound { .. } => unreachable!("only tables have anomalies"),
    };
    dense(ini, "encode", 32);
    ini.layer("code", "fully_connected");
    ini.explained(
        "unit",
        (width / 3).clamp(1, 4),
        "too few values to pass on everything",
    );

    dense(ini, "decode", 32);
    ini.layer("rebuilt", "fully_connected");
    ini.key("unit", width);
    ini.layer("score", "anomaly_score");
    ini.key("input_layers", format!("{given}, rebuilt"));
    ini.explained(
        "false_alarm_rate",
        0.01,
        "the share of normal samples above the threshold",
    );
}

/// It predicts the change from the last row, by a straight line and a network beside it.
pub fn forecast_layers(
    ini: &mut Ini,
    [steps, width]: [usize; 2],
    [horizon, columns]: [usize; 2],
    is_steady: bool,
) {
    let reading = |ini: &mut Ini, name, kind, inputs: &str| {
        ini.layer(name, kind);
        ini.key("input_layers", inputs);
    };
    let range = |ini: &mut Ini, axis: usize, start: usize, count: usize| {
        ini.key("axis", axis);
        ini.key("start_index", start);
        ini.key("end_index", start + count);
    };
    ini.layer("past", "input");
    ini.explained(
        "input_shape",
        format!("1:{steps}:{width}"),
        "1:rows:columns, with the forecast ones first",
    );
    ini.layer("last_row", "slice");
    range(ini, 2, steps, 1);
    ini.layer("last_value", "slice");
    range(ini, 3, 1, columns);
    reading(ini, "course", "subtract", "past, last_row");
    ini.key("flatten", true);
    // A level that drifts would soon be one that the network has never seen.
    if is_steady {
        reading(ini, "state", "concat", "course, last_row");
        ini.key("axis", 3);
    }
    for block in 1..=2 {
        dense(ini, &format!("hidden{block}"), 128);
    }
    for (name, input) in [("bend", "hidden2"), ("line", "course")] {
        reading(ini, name, "fully_connected", input);
        ini.explained(
            "unit",
            horizon * columns,
            "one per row ahead and label column",
        );
        ini.key("weight_initializer", "zeros");
    }
    reading(ini, "change", "addition", "line, bend");
    ini.layer("rows_ahead", "reshape");
    ini.key("target_shape", format!("1:{horizon}:{columns}"));
    reading(ini, "output", "addition", "rows_ahead, last_value");
    ini.key("flatten", true);
}
