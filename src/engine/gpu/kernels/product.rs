//! A product: in tiles that pass through a workgroup's memory, or with a thread for each sum.

use super::map::unary;
use super::shader::{Shader, offset, put};
use crate::engine::gpu::rewrites::{Factor, Group, Linear, Product};
use crate::engine::gpu::tuning::Tile;
use crate::ir::Unary;

const SIDES: [(&str, Group); 2] = [("left", Group::Rows), ("right", Group::Columns)];

pub fn write(shader: &mut Shader, product: &Product) {
    for ((name, _), factor) in SIDES.into_iter().zip([&product.a, &product.b]) {
        let reader = shader.reader(&factor.view);
        put!(
            shader.declarations,
            "fn {name}(at: u32, is_there: bool) -> f32 {{ return select(0.0, bitcast<f32>({reader}(select(0u, at, is_there))), is_there); }}"
        );
    }
    declare_finish(shader, product);
    match product.tile {
        Some(tile) => tiled(shader, product, tile),
        None => direct(shader, product),
    }
}

/// Finds a factor's elements. An offset is a sum of one term for each group of axes, and so is each index
/// that may leave its range; so what does not change along the depth is worked out once.
struct Finder<'a> {
    product: &'a Product,
    /// The offset, then those indices.
    sums: Vec<Linear>,
    limits: Vec<usize>,
}

impl<'a> Finder<'a> {
    fn new(product: &'a Product, factor: &Factor) -> Self {
        let indices = factor
            .indices
            .iter()
            .copied()
            .zip(factor.view.shape.iter().copied());
        let (guarded, limits): (Vec<_>, _) = indices
            .filter(|&(index, size)| !product.axes.stays_within(index, size))
            .unzip();
        Self {
            product,
            sums: [vec![Linear::offset(&factor.view, &factor.indices)], guarded].concat(),
            limits,
        }
    }

    /// Declares `NAME_0` and on: the terms of these groups, at these indices. The depth's come without the constants.
    fn declare(&self, text: &mut String, name: &str, indices: &[(Group, &str)]) {
        for (number, &sum) in self.sums.iter().enumerate() {
            let term = |&(group, index): &(Group, &str)| {
                offset(index, &self.product.axes.steps(sum, group))
            };
            let constant = if indices[0].0 == Group::Depth {
                0
            } else {
                sum.constant as u32
            };
            put!(
                text,
                "let {name}_{number} = {} + {constant}u;",
                Vec::from_iter(indices.iter().map(term)).join(" + ")
            );
        }
    }

    /// The offset that these declared terms add up to, and whether it and all of `checks` are in range.
    fn join(&self, names: &[&str], checks: &[Option<String>]) -> [String; 2] {
        let sum = |number: usize| {
            Vec::from_iter(names.iter().map(|name| format!("{name}_{number}"))).join(" + ")
        };
        let guards = self
            .limits
            .iter()
            .enumerate()
            .map(|(at, limit)| format!("({} < {limit}u)", sum(at + 1)));
        let all = guards.chain(checks.iter().flatten().cloned());
        [
            sum(0),
            all.fold("true".to_owned(), |all, check| format!("{all} & {check}")),
        ]
    }
}

/// That `index` is within the group, unless tiles of that length fill it exactly.
fn edge(product: &Product, group: Group, index: &str, length: usize) -> Option<String> {
    let size = product.axes.size(group);
    (!size.is_multiple_of(length)).then(|| format!("({index} < {size}u)"))
}

/// `finish` takes a sum through the epilogue, and stores it if it has a place.
fn declare_finish(shader: &mut Shader, product: &Product) {
    let Product { out, epilogue, .. } = product;
    let indices = [
        (Group::Part, "part"),
        (Group::Batch, "batch"),
        (Group::Rows, "row"),
        (Group::Columns, "column"),
    ];
    let (mut text, finder) = (String::new(), Finder::new(product, out));
    finder.declare(&mut text, "out", &indices);
    let [height, width] = product.tile.map_or([1, 1], |tile| tile.size);
    let edges = [
        edge(product, Group::Rows, "row", height),
        edge(product, Group::Columns, "column", width),
    ];
    let [at, is_there] = finder.join(&["out"], &edges);
    put!(text, "if (!({is_there})) {{ return; }}\nvar value = sum;");
    if let Some(factor) = &epilogue.factor {
        put!(
            text,
            "value *= bitcast<f32>({}(0u));",
            shader.reader(factor)
        );
    }
    if epilogue.negate {
        put!(text, "value = -value;");
    }
    if let Some(addend) = &epilogue.addend {
        let sums = vec![Linear::offset(addend, &out.indices)];
        Finder { sums, ..finder }.declare(&mut text, "addend", &indices);
        put!(
            text,
            "value += bitcast<f32>({}(addend_0));",
            shader.reader(addend)
        );
    }
    if epilogue.relu {
        put!(text, "value = {};", unary(Unary::Relu, "value"));
    }
    put!(
        text,
        "{}({at}, bitcast<u32>(value));",
        shader.writer(&out.view)
    );
    put!(
        shader.declarations,
        "fn finish(part: u32, batch: u32, row: u32, column: u32, sum: f32) {{\n{text}}}"
    );
}

