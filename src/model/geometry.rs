//! Which labels and inputs hold a value for each place of a picture or sequence, and so must move
//! with it. Shapes tell most; the layers tell a mask from a vector that has its size by chance.

use std::collections::{HashMap, HashSet};

use super::Model;
use super::net::Node;
use crate::layers::{Loss, PERMUTE, Shape};

/// Layers that keep the values in their order.
const RESHAPING: &[&str] = &["flatten", "reshape", "activation", "dropout", "identity"];
/// Without layers that connect them, a smaller shape is a picture's mask only up to this ratio.
const MOST_UNCONNECTED_RATIO: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Relation {
    Unrelated,
    Follows(Grid),
    /// It has a value for each place, but no rule says which.
    Unclear,
}

/// A port's values as `[planes, rows, columns, values of a cell]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub shape: [usize; 4],
    /// The picture's axis that the rows and the columns run along: 0 is its height, 1 its width.
    pub axes: [Option<usize>; 2],
}

impl Grid {
    pub fn whole(shape: [usize; 4]) -> Self {
        let axes = [Some(0), Some(1)];
        Self { shape, axes }
    }

    /// One row for each place along `axis`.
    fn line([planes, rows, cell]: Shape, axis: usize) -> Self {
        Self {
            shape: [planes, rows, 1, cell],
            axes: [Some(axis), None],
        }
    }
}

/// A label or an input, to be compared with the picture.
#[derive(Clone, Copy)]
struct Other {
    shape: Shape,
    /// Its width counts classes, not places.
    has_classes: bool,
    /// Layers join it to the picture place by place.
    is_connected: bool,
}

impl Other {
    fn grid(self, picture: Shape) -> Option<Grid> {
        let [_, height, width] = picture;
        let [c, h, w] = self.shape;
        let (planar, channels_last) = (Grid::whole([c, h, w, 1]), Grid::whole([1, c, h, w]));
        let pixels = height * width;
        let is_scaled = |rows: usize, columns: usize| {
            let (in_proportion, ratio) = (
                (rows * width).abs_diff(columns * height) < height.max(width),
                height.max(rows) as f64 / height.min(rows) as f64,
            );
            let is_trimmed = height + columns == width + rows;
            let is_plain = ratio.fract() == 0.0 && ratio <= MOST_UNCONNECTED_RATIO as f64;
            rows.min(columns) > 1
                && rows != height
                && match self.is_connected {
                    true => in_proportion || is_trimmed,
                    false => rows * width == columns * height && is_plain,
                }
        };
        let is_row = !self.has_classes && h == 1;
        match () {
            _ if height.min(width) == 1 => self.line(picture),
            _ if !self.has_classes && [h, w] == [height, width] => Some(planar),
            _ if [c, h] == [height, width] => Some(channels_last),
            _ if c * h == pixels && c.min(h) == 1 => Some(Grid::whole([1, height, width, w])),
            _ if is_row && (w == pixels || w == picture[0] * pixels) => {
                Some(Grid::whole([c * w / pixels, height, width, 1]))
            }
            _ if !self.has_classes && is_scaled(h, w) => Some(planar),
            _ if is_scaled(c, h) && (self.has_classes || self.is_connected) => Some(channels_last),
            _ => self.line(picture),
        }
    }

    /// The ways to read it as a line of places, the likeliest first.
    fn lines(self) -> Vec<Shape> {
        match self.shape {
            [c, h, w] if h > 1 => vec![[c, h, w]],
            [c, _, w] if self.has_classes => vec![[1, c, w]],
            [c, _, w] => vec![[c, w, 1], [1, c, w]],
        }
    }

    /// If it has exactly the picture's length along one axis.
    fn line(self, [_, height, width]: Shape) -> Option<Grid> {
        // A sequence has its steps along the height, and no vector stands for them by size alone.
        let is_sequence = height.min(width) > 1 && !self.is_connected;
        if is_sequence && self.shape[..2] == [1, 1] {
            return None;
        }
        let sides = [(0, height), (1, if is_sequence { 1 } else { width })];
        let mut sides = sides.into_iter().filter(|&(_, side)| side > 1);
        sides.find_map(|(axis, side)| {
            let mut lines = self.lines().into_iter();
            let line = lines.find(|line| line[1] == side)?;
            Some(Grid::line(line, axis))
        })
    }
}

impl Model {
    /// How each input, and then each label, relates to the input number `picture`.
    pub fn relations(&self, picture: usize) -> Vec<Relation> {
        let places = Places {
            model: self,
            positions: self.net.positions(),
        };
        let from_picture = places.kept_from(picture);
        let picture = self.inputs[picture].shape;
        let inputs =
            (0..self.inputs.len()).map(|input| places.input(input, picture, &from_picture));
        let labels =
            (0..self.labels.len()).map(|label| places.label(label, picture, &from_picture));
        inputs.chain(labels).collect()
    }

    /// Whether layers join these two inputs place by place.
    pub(super) fn joins_inputs(&self, inputs: [usize; 2]) -> bool {
        let places = Places {
            model: self,
            positions: self.net.positions(),
        };
        places.meet(inputs[0], &places.kept_from(inputs[1]))
    }
}

