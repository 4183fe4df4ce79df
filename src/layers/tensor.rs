//! A layer's input or output: an op's result, and the order that its axes lie in.
//!
//! A model file speaks of `C:H:W`, while convolution and TFLite want the channels last. A tensor stays
//! in the order that made it until a layer asks for another, so a conv net has no transposes inside.

use anyhow::Result;

use crate::ir::{Builder, Id};

/// `[C, H, W]`, without the batch.
pub type Shape = [usize; 3];

pub fn spell([channels, height, width]: Shape) -> String {
    format!("{channels}:{height}:{width}")
}

/// The axes of a `Shape`, from the outermost in memory to the innermost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Order(pub [usize; 3]);

impl Order {
    pub const PLANAR: Self = Self([0, 1, 2]);
    pub const CHANNELS_LAST: Self = Self([1, 2, 0]);

    pub fn ending_with(axis: usize) -> Self {
        [Self::CHANNELS_LAST, Self([0, 2, 1]), Self::PLANAR][axis]
    }

    /// The first order among `tensors` that is not planar: once a net has left that, it stays away.
    pub fn shared_by(tensors: &[Tensor]) -> Self {
        let mut orders = tensors.iter().map(|tensor| tensor.order);
        orders
            .find(|&order| order != Self::PLANAR)
            .unwrap_or(Self::PLANAR)
    }

    /// Where `axis` lies, from 0.
    pub fn position(self, axis: usize) -> usize {
        self.0.iter().take_while(|&&other| other != axis).count()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    /// The batch, then the axes in `order`. Leading axes of size 1 may be left out.
    pub id: Id,
    pub shape: Shape,
    pub order: Order,
}

impl Tensor {
    /// `id` is `[batch, ..]`, with up to three more axes in this order.
    pub fn new(ops: &Builder, id: Id, order: Order) -> Self {
        let mut shape = [1; 3];
        for (&axis, &size) in order.0.iter().rev().zip(ops.shape(id)[1..].iter().rev()) {
            shape[axis] = size;
        }
        Self { id, shape, order }
    }

    /// Another value with the same shape and order.
    pub fn with(self, id: Id) -> Self {
        Self { id, ..self }
    }

    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether each axis has the size that it has in `shape`, or 1.
    pub fn broadcasts_to(&self, shape: Shape) -> bool {
        (0..3).all(|axis| self.shape[axis] == shape[axis] || self.shape[axis] == 1)
    }

    /// How many axes, beside the batch, ops should see: a vector has 1, a sequence 2, an image 3.
    pub fn rank(&self, order: Order) -> usize {
        match (order, self.shape) {
            (Order::PLANAR, [1, 1, _]) => 1,
            (Order::PLANAR, [1, _, _]) => 2,
            _ => 3,
        }
    }

    /// The value as the batch and the last `rank` axes in `order`. The others must have size 1.
    pub fn view(&self, ops: &mut Builder, order: Order, rank: usize) -> Result<Id> {
        let rows = ops.shape(self.id)[0];
        let sizes = |order: Order, rank: usize| -> Vec<usize> {
            let kept = order.0[3 - rank..].iter().map(|&axis| self.shape[axis]);
            std::iter::once(rows).chain(kept).collect()
        };
        let mut id = self.id;
        if order != self.order {
            let [a, b, c] = order.0.map(|axis| 1 + self.order.position(axis));
            id = ops.reshape(id, &sizes(self.order, 3))?;
            id = ops.transpose(id, &[0, a, b, c])?;
        }
        ops.reshape(id, &sizes(order, rank))
    }

    /// The value in `order`, with its usual number of axes.
    pub fn arranged(&self, ops: &mut Builder, order: Order) -> Result<Id> {
        self.view(ops, order, self.rank(order))
    }

    /// The value in `order`, and which of its axes is `axis` of the shape.
    pub fn along(&self, ops: &mut Builder, order: Order, axis: usize) -> Result<(Id, usize)> {
        let from_end = 3 - order.position(axis);
        let rank = self.rank(order).max(from_end);
        Ok((self.view(ops, order, rank)?, 1 + rank - from_end))
    }
}
