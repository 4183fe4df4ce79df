//! Decides what augmentation moves, and refuses what would spoil the samples.

use anyhow::{Result, bail};

use super::colour::Jitter;
use super::{Augmentation, Part, pitch};
use crate::config::{Properties, Property};
use crate::data::fitted::Fitted;
use crate::data::keys::{EVERY_SET, TRAINING_SET};
use crate::data::ports::{Ports, Target, describe};
use crate::layers::TRANSLATE;
use crate::model::{Grid, Model, Port, Relation};

const ACROSS_COLUMNS: &str = "move values from one column of the table to another";

/// What a section's keys ask for. Each pair is `[rows, columns]`.
struct Request {
    flip: [bool; 2],
    shift: [usize; 2],
    least_crop: f32,
    degrees: Option<f32>,
    jitter: Option<f32>,
}

impl Request {
    fn of(keys: &Properties) -> Self {
        Self {
            flip: match keys.get(TRAINING_SET.flip) {
                Some("horizontal") => [false, true],
                Some("vertical") => [true, false],
                Some("both") => [true; 2],
                _ => [false; 2],
            },
            shift: match keys.get(TRAINING_SET.shift)[..] {
                [both] => [both; 2],
                [rows, columns] => [rows, columns],
                _ => [0; 2],
            },
            least_crop: keys.get(TRAINING_SET.crop).unwrap_or(1.0),
            degrees: keys.get(TRAINING_SET.rotate),
            jitter: keys.get(TRAINING_SET.jitter).filter(|&it| it > 0.0),
        }
    }

    /// The first key that changes anything.
    fn key(&self) -> Option<&'static Property> {
        let keys = [
            (&TRAINING_SET.flip.property, self.flip != [false; 2]),
            (&TRAINING_SET.shift.property, self.shift != [0; 2]),
            (&TRAINING_SET.crop.property, self.least_crop < 1.0),
            (&TRAINING_SET.rotate.property, self.degrees.is_some()),
            (&TRAINING_SET.jitter.property, self.jitter.is_some()),
        ];
        keys.into_iter().find_map(|(key, acts)| acts.then_some(key))
    }
}

impl Augmentation {
    pub fn is_asked_for(keys: &Properties) -> bool {
        Request::of(keys).key().is_some()
    }

    /// For the training set. `None` if its section asks for none.
    pub fn new(keys: &Properties, model: &Model, fitted: &Fitted) -> Result<Option<Self>> {
        let ports = Ports::of(model);
        check_layers(model, &ports, fitted)?;
        let request = Request::of(keys);
        let Some(key) = request.key() else {
            return Ok(None);
        };
        let movable = movable_axes(model, 0, fitted);
        check_columns(keys, &request, key, &ports.inputs[0], movable)?;
        let [planes, height, width] = ports.inputs[0].shape;
        let is_picture = height.min(width) > 1 && movable == [true; 2] && !model.takes_ids(0);
        for (key, suits) in [
            (&TRAINING_SET.rotate.property, is_picture),
            (
                &TRAINING_SET.jitter.property,
                is_picture && matches!(planes, 1 | 3),
            ),
        ] {
            if keys.is_set(key) && !suits {
                bail!(keys.error(
                    key,
                    format!(
                        "`{key}` is for pictures, and {} is none",
                        describe(&ports.inputs[0])
                    )
                ));
            }
        }
        let mut relations = relations(model, 0, fitted);
        relations[0] = Relation::Follows(Grid::whole([planes, height, width, 1]));
        let (sides, mut grain, mut parts) = ([height, width], [1; 2], Vec::new());
        for (slot, (port, relation)) in ports.all().zip(relations).enumerate() {
            let grid = match relation {
                Relation::Follows(grid) if request.degrees.is_none() || grid.axes[1].is_some() => {
                    grid
                }
                Relation::Unrelated => {
                    parts.push(None);
                    continue;
                }
                Relation::Unclear | Relation::Follows(_) => {
                    let message = format!(
                        "`{key}` cannot move the label {} with the input {}: it has a value for \
                         each place, in a shape that does not tell which",
                        describe(port),
                        describe(&ports.inputs[0])
                    );
                    let help = "give it the input's proportions, or train without augmentation";
                    bail!(keys.error(key, message).help(help));
                }
            };
            for (axis, &cells) in grid.axes.into_iter().zip(&grid.shape[1..]) {
                let Some(axis) = axis else { continue };
                let pixels = pitch(sides[axis], cells) as usize;
                grain[axis] = grain[axis].max(pixels);
                if movable[axis] && (1..pixels).contains(&request.shift[axis]) {
                    let message = format!(
                        "{} has a value for every {pixels} places of the input, \
                         so it cannot follow a smaller `shift`",
                        describe(port)
                    );
                    bail!(
                        keys.error(TRAINING_SET.shift, message)
                            .help(format!("write {pixels} or more"))
                    );
                }
            }
            let has_codes = || {
                fitted
                    .table
                    .as_ref()
                    .is_some_and(|table| table.has_codes(slot))
            };
            let blends = match slot.checked_sub(ports.inputs.len()) {
                Some(label) => (ports.labels[label].1 != Target::Values).then_some(false),
                None if model.takes_ids(slot) || has_codes() => Some(false),
                None => (slot == 0).then_some(true),
            };
            parts.push(Some(Part { grid, blends }));
        }
        if model.takes_ids(0) && !model.slides_over(0) && parts.iter().flatten().count() == 1 {
            let message = format!(
                "`{key}` would move ids into each other's places, and no layer reads {} as a sequence",
                describe(&ports.inputs[0])
            );
            bail!(keys.error(key, message).help("remove it"));
        }
        let shift = |axis: usize| usize::from(movable[axis]) * request.shift[axis] / grain[axis];
        Ok(Some(Self {
            sides,
            flip: request.flip,
            shift: [0, 1].map(shift),
            grain,
            least_crop: request.least_crop,
            crops: movable,
            most_turn: request.degrees.unwrap_or(0.0).to_radians(),
            jitter: request.jitter.map(|strength| Jitter {
                strength,
                channels: planes,
                white: fitted.takes_pictures().then_some(255.0),
            }),
            parts,
        }))
    }
}

