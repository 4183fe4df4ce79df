//! A fused step's formulas, for one element.

use super::shader::{Shader, offset, put};
use crate::ir::{Binary, Unary};
use crate::program::{Formula, Map, Operand, View};

/// A thread for each element. `first` counts those before it, if the step is a slice of another.
pub fn write(shader: &mut Shader, map: &Map, first: usize) {
    let whole = View::whole(0, map.shape());
    shader.each(whole.size());
    point(shader, map, &whole, first, &|view| {
        offset("i", &Vec::from_iter(view.axes()))
    });
}

/// Reads, computes and stores. `at` gives the element's offset in a view, and `whole` numbers the elements.
/// All reads come first, so a store may land on one.
pub fn point(
    shader: &mut Shader,
    map: &Map,
    whole: &View,
    first: usize,
    at: &dyn Fn(&View) -> String,
) {
    let [is_read, is_computed] = needed(map);
    for (index, view) in map
        .operands
        .iter()
        .enumerate()
        .filter(|(index, _)| is_read[*index])
    {
        let reader = shader.reader(view);
        put!(shader.body, "let r{index} = {reader}({});", at(view));
    }
    for (index, (formula, operands)) in map
        .formulas
        .iter()
        .enumerate()
        .filter(|(index, _)| is_computed[*index])
    {
        let (x, raw) = (
            |at: usize| float(operands[at]),
            |at: usize| bits(map, operands[at]),
        );
        let value = match *formula {
            Formula::Unary(Unary::ToFloat) => format!("f32(bitcast<i32>({}))", raw(0)),
            Formula::Unary(kind) => unary(kind, &x(0)),
            Formula::Binary(kind) => binary(kind, &x(0), &x(1)),
            Formula::Select => format!("select({}, {}, {} != 0.0)", x(2), x(1), x(0)),
            Formula::Random { .. } => {
                let before = shader.word(first as u32);
                format!(
                    "random({} + {before} + {}, {}, {})",
                    raw(2),
                    at(whole),
                    raw(0),
                    raw(1)
                )
            }
        };
        put!(shader.body, "let c{index} = {value};");
    }
    for (value, view) in &map.stores {
        let writer = shader.writer(view);
        put!(
            shader.body,
            "{writer}({}, {});",
            at(view),
            bits(map, *value)
        );
    }
}

/// Which operands and which formulas lead to a result.
fn needed(map: &Map) -> [Vec<bool>; 2] {
    let (mut is_read, mut is_computed) = (
        vec![false; map.operands.len()],
        vec![false; map.formulas.len()],
    );
    let mut stack = Vec::from_iter(
        map.stores
            .iter()
            .map(|it| it.0)
            .chain(map.reductions.iter().map(|it| it.0)),
    );
    while let Some(operand) = stack.pop() {
        match operand {
            Operand::Read(index) => is_read[index] = true,
            Operand::Computed(index) if !is_computed[index] => {
                is_computed[index] = true;
                stack.extend(&map.formulas[index].1);
            }
            Operand::Computed(_) => {}
        }
    }
    [is_read, is_computed]
}

/// What is read, and any integer, is held as bits.
pub fn float(operand: Operand) -> String {
    match operand {
        Operand::Read(index) => format!("bitcast<f32>(r{index})"),
        Operand::Computed(index) => format!("c{index}"),
    }
}

fn bits(map: &Map, operand: Operand) -> String {
    match operand {
        Operand::Read(index) => format!("r{index}"),
        Operand::Computed(index) if map.formulas[index].0 == Formula::Unary(Unary::ToInteger) => {
            format!("c{index}")
        }
        Operand::Computed(index) => format!("bitcast<u32>(c{index})"),
    }
}

pub fn unary(kind: Unary, x: &str) -> String {
    let function = match kind {
        Unary::Neg => "-",
        Unary::Abs => "abs",
        Unary::Floor => "floor",
        Unary::Exp => "exponential",
        Unary::Log => "logarithm",
        Unary::Sqrt => "sqrt",
        Unary::Rsqrt => "inverseSqrt",
        Unary::Tanh => "hyperbolic_tangent",
        Unary::Sigmoid => "sigmoid",
        Unary::Erf => "error_function",
        Unary::RoundToHalf => "round_to_half",
        Unary::ToInteger => "to_integer",
        Unary::Sin => return format!("sine({x}, 0)"),
        Unary::Cos => return format!("sine({x}, 1)"),
        // Unlike `max`, this keeps a NaN for the check of the loss to find.
        Unary::Relu => return format!("select({x}, 0.0, {x} < 0.0)"),
        Unary::Relu6
        | Unary::LeakyRelu(_)
        | Unary::Elu
        | Unary::HardSwish
        | Unary::Gelu
        | Unary::ToFloat => {
            unreachable!("{kind:?} is decomposed, or takes no float")
        }
    };
    format!("{function}({x})")
}

fn binary(kind: Binary, a: &str, b: &str) -> String {
    match kind {
        Binary::Add => format!("{a} + {b}"),
        Binary::Sub => format!("{a} - {b}"),
        Binary::Mul => format!("{a} * {b}"),
        Binary::Div => format!("{a} / {b}"),
        // With a NaN, these give `a` as the CPU does, where `max` and `min` may give either.
        Binary::Max => format!("select({a}, {b}, ({a}) < ({b}))"),
        Binary::Min => format!("select({a}, {b}, ({b}) < ({a}))"),
        Binary::Pow => format!("power({a}, {b})"),
        Binary::Less => format!("f32(({a}) < ({b}))"),
        Binary::Equal => format!("f32({a} == {b})"),
    }
}
