// What WGSL leaves undefined or lets a device round coarsely. A compiler may assume that no float is
// infinite or NaN, so those are told by their bits.

fn is_finite(bits: u32) -> bool {
    return (bits & 0x7f800000u) != 0x7f800000u;
}

fn exponential(x: f32) -> f32 {
    return select(exp(x), 0.0, x < -87.0);
}

// x = 2^n * m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
fn logarithm(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    if ((bits & 0x7f800000u) == 0u) {
        return bitcast<f32>((bits & 0x80000000u) | 0xff800000u);
    }
    if (bits >= 0x7f800000u) {
        return bitcast<f32>(select(bits | 0x7fc00000u, bits, bits == 0x7f800000u));
    }
    let n = bitcast<i32>(bits - 0x3f3504f3u) >> 23u;
    let m = bitcast<f32>(bits - (bitcast<u32>(n) << 23u));
    let s = (m - 1.0) / (m + 1.0);
    let q = s * s;
    return s * (2.0 + q * (2.0 / 3.0 + q * (2.0 / 5.0 + q * (2.0 / 7.0 + q * (2.0 / 9.0))))) + f32(n) * 0.69314718;
}

fn power(x: f32, y: f32) -> f32 {
    let is_whole = floor(y) == y;
    let size = exponential(y * logarithm(select(x, abs(x), is_whole)));
    let is_negative = (x < 0.0) & is_whole & (floor(y * 0.5) * 2.0 != y);
    return select(select(size, -size, is_negative), 1.0, (y == 0.0) | (x == 1.0));
}

fn hyperbolic_tangent(x: f32) -> f32 {
    let q = x * x;
    let series = x * (1.0 + q * (-1.0 / 3.0 + q * (2.0 / 15.0 + q * (-17.0 / 315.0 + q * (62.0 / 2835.0)))));
    let e = exponential(-2.0 * abs(x));
    let size = (1.0 - e) / (1.0 + e);
    return select(select(size, -size, x < 0.0), series, q < 0.0625);
}

fn sigmoid(x: f32) -> f32 {
    let e = exponential(-abs(x));
    return select(1.0, e, x < 0.0) / (1.0 + e);
}

// Formula 7.1.26 of Abramowitz and Stegun.
fn error_function(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.3275911 * min(abs(x), 10.0));
    let series = t * (0.2548296 + t * (-0.28449672 + t * (1.4214138 + t * (-1.4531521 + t * 1.0614054))));
    let size = 1.0 - series * exponential(-x * x);
    return select(size, -size, x < 0.0);
}

// The sine of x and so many quarter turns. A quarter turn is taken away in three parts, the first two exact.
fn sine(x: f32, quarters: i32) -> f32 {
    let n = round(x * 0.63661977);
    let r = fma(n, -7.54979e-8, fma(n, -4.837512969970703e-4, fma(n, -1.5703125, x)));
    let q = r * r;
    let odd = r * (1.0 + q * (-1.0 / 6.0 + q * (1.0 / 120.0 + q * (-1.0 / 5040.0 + q / 362880.0))));
    let even = 1.0 + q * (-0.5 + q * (1.0 / 24.0 + q * (-1.0 / 720.0 + q * (1.0 / 40320.0 - q / 3628800.0))));
    let turn = i32(n) + quarters;
    let size = select(odd, even, (turn & 1) != 0);
    return select(size, -size, (turn & 2) != 0);
}

// To the nearest, ties to even. A device's own conversion may round toward zero.
fn round_to_half(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    let size = bits & 0x7fffffffu;
    if (size >= 0x477ff000u) {
        return bitcast<f32>(select((bits & 0x80000000u) | 0x7f800000u, bits, size > 0x7f800000u));
    }
    if (size < 0x38800000u) {
        return round(x * 16777216.0) / 16777216.0;
    }
    return bitcast<f32>((bits + 0xfffu + ((bits >> 13u) & 1u)) & 0xffffe000u);
}

// Of the low 16 bits. A device's own conversion may flush the subnormal ones, which small scales are.
fn from_half(bits: u32) -> f32 {
    let tiny = f32(bits & 0x3ffu) / select(16777216.0, -16777216.0, (bits & 0x8000u) != 0u);
    return select(unpack2x16float(bits).x, tiny, (bits & 0x7c00u) == 0u);
}

// The reverse. What is too large saturates, since no loss scale could cure an activation's infinity.
fn to_half(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let rounded = round_to_half(min(abs(x), 65504.0));
    let size = select(pack2x16float(vec2(rounded, 0.0)), u32(rounded * 16777216.0), rounded < 6.103515625e-5);
    return select(size, 0x7e00u, (bits & 0x7fffffffu) > 0x7f800000u) | ((bits >> 16u) & 0x8000u);
}

// What is below 0, or NaN, stays below 0.
fn to_integer(x: f32) -> u32 {
    let is_nan = (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u;
    return bitcast<u32>(select(select(i32(x), min(i32(x), -1), x < 0.0), -1, is_nan));
}

fn stir(bits: u32) -> u32 {
    let once = (bits ^ (bits >> 16u)) * 0x7feb352du;
    return (once ^ (once >> 15u)) * 0x846ca68bu;
}

// As `RandomStream::at`.
fn random(index: u32, low_key: u32, high_key: u32) -> f32 {
    return f32(stir(stir(index ^ low_key) ^ high_key) >> 8u) * (1.0 / 16777216.0);
}
