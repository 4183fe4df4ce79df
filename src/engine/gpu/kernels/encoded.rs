//! Reads a frozen weight in the type that it is held in, laid out as `Encoded::words` gives it.

use crate::weights::{Role, TensorType, WeightSpec};

/// Declares `NAME_value`, from an element's number to its value. `NAME_word` gives the weight's words.
pub fn decoder(name: &str, spec: &WeightSpec) -> String {
    let [_, columns] = spec.matrix_shape();
    let byte = |at: &str| format!("extractBits({name}_word(({at}) / 4u), ({at}) % 4u * 8u, 8u)");
    let mut helper = String::new();
    let value = match spec.dtype {
        TensorType::Fp32 | TensorType::Fp16 => {
            format!("return from_half({name}_word(at / 2u) >> (at % 2u * 16u));")
        }
        TensorType::Q4_0 | TensorType::Q4K | TensorType::Q6K => {
            let (length, bytes) = (spec.dtype.block_length(), spec.dtype.block_bytes());
            // A kernel's blocks run down its columns, and their bytes are interleaved.
            let (along, first, step) = match spec.role {
                Role::Table => ("column", format!("at / {length}u * {bytes}u"), 1),
                _ => (
                    "row",
                    format!("row / {length}u * {}u + column", bytes * columns),
                    columns,
                ),
            };
            let own_byte = byte(&format!("block + at * {step}u"));
            let value = in_block(spec.dtype).replace("byte(", &format!("{name}_byte(block, "));
            helper =
                format!("fn {name}_byte(block: u32, at: u32) -> u32 {{ return {own_byte}; }}\n");
            format!("let block = {first}; let e = {along} % {length}u; {value}")
        }
        dtype => affine(name, dtype),
    };
    format!(
        "{helper}fn {name}_value(at: u32) -> f32 {{ let row = at / {columns}u; let column = at % {columns}u; {value} }}\n"
    )
}

/// Element `e` of a block of ggml.
fn in_block(dtype: TensorType) -> &'static str {
    match dtype {
        TensorType::Q4_0 => {
            "let code = extractBits(byte(2u + e % 16u), e / 16u * 4u, 4u);
            return from_half(byte(0u) | (byte(1u) << 8u)) * (f32(code) - 8.0);"
        }
        TensorType::Q4K => {
            "let g = e / 32u;
            let early = vec2(byte(4u + g % 4u), byte(8u + g % 4u));
            let low = byte(12u + g % 4u);
            let late = vec2(low & 15u, low >> 4u) | ((early >> vec2(6u)) << vec2(4u));
            let pair = vec2<f32>(select(late, early & vec2(63u), g < 4u));
            let code = extractBits(byte(16u + e / 64u * 32u + e % 32u), g % 2u * 4u, 4u);
            let scale = from_half(byte(0u) | (byte(1u) << 8u)) * pair.x;
            return scale * f32(code) - from_half(byte(2u) | (byte(3u) << 8u)) * pair.y;"
        }
        _ => {
            "let low = extractBits(byte(e / 128u * 64u + e % 64u), e / 64u % 2u * 4u, 4u);
            let high = extractBits(byte(128u + e / 128u * 32u + e % 32u), e / 32u % 4u * 2u, 2u);
            let steps = f32(extractBits(i32(byte(192u + e / 16u)), 0u, 8u));
            return from_half(byte(208u) | (byte(209u) << 8u)) * steps * (f32(low | (high << 4u)) - 32.0);"
        }
    }
}

/// The weight's own first words say what has a scale, since its file decides that.
fn affine(name: &str, dtype: TensorType) -> String {
    let (bits, kind) = (
        dtype.code_bits(),
        if dtype.is_signed() { "i32" } else { "u32" },
    );
    // Of two 4-bit codes, the first is the high nibble.
    let (per_word, turn) = (32 / bits, usize::from(bits == 4));
    format!(
        "let channel = 3u + 2u * (row * {name}_word(0u) + column * {name}_word(1u));
        let codes = bitcast<{kind}>({name}_word({name}_word(2u) + at / {per_word}u));
        let code = extractBits(codes, (at ^ {turn}u) % {per_word}u * {bits}u, {bits}u);
        return bitcast<f32>({name}_word(channel)) * (f32(code) - f32({name}_word(channel + 1u)));"
    )
}