/// Opens the loop of `k` over this part's share of the depth.
fn open_depth(body: &mut String, product: &Product, depth: &str, step: usize) {
    let length = product
        .axes
        .size(Group::Depth)
        .div_ceil(product.axes.size(Group::Part))
        .next_multiple_of(step);
    put!(body, "let end = min({depth}, (part + 1u) * {length}u);");
    put!(
        body,
        "for (var k = part * {length}u; k < end; k += {step}u) {{"
    );
}

fn direct(shader: &mut Shader, product: &Product) {
    // A depthwise convolution's channels are its batch, and neighbours in memory.
    let order = [
        ("part", Group::Part),
        ("row", Group::Rows),
        ("batch", Group::Batch),
        ("column", Group::Columns),
    ];
    let axes = order.map(|(name, group)| (name, product.axes.size(group)));
    shader.each(axes.iter().map(|(_, size)| size).product());
    shader.unravel("i", &axes);
    let depth = shader.bound(product.axes.size(Group::Depth));
    let (body, [a, b]) = (
        &mut shader.body,
        [&product.a, &product.b].map(|factor| Finder::new(product, factor)),
    );
    a.declare(body, "a", &[(Group::Batch, "batch"), (Group::Rows, "row")]);
    b.declare(
        body,
        "b",
        &[(Group::Batch, "batch"), (Group::Columns, "column")],
    );
    put!(body, "var sum = 0.0;");
    open_depth(body, product, &depth, 1);
    a.declare(body, "ak", &[(Group::Depth, "k")]);
    b.declare(body, "bk", &[(Group::Depth, "k")]);
    let [left, right] = [a.join(&["a", "ak"], &[]), b.join(&["b", "bk"], &[])]
        .map(|arguments| arguments.join(", "));
    put!(body, "sum += left({left}) * right({right}); }}");
    put!(body, "finish(part, batch, row, column, sum);");
}

/// The text by which a workgroup's threads bring one operand's values for a tile into `NAME_tile`, which
/// is `[depth, quads + 1]` vectors of four rows or columns. The one to spare keeps rows out of each other's banks.
#[derive(Default)]
struct Loading {
    before_loop: String,
    reads: String,
    stores: String,
}

impl Loading {
    fn add(&mut self, product: &Product, tile: Tile, side: usize) {
        let ((name, group), factor) = (SIDES[side], [&product.a, &product.b][side]);
        let (finder, quads, threads) = (
            Finder::new(product, factor),
            tile.size[side] / 4,
            tile.threads(),
        );
        let nearest = |group| {
            let steps = product.axes.steps(finder.sums[0], group);
            steps
                .iter()
                .rfind(|(size, _)| *size > 1)
                .map_or(usize::MAX, |(_, step)| step.unsigned_abs())
        };
        // Neighbouring threads read along whichever lies closer in memory.
        let is_along_depth = nearest(Group::Depth) <= nearest(group);
        for pass in 0..(quads * tile.depth).div_ceil(threads) {
            let own = format!("{name}{pass}");
            let (inner, outer) = if is_along_depth {
                (tile.depth, quads)
            } else {
                (quads, tile.depth)
            };
            // With more threads than vectors, the spare ones read the others' and store nothing.
            let [fast, slow] = [
                format!("local % {inner}u"),
                format!(
                    "(local / {inner}u + {}u) % {outer}u",
                    pass * threads / inner
                ),
            ];
            let (level, quad) = if is_along_depth {
                (fast, slow)
            } else {
                (slow, fast)
            };
            put!(
                self.before_loop,
                "let {own}_level = {level}; let {own}_quad = {quad};"
            );
            let k = format!("{own}_k");
            put!(self.reads, "let {k} = k + {own}_level;");
            finder.declare(&mut self.reads, &k, &[(Group::Depth, &k)]);
            let values = [0, 1, 2, 3].map(|lane| {
                let index = format!("{own}_at{lane}");
                put!(
                    self.before_loop,
                    "let {index} = {name}_first + {own}_quad * 4u + {lane}u;"
                );
                finder.declare(
                    &mut self.before_loop,
                    &index,
                    &[(Group::Batch, "batch"), (group, &index)],
                );
                let edges = [
                    edge(product, group, &index, tile.size[side]),
                    edge(product, Group::Depth, &k, tile.depth),
                ];
                format!("{name}({})", finder.join(&[&index, &k], &edges).join(", "))
            });
            put!(self.reads, "let {own} = vec4({});", values.join(", "));
            put!(
                self.stores,
                "if (local < {}u) {{ {name}_tile[{own}_level * {}u + {own}_quad] = {own}; }}",
                quads * tile.depth,
                quads + 1
            );
        }
    }
}

