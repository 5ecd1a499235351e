//! Instruction semantics, with the compiler as the witness: C++ expressions compiled for the GPU
//! must give what the same expressions give in Rust, whichever instructions clang chose.

use half::{bf16, f16};
use rdna_emu::{Device, Launch, Settings, Target};

use crate::support::COMPILER;

const ROWS: u32 = 2048;

/// The kernel's inputs under the names that it gives them.
#[allow(non_snake_case)]
#[derive(Clone, Copy, Debug)]
struct Inputs {
    A: u64,
    B: u64,
    C: u64,
    a: u32,
    b: u32,
    c: u32,
    x: f32,
    y: f32,
    z: f32,
    p: [f16; 2],
    q: [f16; 2],
    r: [f16; 2],
}

impl From<[u64; 3]> for Inputs {
    fn from(wide: [u64; 3]) -> Self {
        let words = wide.map(|value| value as u32);
        let ([a, b, c], [x, y, z], [p, q, r]) =
            (words, words.map(f32::from_bits), words.map(bytemuck::cast));
        Self {
            A: wide[0],
            B: wide[1],
            C: wide[2],
            a,
            b,
            c,
            x,
            y,
            z,
            p,
            q,
            r,
        }
    }
}

/// The kernel's `bits`.
trait Bits {
    fn bits(self) -> u64;
}

macro_rules! integer_bits {
    ($($integer:ty),*) => {$(
        impl Bits for $integer {
            fn bits(self) -> u64 {
                self as i128 as u64
            }
        }
    )*};
}
integer_bits!(bool, i8, u16, i16, u32, i32, u64, i64);

impl Bits for f32 {
    fn bits(self) -> u64 {
        if self.is_nan() {
            1 << 40
        } else {
            self.to_bits().into()
        }
    }
}

impl Bits for f16 {
    fn bits(self) -> u64 {
        self.to_f32().bits()
    }
}

impl Bits for [f16; 2] {
    fn bits(self) -> u64 {
        self[0].bits() * 3 + self[1].bits()
    }
}

