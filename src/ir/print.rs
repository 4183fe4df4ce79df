//! Ops and graphs as text.

use std::fmt::{self, Display, Formatter};

use super::graph::Scoring;
use super::op::{Element, ParamRef, Part};
use super::{Graph, Id, Op, Window};

impl Op {
    /// The op's kind, without its settings.
    pub fn name(&self) -> String {
        let debug = match self {
            Op::Const(_) => "Const".to_owned(),
            Op::Unary(kind) => format!("{kind:?}"),
            Op::Binary(kind) => format!("{kind:?}"),
            Op::Reduce { kind, .. } => format!("Reduce{kind:?}"),
            Op::Pool { kind, .. } => format!("{kind:?}Pool"),
            Op::PoolGrad { kind, .. } => format!("{kind:?}PoolGrad"),
            other => format!("{other:?}"),
        };
        debug
            .chars()
            .take_while(char::is_ascii_alphanumeric)
            .collect()
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str(&self.name())?;
        match self {
            Op::Input(slot) => write!(f, " {slot}"),
            Op::Knob(knob) => write!(f, " {knob:?}"),
            Op::Param(param) => write!(f, " {param}"),
            Op::Const(values) if values.0.len() <= 4 => write!(f, " {:?}", values.0),
            Op::Transpose(axes) | Op::Reduce { axes, .. } | Op::Norm { axes, .. } => {
                write!(f, " {axes:?}")
            }
            Op::Slice { axis, start, step } => write!(f, " axis {axis} from {start} by {step}"),
            Op::Concat { axis } | Op::Gather { axis, .. } | Op::ScatterAdd { axis, .. } => {
                write!(f, " axis {axis}")
            }
            Op::Loop(looped) => write!(f, " of {looped:?}"),
            Op::Last(index) => write!(f, " {index}"),
            Op::Stacked(of) => write!(f, " {of}"),
            Op::Pad { amounts, .. } => write!(f, " {amounts:?}"),
            Op::Conv { window, groups }
            | Op::ConvTranspose { window, groups }
            | Op::ConvFilterGrad { window, groups } => {
                write!(f, " {window} groups {groups}")
            }
            Op::Pool { window, .. } | Op::PoolGrad { window, .. } => write!(f, " {window}"),
            _ => Ok(()),
        }
    }
}

impl Display for Window {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self {
            size,
            stride,
            dilation,
            pad_before,
            pad_after,
        } = self;
        write!(
            f,
            "{size:?} stride {stride:?} dilation {dilation:?} pad {pad_before:?}{pad_after:?}"
        )
    }
}

impl Display for ParamRef {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self.part {
            Part::Values => write!(f, "{}", self.weight),
            part => write!(f, "{}.{part:?}", self.weight),
        }
    }
}

impl Display for Id {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl Display for Graph {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let list = |ids: &[Id]| ids.iter().map(Id::to_string).collect::<Vec<_>>().join(", ");
        for (id, node) in self.iter() {
            let element = if node.element == Element::Integer {
                "i32 "
            } else {
                ""
            };
            writeln!(
                f,
                "{id} = {} ({}) : {element}{:?}  # {}",
                node.op,
                list(&node.inputs),
                node.shape,
                self.layer_name(id)
            )?;
            if let Op::Loop(looped) = &node.op {
                for line in looped.body.to_string().lines() {
                    writeln!(f, "    {}", line.split("  # ").next().unwrap_or(line))?;
                }
            }
        }
        for (param, value) in &self.updates {
            writeln!(f, "update {param} = {value}")?;
        }
        let Scoring {
            loss,
            objective,
            overflow,
            ..
        } = self.scoring;
        for (name, id) in [
            ("loss", loss),
            ("objective", objective),
            ("overflow", overflow),
        ] {
            id.map_or(Ok(()), |id| writeln!(f, "{name} {id}"))?;
        }
        writeln!(f, "outputs {}", list(&self.outputs))
    }
}