fn tiled(shader: &mut Shader, product: &Product, tile: Tile) {
    put!(shader.declarations, "// {tile:?}");
    let tiles = [0, 1].map(|side| product.axes.size(SIDES[side].1).div_ceil(tile.size[side]));
    let [parts, batch] = [Group::Part, Group::Batch].map(|group| product.axes.size(group));
    shader.grid(parts * batch * tiles[0] * tiles[1], tile.threads());
    shader.unravel(
        "group",
        &[
            ("part", parts),
            ("batch", batch),
            ("left_number", tiles[0]),
            ("right_number", tiles[1]),
        ],
    );
    // A thread's quads lie `across` apart, so that neighbouring threads have neighbouring ones.
    let across = [0, 1].map(|side| tile.size[side] / tile.block[side]);
    shader.unravel(
        "local",
        &[("left_own", across[0]), ("right_own", across[1])],
    );
    let [levels, turns] = [tile.depth, tile.block[0]].map(|count| shader.bound(count));
    let depth = shader.bound(product.axes.size(Group::Depth));
    let (body, mut loading, mut operands) = (&mut shader.body, Loading::default(), String::new());
    for (side, (name, _)) in SIDES.into_iter().enumerate() {
        let row = tile.size[side] / 4 + 1;
        put!(
            shader.declarations,
            "var<workgroup> {name}_tile: array<vec4<f32>, {}>;",
            tile.depth * row
        );
        put!(
            body,
            "let {name}_first = {name}_number * {}u;",
            tile.size[side]
        );
        loading.add(product, tile, side);
        for quad in 0..tile.block[side] / 4 {
            put!(
                operands,
                "let {name}_four{quad} = {name}_tile[level * {row}u + {name}_own + {}u];",
                quad * across[side]
            );
        }
    }
    let sums = Vec::from_iter(
        (0..tile.block[0]).flat_map(|row| (0..tile.block[1] / 4).map(move |quad| (row, quad))),
    );
    *body += &loading.before_loop;
    sums.iter()
        .for_each(|(row, quad)| put!(body, "var sum{row}_{quad} = vec4(0.0);"));
    open_depth(body, product, &depth, tile.depth);
    put!(
        body,
        "{}workgroupBarrier();\n{}workgroupBarrier();",
        loading.reads,
        loading.stores
    );
    put!(
        body,
        "for (var level = 0u; level < {levels}; level++) {{\n{operands}"
    );
    for (row, quad) in &sums {
        put!(
            body,
            "sum{row}_{quad} += left_four{}[{}] * right_four{quad};",
            row / 4,
            row % 4
        );
    }
    put!(body, "}} }}");
    put!(body, "for (var turn = 0u; turn < {turns}; turn++) {{");
    store_row(body, tile, across);
    put!(body, "}}");
}

/// One turn of a loop over the block's rows, since a copy of the epilogue for every sum takes long to compile.
/// It moves the rows up by one, because an array with a varying index would leave the registers.
fn store_row(body: &mut String, tile: Tile, across: [usize; 2]) {
    let [rows, quads] = [tile.block[0], tile.block[1] / 4];

    put!(
        body,
        "let row = left_first + (left_own + turn / 4u * {}u) * 4u + turn % 4u;",
        across[0]
    );
    for quad in 0..quads {
        for lane in 0..4 {
            let column = format!(
                "right_first + right_own * 4u + {}u",
                quad * 4 * across[1] + lane
            );
            put!(
                body,
                "finish(part, batch, row, {column}, sum0_{quad}[{lane}]);"
            );
        }
        (1..rows).for_each(|row| put!(body, "sum{}_{quad} = sum{row}_{quad};", row - 1));
    }
}