struct Places<'a> {
    model: &'a Model,
    positions: HashMap<&'a str, usize>,
}

impl<'a> Places<'a> {
    fn shape(&self, layer: &str) -> Shape {
        self.model.layers[self.positions[layer]].output_shapes[0]
    }

    fn node(&self, layer: &str) -> &'a Node {
        &self.model.net.nodes[self.positions[layer]]
    }

    /// The layers whose outputs still have this input's places.
    fn kept_from(&self, input: usize) -> HashSet<&'a str> {
        let keeps_places = |node: &Node| {
            let (kind, mut sources) = (node.kind(), node.inputs.iter());
            match self.shape(node.name()) {
                [_, 1, 1] => false,
                [1, 1, _] if !matches!(kind, "flatten" | "reshape" | "permute") => {
                    kind != "fully_connected"
                        && !["rnn", "gru", "lstm"]
                            .iter()
                            .any(|stem| kind.contains(stem))
                        && sources.all(|link| self.shape(&link.from.layer)[1] == 1)
                }
                _ => true,
            }
        };
        self.model
            .reached([&self.model.net.inputs[input]], keeps_places)
    }

    fn meet(&self, input: usize, from_picture: &HashSet<&str>) -> bool {
        let from_input = self.kept_from(input);
        let mut both = from_input.intersection(from_picture);
        both.any(|layer| self.shape(layer)[..2] != [1, 1])
    }

    /// Whether `permute` layers have put the picture's width before its height.
    fn is_transposed(&self, mut node: &'a Node, from_picture: &HashSet<&str>) -> bool {
        let mut origins = [0, 1, 2];
        while let Some(link) =
            (node.inputs.iter()).find(|link| from_picture.contains(&*link.from.layer))
        {
            match node.kind() {
                "reshape" | "flatten" => return false,
                "permute" => {
                    let direction: Vec<usize> = node.keys().get(PERMUTE.direction);
                    origins = origins.map(|axis| direction[axis] - 1);
                }
                _ => {}
            }
            node = self.node(&link.from.layer);
        }
        origins.into_iter().rfind(|&axis| axis > 0) == Some(1)
    }

    fn input(&self, input: usize, picture: Shape, from_picture: &HashSet<&str>) -> Relation {
        let shape @ [heads, queries, keys] = self.model.inputs[input].shape;
        let other = Other {
            shape,
            has_classes: false,
            is_connected: self.meet(input, from_picture),
        };
        let grid = other.grid(picture).map(|grid| match grid.axes {
            // An attention mask has the steps on both axes.
            [axis, None] if other.is_connected && queries == keys && keys > 1 => Grid {
                shape: [heads, queries, keys, 1],
                axes: [axis; 2],
            },
            _ => grid,
        });
        grid.map_or(Relation::Unrelated, Relation::Follows)
    }

    fn label(&self, label: usize, picture: Shape, from_picture: &HashSet<&str>) -> Relation {
        let (loss, mut shape) = (
            self.model.labels[label].loss,
            self.model.labels[label].port.shape,
        );
        let mut node = self.node(&self.model.net.labels[label]);
        let (is_connected, classes) = (from_picture.contains(node.name()), shape[2]);
        // A mask that was flattened for its loss is judged as it was before.
        while let (true, [link]) = (is_connected, &node.inputs[..])
            && (node.layer.kind.loss.is_some() || RESHAPING.contains(&node.kind()))
        {
            node = self.node(&link.from.layer);
            shape = self.model.layers[self.positions[node.name()]].output_shapes[link.from.index];
        }
        let is_line = picture[1].min(picture[2]) == 1;
        let has_classes = match loss {
            Loss::CrossSoftmax | Loss::Kld | Loss::Centroid => shape[2] == classes,
            Loss::CrossSigmoid => is_line && !is_connected && shape[..2] == [1, 1],
            _ => false,
        };
        let other = Other {
            shape,
            has_classes,
            is_connected,
        };
        if is_connected
            && self.is_transposed(node, from_picture)
            && let Some(Grid {
                shape,
                axes: [Some(_), Some(_)],
            }) = other.grid([picture[0], picture[2], picture[1]])
        {
            let axes = [Some(1), Some(0)];
            return Relation::Follows(Grid { shape, axes });
        }
        if let Some(grid) = other.grid(picture) {
            return Relation::Follows(grid);
        }
        let line = other.lines().into_iter().find(|line| line[1] > 1);
        let is_turned = |layer: &&str| self.node(layer).kind() == "permute";
        match line.filter(|_| is_connected) {
            None => Relation::Unrelated,
            Some(line) if is_line => {
                Relation::Follows(Grid::line(line, usize::from(picture[2] > 1)))
            }
            Some(line)
                if shape[1] > 1
                    && [shape[0], picture[0]] == [1, 1]
                    && !from_picture.iter().any(is_turned) =>
            {
                Relation::Follows(Grid::line(line, 0))
            }
            Some(_) => Relation::Unclear,
        }
    }
}