/// As the model sees them, but for labels that the data shows to be one per sample.
fn relations(model: &Model, picture: usize, fitted: &Fitted) -> Vec<Relation> {
    let mut relations = model.relations(picture);
    let is_series = fitted.table.as_ref().is_some_and(|table| table.is_series());
    for (relation, label) in relations[model.inputs.len()..]
        .iter_mut()
        .zip(&model.labels)
    {
        if is_series || fitted.classes(&label.port.name).is_some() && fitted.masks().is_none() {
            *relation = Relation::Unrelated;
        }
    }
    relations
}

/// Nothing moves across a table's columns, unless they are the samples of a picture or a signal.
fn movable_axes(model: &Model, input: usize, fitted: &Fitted) -> [bool; 2] {
    let port = &model.inputs[input];
    let is_signal = model.slides_over(input) || port.shape[1].min(port.shape[2]) > 1;
    match &fitted.table {
        Some(table) if table.is_series() || table.has_codes(input) || !is_signal => {
            let [_, rows, columns] = table.feature_shape(input, port);
            [rows == 1, columns == 1]
        }
        _ => [true; 2],
    }
}

/// A single `shift` and `crop` keep to the axis that can move, if there is one.
fn check_columns(
    keys: &Properties,
    request: &Request,
    key: &'static Property,
    port: &Port,
    movable: [bool; 2],
) -> Result<()> {
    let is_pair = keys.get(TRAINING_SET.shift).len() == 2;
    let has_time = (0..2).any(|axis| movable[axis] && port.shape[1 + axis] > 1);
    let across = |axis: usize| match () {
        _ if movable[axis] => None,
        _ if request.flip[axis] => Some(&TRAINING_SET.flip.property),
        _ if is_pair && request.shift[axis] > 0 => Some(&TRAINING_SET.shift.property),
        _ => (!has_time).then_some(key),
    };
    if let Some(key) = (0..2).find_map(across) {
        let message = format!("`{key}` would {ACROSS_COLUMNS}");
        let help = "a table is augmented only along time, with `window` or `recording`";
        bail!(keys.error(key, message).help(help));
    }
    Ok(())
}

/// `preprocess_flip` and `preprocess_translate` move their input alone.
fn check_layers(model: &Model, ports: &Ports, fitted: &Fitted) -> Result<()> {
    for mover in model.movers() {
        let refuse = |fault: String| {
            let error = mover
                .keys
                .error(EVERY_SET.r#type, format!("[{}] {fault}", mover.keys.name));
            error.help("remove it; `flip` and `shift` in [train_set] keep a sample whole")
        };
        let movable = movable_axes(model, mover.input, fitted);
        if (0..2).any(|axis| mover.axes[axis] && !movable[axis]) {
            bail!(refuse(format!("would {ACROSS_COLUMNS}")));
        }
        if mover.keys.is_set(TRANSLATE.random_translate) && model.takes_ids(mover.input) {
            bail!(refuse("would blend neighbouring ids".to_owned()));
        }
        let relations = relations(model, mover.input, fitted);
        for (slot, (port, relation)) in ports.all().zip(relations).enumerate() {
            let moves = |axis: &usize| mover.axes[*axis];
            let is_left_behind = match relation {
                Relation::Unrelated => false,
                Relation::Follows(grid) => grid.axes.iter().flatten().any(moves),
                Relation::Unclear => true,
            };
            let is_label = slot >= ports.inputs.len();
            if is_left_behind && (is_label || mover.leaves_behind.contains(&slot)) {
                bail!(refuse(format!(
                    "moves its input, but not {}, which has a value for each of its places",
                    describe(port)
                )));
            }
        }
    }
    Ok(())
}