type Case = (&'static str, fn(&Inputs) -> u64);

macro_rules! cases {
    ($i:ident: $($source:literal => $expected:expr,)*) => {
        &[$(($source, |$i: &Inputs| Bits::bits($expected)),)*]
    };
}

fn halves(a: u32, b: u32, f: fn(u16, u16) -> u16) -> u32 {
    u32::from(f(a as u16, b as u16)) | u32::from(f((a >> 16) as u16, (b >> 16) as u16)) << 16
}

/// The f16 nearest to an exact value, found by comparison so that nothing is rounded twice.
fn nearest_f16(exact: f64) -> f16 {
    let guess = f16::from_f64(exact);
    if !exact.is_finite() || exact.abs() >= 65520.0 {
        return guess;
    }
    let neighbours =
        [0, -1, 1].map(|step| f16::from_bits(guess.to_bits().wrapping_add_signed(step)));
    let distance = |value: &f16| ((value.to_f64() - exact).abs(), value.to_bits() % 2);
    neighbours
        .into_iter()
        .filter(|value| value.is_finite())
        .min_by(|a, b| distance(a).partial_cmp(&distance(b)).unwrap())
        .unwrap()
}

fn toward_zero(value: f32) -> f16 {
    let nearest = f16::from_f32(value);
    f16::from_bits(nearest.to_bits() - u16::from(nearest.to_f32().abs() > value.abs()))
}

fn fma_f16(a: f16, b: f16, c: f16) -> f16 {
    nearest_f16(a.to_f64().mul_add(b.to_f64(), c.to_f64()))
}

#[rustfmt::skip]
const INTEGERS: &[Case] = cases! { i:
    "a + b + c" => i.a.wrapping_add(i.b).wrapping_add(i.c),
    "a * b - c" => i.a.wrapping_mul(i.b).wrapping_sub(i.c),
    "(a << 3) + b" => (i.a << 3).wrapping_add(i.b),
    "(a + c) << 5" => i.a.wrapping_add(i.c) << 5,
    "(a ^ b) + c" => (i.a ^ i.b).wrapping_add(i.c),
    "a / (b | 1)" => i.a / (i.b | 1),
    "a % (b >> 9 | 1)" => i.a % (i.b >> 9 | 1),
    "i32(a) / i32(b & ~2 | 1)" => i.a as i32 / (i.b & !2 | 1) as i32,
    "u16(a) / u16(b | 1)" => i.a as u16 / (i.b | 1) as u16,
    "i32(c) / 7" => i.c as i32 / 7,
    "A / (B | 1)" => i.A / (i.B | 1),
    "i64(A) % i64(C >> 20 | 1)" => i.A as i64 % (i.C >> 20 | 1) as i64,
    "A * B + C" => i.A.wrapping_mul(i.B).wrapping_add(i.C),
    "A - B" => i.A.wrapping_sub(i.B),
    "i64(i32(a)) * i32(b) + C" => (i64::from(i.a as i32) * i64::from(i.b as i32)).wrapping_add(i.C as i64),
    "(a & 0xffffff) * (b & 0xffffff) + c" => (i.a & 0xffffff).wrapping_mul(i.b & 0xffffff).wrapping_add(i.c),
    "i64(i32(a) >> 8) * (i32(b) >> 8)" => i64::from(i.a as i32 >> 8) * i64::from(i.b as i32 >> 8),
    "A << (b & 63)" => i.A << (i.b & 63),
    "A >> (b & 63)" => i.A >> (i.b & 63),
    "i64(A) >> (b & 63)" => i.A as i64 >> (i.b & 63),
    "i32(a) >> (b & 31)" => i.a as i32 >> (i.b & 31),
    "__builtin_rotateright32(a, b)" => i.a.rotate_right(i.b),
    "(a & b) | (~a & c)" => i.a & i.b | !i.a & i.c,
    "~(a ^ c) | ~b" => !(i.a ^ i.c) | !i.b,
    "A & ~B ^ C" => i.A & !i.B ^ i.C,
    "a >> 7 & 0x1ff" => i.a >> 7 & 0x1ff,
    "i32(a << 5) >> 20" => (i.a << 5) as i32 >> 20,
    "i8(b)" => i.b as i8,
    "i16(c)" => i.c as i16,
    "a & 0xffff | b << 16" => i.a & 0xffff | i.b << 16,
    "a | 1u << 20" => i.a | 1 << 20,
    "a >> 11 & 1 ? b : c" => if i.a >> 11 & 1 == 1 { i.b } else { i.c },
    "__builtin_bswap32(a)" => i.a.swap_bytes(),
    "__builtin_bitreverse64(A)" => i.A.reverse_bits(),
    "__builtin_popcountl(A)" => i.A.count_ones(),
    "a ? __builtin_clz(a) : 32" => i.a.leading_zeros(),
    "B ? __builtin_ctzl(B) : 64" => i.B.trailing_zeros(),
    "__builtin_elementwise_add_sat(a, b)" => i.a.saturating_add(i.b),
    "__builtin_elementwise_sub_sat(a, b)" => i.a.saturating_sub(i.b),
    "__builtin_elementwise_sub_sat(i32(a), i32(b))" => (i.a as i32).saturating_sub(i.b as i32),
    "__builtin_elementwise_abs(i32(a | 1))" => ((i.a | 1) as i32).abs(),
    "__builtin_elementwise_min(__builtin_elementwise_min(a, b), c)" => i.a.min(i.b).min(i.c),
    "__builtin_elementwise_max(__builtin_elementwise_min(i32(a), i32(b)), i32(c))" => (i.a as i32).min(i.b as i32).max(i.c as i32),
    "__builtin_elementwise_min(__builtin_elementwise_max(i32(a), -5), 60)" => (i.a as i32).clamp(-5, 60),
    "i64(A) < i64(B) ? A : C" => if (i.A as i64) < i.B as i64 { i.A } else { i.C },
    "A >= C" => i.A >= i.C,
    "A == B" => i.A == i.B,
    "i64(A) > -1000" => i.A as i64 > -1000,
    "A < 0xfffffff0" => i.A < 0xffff_fff0,
    "A + 0x80000001" => i.A.wrapping_add(0x8000_0001),
    "B - 100000" => i.B.wrapping_sub(100_000),
    "i32(a) > -300" => i.a as i32 > -300,
    "a < 40000" => i.a < 40000,
    "b * -300 + -2000" => i.b.wrapping_mul(-300i32 as u32).wrapping_sub(2000),
    "i16(a) <= i16(b >> 16)" => i.a as i16 <= (i.b >> 16) as i16,
    "u16(u16(a) * u32(u16(b)) + u16(c))" => (i.a as u16).wrapping_mul(i.b as u16).wrapping_add(i.c as u16),
    "i16(i16(a) >> (b & 15))" => i.a as i16 >> (i.b & 15),
    "as<u16x2>(a) - as<u16x2>(b)" => halves(i.a, i.b, u16::wrapping_sub),
    "as<u16x2>(a) * as<u16x2>(b).yx" => halves(i.a, i.b.rotate_left(16), u16::wrapping_mul),
    "as<u16x2>(a) + u16(3)" => halves(i.a, 0, |a, _| a.wrapping_add(3)),
    "as<u16x2>(a) + u16(-3)" => halves(i.a, 0, |a, _| a.wrapping_sub(3)),
    "as<i16x2>(a) >> 3" => halves(i.a, 0, |a, _| (a as i16 >> 3) as u16),
    "__builtin_elementwise_max(as<i16x2>(a), as<i16x2>(b))" => halves(i.a, i.b, |a, b| (a as i16).max(b as i16) as u16),
};

// Adding zero to a maximum hides which zero it chose, which C++ and Rust leave open.
#[rustfmt::skip]
const FLOATS: &[Case] = cases! { i:
    "x + y" => i.x + i.y,
    "-__builtin_fabsf(x) * y" => -i.x.abs() * i.y,
    "0.5f - z" => 0.5 - i.z,
    "__builtin_fmaf(x, -y, z)" => i.x.mul_add(-i.y, i.z),
    "__builtin_fmaf(x, 1.7f, z)" => i.x.mul_add(1.7, i.z),
    "__builtin_fmaf(x, y, 1.7f)" => i.x.mul_add(i.y, 1.7),
    "x / y" => i.x / i.y,
    "1 / z" => 1.0 / i.z,
    "__builtin_sqrtf(x)" => i.x.sqrt(),
    "__builtin_fmaxf(__builtin_fmaxf(x, y), z) + 0.f" => i.x.max(i.y).max(i.z) + 0.0,
    "__builtin_fminf(__builtin_fmaxf(y, z), x) + 0.f" => i.y.max(i.z).min(i.x) + 0.0,
    "__builtin_fminf(__builtin_fmaxf(x * z, 0), 1) + 0.f" => if i.x * i.z > 0.0 { (i.x * i.z).min(1.0) } else { 0.0 },
    "__builtin_floorf(x)" => i.x.floor(),
    "__builtin_ceilf(y)" => i.y.ceil(),
    "__builtin_rintf(z)" => i.z.round_ties_even(),
    "__builtin_roundf(z)" => i.z.round(),
    "__builtin_copysignf(x, y)" => i.x.copysign(i.y),
    "__builtin_ldexpf(x, i8(b))" => (f64::from(i.x) * 2f64.powi((i.b as i8).into())) as f32,
    "x < y ? -z : z" => if i.x < i.y { -i.z } else { i.z },
    "!(x >= y)" => i.x.partial_cmp(&i.y).is_none_or(|order| order.is_lt()),
    "x != z" => i.x != i.z,
    "__builtin_islessgreater(y, z)" => i.y.partial_cmp(&i.z).is_some_and(|order| order.is_ne()),
    "__builtin_isnormal(x)" => i.x.is_normal(),
    "__builtin_isfpclass(y, 0x014)" => i.y == f32::NEG_INFINITY || i.y.is_subnormal() && i.y < 0.0,
    "float(a)" => i.a as f32,
    "float(i32(b))" => i.b as i32 as f32,
    "float(i64(A))" => i.A as i64 as f32,
    "float(u8(c >> 16))" => f32::from((i.c >> 16) as u8),
    "__builtin_fabsf(x) < 2e9f ? i32(x) : 0" => if i.x.abs() < 2e9 { i.x as i32 } else { 0 },
    "f16(x)" => f16::from_f32(i.x),
    "float(__bf16(y))" => bf16::from_f32(i.y).to_f32(),
    "__builtin_bit_cast(f16x2, __builtin_amdgcn_cvt_pkrtz(x, y))" => [toward_zero(i.x), toward_zero(i.y)],
    "p.x + q.y" => i.p[0] + i.q[1],
    "-p.y * f16(0.5)" => -i.p[1] * f16::from_f32(0.5),
    "q.x - f16(3.25)" => i.q[0] - f16::from_f32(3.25),
    "p.x / q.x" => i.p[0] / i.q[0],
    "p.y > q.x ? r.x : r.y" => if i.p[1] > i.q[0] { i.r[0] } else { i.r[1] },
    "__builtin_isinf(r.y)" => i.r[1].is_infinite(),
    "f16(i16(a))" => f16::from_f32((i.a as i16).into()),
    "f16(__builtin_fmaf16(p.x, q.y, r.x))" => fma_f16(i.p[0], i.q[1], i.r[0]),
    "__builtin_fmaf(p.y, -float(q.x), z)" => i.p[1].to_f32().mul_add(-i.q[0].to_f32(), i.z),
    "f16(__builtin_fmaf(__builtin_fabsf(r.y), y, x))" => f16::from_f32(i.r[1].to_f32().abs().mul_add(i.y, i.x)),
    "p * q.yx" => [i.p[0] * i.q[1], i.p[1] * i.q[0]],
    "p - r" => [i.p[0] - i.r[0], i.p[1] - i.r[1]],
    "q + f16(2)" => i.q.map(|half| half + f16::from_f32(2.0)),
    "r * f16x2{1.5, -3}" => [i.r[0] * f16::from_f32(1.5), i.r[1] * f16::from_f32(-3.0)],
    "__builtin_elementwise_fma(p, q, r)" => [0, 1].map(|half| fma_f16(i.p[half], i.q[half], i.r[half])),
};

/// Random bits, small numbers, ordinary floats, and the edges of every type.
fn input(random: &mut fastrand::Rng) -> u64 {
    const EDGES: [u32; 14] = [
        0,
        1,
        0x7fff_ffff,
        0x8000_0000,
        0xffff_ffff,
        0x7f80_0000,
        0xff80_0000,
        0x7f7f_ffff,
        0x0080_0000,
        0x007f_ffff,
        0x3f80_0000,
        0x477f_f000,
        0x7c00_fc00,
        0x3300_0000,
    ];
    let word = match random.u8(..5) {
        0 => EDGES[random.usize(..EDGES.len())],
        1 => ((random.f32() - 0.5) * 20.0).to_bits(),
        2 => return (random.i64(..) >> random.u32(..64)) as u64,
        _ => random.u32(..),
    };
    u64::from(random.u32(..)) << 32 | u64::from(word)
}

/// Quiets a signalling NaN, whose handling in maxima differs between the generations.
fn quiet(value: u64) -> u64 {
    if f32::from_bits(value as u32).is_nan() {
        value | 0x40_0000
    } else {
        value
    }
}

fn check(cases: &[Case], rows: u32) {
    let results: String = cases
        .iter()
        .map(|(source, _)| format!("RESULT({source}) "))
        .collect();
    let source = format!(
        "#define RESULTS {results}\n{}",
        include_str!("../kernels/expressions.hip")
    );
    let mut random = fastrand::Rng::with_seed(3);
    let inputs: Vec<[u64; 3]> = (0..rows)
        .map(|_| [(); 3].map(|()| quiet(input(&mut random))))
        .collect();
    let mut failures = Vec::new();
    // Without and with scalar floats, and with gfx12's renamed and 64-bit forms.
    for target in ["gfx1100", "gfx1151", "gfx1201"].map(|name| Target::named(name).unwrap()) {
        let object = COMPILER
            .hip(target, &source, &["-ffp-contract=off", "-w"])
            .unwrap();
        let device = Device::new(target);
        for (name, threads) in [("vector", 32), ("scalar", 1)] {
            let (input, output) = (
                device.upload(&inputs).unwrap(),
                device.allocate(8 * cases.len() * inputs.len()).unwrap(),
            );
            let launch = Launch::new([rows / threads, 1, 1], [threads, 1, 1])
                .buffer(&input)
                .buffer(&output)
                .value(cases.len() as u32);
            let kernel = object.kernel(name).unwrap();
            assert_eq!(
                kernel.unknown_instructions().unwrap(),
                [""; 0],
                "{kernel:?}"
            );
            device.run(&kernel, &launch, &Settings::default()).unwrap();
            let output = output.to_vec::<u64>();
            for (index, (source, expected)) in cases.iter().enumerate() {
                let mut rows = inputs
                    .iter()
                    .zip(output.chunks(cases.len()))
                    .map(|(&row, got)| (row, got[index], expected(&row.into())));
                if let Some((row, got, want)) = rows.find(|(_, got, want)| got != want) {
                    failures.push(format!(
                        "{kernel:?}: {source} of {row:x?} is {got:#x}, not {want:#x}"
                    ));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn integer_expressions_match_rust() {
    check(INTEGERS, ROWS);
}

#[test]
fn float_expressions_match_rust() {
    check(FLOATS, ROWS);
}

#[test]
#[ignore = "slow"]
fn expressions_match_rust_on_many_inputs() {
    check(INTEGERS, 64 * ROWS);
    check(FLOATS, 64 * ROWS);
}
