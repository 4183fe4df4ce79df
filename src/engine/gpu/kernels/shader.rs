//! A shader as it is written: the pages that it binds, how it reaches a view, and its grid.
//!
//! Sizes and strides are in the text. Where a view starts is in a table beside it, so that the steps of a
//! recurrence share one shader. No text of the user's is ever in one.

use super::encoded;
use crate::engine::gpu::heaps::{Heap, Page, Places, status};
use crate::engine::gpu::limits::Limits;
use crate::engine::gpu::tuning::THREADS;
use crate::ir::Part;
use crate::program::{Storage, View};

pub const TABLE_WORDS: usize = 256;

/// Appends a line to a `String`.
macro_rules! put {
    ($text:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        $text.push_str(&line);
        $text.push('\n');
    }};
}
pub(super) use put;

/// One dispatch.
pub struct Launch {
    pub text: String,
    /// In the order of their bindings, which follow the table's.
    pub pages: Vec<Page>,
    pub table: Vec<u32>,
    pub groups: [u32; 2],
    /// Of the views that it reads and writes, each counted once.
    pub bytes_moved: u64,
}

pub struct Shader<'a, 'b> {
    /// What comes before the entry point, and what is inside it.
    pub declarations: String,
    pub body: String,
    /// The entry point has `subgroup`, `subgroups` and `in_subgroup` too.
    pub uses_subgroups: bool,
    pub limits: &'a Limits,
    places: &'a mut Places<'b>,
    pages: Vec<Page>,
    table: Vec<u32>,
    threads: usize,
    groups: [usize; 2],
    bytes_moved: u64,
}

impl<'a, 'b> Shader<'a, 'b> {
    pub fn new(places: &'a mut Places<'b>, limits: &'a Limits) -> Self {
        Self {
            declarations: String::new(),
            body: String::new(),
            uses_subgroups: false,
            limits,
            places,
            pages: Vec::new(),
            table: Vec::new(),
            threads: 1,
            groups: [1, 1],
            bytes_moved: 0,
        }
    }

    /// Starts the body. Each thread has `group`, and `local` within it.
    pub fn grid(&mut self, groups: usize, threads: usize) {
        let height = groups.div_ceil(self.limits.groups_per_axis);
        let width = groups.div_ceil(height);
        (self.groups, self.threads) = ([width, height], threads);
        put!(self.body, "let group = place.y * {width}u + place.x;");
        if width * height > groups {
            put!(self.body, "if (group >= {groups}u) {{ return; }}");
        }
    }

    /// Starts the body, with one thread for each `i` below `count`.
    pub fn each(&mut self, count: usize) {
        self.grid(count.div_ceil(THREADS), THREADS);
        put!(self.body, "let i = group * {THREADS}u + local;");
        put!(self.body, "if (i >= {count}u) {{ return; }}");
    }

    /// Names the index on each of these axes, outermost first, of the element number `index`.
    pub fn unravel(&mut self, index: &str, axes: &[(&str, usize)]) {
        let mut below = 1;
        for (name, size) in axes.iter().rev() {
            put!(self.body, "let {name} = {index} / {below}u % {size}u;");
            below *= size;
        }
    }

    /// A value that the text does not show.
    pub fn word(&mut self, value: u32) -> String {
        self.table.push(value);
        let at = self.table.len() - 1;
        format!("table[{}][{}]", at / 4, at % 4)
    }

    /// A loop's bound. A software device does not see it, since unrolling would only make its compiling slow.
    pub fn bound(&mut self, count: usize) -> String {
        if self.limits.is_software {
            self.word(count as u32)
        } else {
            format!("{count}u")
        }
    }

    fn page(&mut self, page: Page) -> String {
        let known = self.pages.iter().position(|&it| it == page);
        let binding = known.unwrap_or_else(|| {
            self.pages.push(page);
            self.pages.len() - 1
        });
        format!("page{binding}")
    }

    pub fn status(&mut self, word: usize) -> String {
        format!("{}[{word}]", self.page((Heap::Status, 0)))
    }

    /// Statements that do `act` with the word at `at` words from `first`, which lies within `words`.
    fn reach(
        &mut self,
        heap: Heap,
        first: usize,
        words: [usize; 2],
        act: impl Fn(&str) -> String,
    ) -> String {
        let size = self.limits.page;
        let (lowest, highest) = (words[0] / size, (words[1] - 1) / size);
        let mut text = format!(
            "let word = {} + at;\n",
            self.word((first - lowest * size) as u32)
        );
        for index in lowest..=highest {
            let (page, start) = (self.page((heap, index)), (index - lowest) * size);
            let action = act(&format!("{page}[word - {start}u]"));
            match index < highest {
                true => put!(text, "if (word < {}u) {{ {action} }}", start + size),
                false => text += &action,
            }
        }
        text
    }

    fn reach_view(&mut self, view: &View, act: impl Fn(&str) -> String) -> String {
        let ((heap, words), span) = (self.places.of(view.buffer), view.span());
        self.bytes_moved += 4 * view.without_repeats().size().min(span.len()) as u64;
        let ends = [span.start, span.end].map(|end| words.start + end as usize);
        self.reach(heap, words.start + view.offset, ends, act)
    }

    /// Declares a function from the offset of one of the view's elements, counted from its first, to its bits.
    pub fn reader(&mut self, view: &View) -> String {
        let (name, buffer) = (
            format!("read{}", self.table.len()),
            &self.places.buffers[view.buffer],
        );
        let give = |word: &str| format!("return {word};");
        let body = match (buffer.literal(view), &buffer.storage) {
            // A shader's text cannot hold an infinity.
            (Some(value), _) => give(&self.word(value.to_bits())),
            (_, &Storage::Encoded(weight)) => {
                let (heap, words) = self.places.of(view.buffer);
                self.bytes_moved += 4 * words.len() as u64;
                let raw = self.reach(heap, words.start, [words.start, words.end], give);
                put!(
                    self.declarations,
                    "fn {name}_word(at: u32) -> u32 {{ {raw} }}"
                );
                self.declarations += &encoded::decoder(&name, &self.places.specs[weight]);
                give(&format!(
                    "bitcast<u32>({name}_value({} + at))",
                    self.word(view.offset as u32)
                ))
            }
            _ => self.reach_view(view, give),
        };
        put!(self.declarations, "fn {name}(at: u32) -> u32 {{ {body} }}");
        name
    }

    /// The same, from an offset and the bits to put there.
    pub fn writer(&mut self, view: &View) -> String {
        let (name, mut gate) = (format!("write{}", self.table.len()), String::new());
        if let Storage::Param(param) = self.places.buffers[view.buffer].storage
            && !matches!(param.part, Part::GradientSum(_))
        {
            put!(
                gate,
                "if ({} != 0u) {{ return; }}",
                self.status(status::STOPPED)
            );
            put!(
                gate,
                "if (!is_finite(bits)) {{ {} = 1u; }}",
                self.status(status::RUINED)
            );
        }
        let body = self.reach_view(view, |word| format!("{word} = bits; return;"));
        put!(
            self.declarations,
            "fn {name}(at: u32, bits: u32) {{ {gate}{body} }}"
        );
        name
    }

    /// `None` if it is beyond the device's limits.
    pub fn finish(self) -> Option<Launch> {
        let Self {
            declarations,
            body,
            pages,
            table,
            threads,
            groups,
            limits,
            ..
        } = self;
        if pages.len() > limits.bindings
            || table.len() > TABLE_WORDS
            || groups[1] > limits.groups_per_axis
        {
            return None;
        }
        let mut text = String::new();
        put!(
            text,
            "@group(0) @binding(0) var<uniform> table: array<vec4<u32>, {}>;",
            TABLE_WORDS / 4
        );
        // All are writable, since a page cannot be bound in both ways, and words, so that copying keeps every bit.
        for index in 0..pages.len() {
            put!(
                text,
                "@group(0) @binding({}) var<storage, read_write> page{index}: array<u32>;",
                index + 1
            );
        }
        let subgroups = match self.uses_subgroups {
            true => {
                ", @builtin(subgroup_id) subgroup: u32, @builtin(num_subgroups) subgroups: u32, @builtin(subgroup_invocation_id) in_subgroup: u32"
            }
            false => "",
        };
        put!(text, "{declarations}@compute @workgroup_size({threads})");
        put!(
            text,
            "fn main(@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) local: u32{subgroups}) {{\n{body}}}"
        );
        Some(Launch {
            text,
            pages,
            table,
            groups: groups.map(|count| count as u32),
            bytes_moved: self.bytes_moved,
        })
    }
}

/// The offset of the element number `index` over these axes, each a size and a stride, outermost first.
/// A stride below 0 wraps round, as the sum then does.
pub fn offset(index: &str, axes: &[(usize, isize)]) -> String {
    let mut runs: Vec<(usize, isize)> = Vec::new();
    for &(size, stride) in axes.iter().rev().filter(|(size, _)| *size > 1) {
        match runs.last_mut() {
            Some((length, step)) if *step * *length as isize == stride => *length *= size,
            _ => runs.push((size, stride)),
        }
    }
    let (mut terms, mut below) = (Vec::new(), 1);
    for (at, &(size, stride)) in runs.iter().enumerate() {
        let wrap = if at + 1 < runs.len() {
            format!(" % {size}u")
        } else {
            String::new()
        };
        if stride != 0 {
            terms.push(format!("{index} / {below}u{wrap} * {}u", stride as u32));
        }
        below *= size;
    }
    if terms.is_empty() {
        "0u".to_owned()
    } else {
        terms.join(" + ")
    }
}

/// The offset of the element with these indices.
pub fn offset_at(view: &View, indices: &[&str]) -> String {
    let terms = indices
        .iter()
        .zip(&view.strides)
        .map(|(index, &stride)| format!("{index} * {}u", stride as u32));
    Vec::from_iter(terms).join(" + ")
}
