// Reads matrices as `panels.rs` lays them out, and adds up their products.
//
// A row is cut into groups of 32 columns, which LANES lanes take in turns. A lane adds its products
// one by one, and the lanes' sums are added in order. `matvec.wgsl` and `matmul.wgsl` both keep to
// that, so a token has the same bits from either.

const GROUPS = (COLUMNS + 31u) / 32u;

// Values.
const INPUT = 0u;
const CHOICES = 1u;
const LISTS = 2u;

// Constants. A table of four words for each panel follows, and then any biases.
const PANEL_COUNT = 0u;
const FIRST_MATRIX = 1u;
const MATRIX_COUNT = 2u;
const TABLE = 4u;

// Where a row's first word is, in the matrix of this number among those that are bound.
fn row_start(matrix: u32, panel: u32, row: u32) -> u32 {
    return (matrix * constant(PANEL_COUNT) + panel) * ROW_WORDS * 16u + row;
}

fn word(start: u32, index: u32) -> u32 {
    return weights[start + 16u * index];
}

// One of the fields of `bits` bits that begin at word `first`, in the low bits of the result.
fn field(start: u32, first: u32, bits: u32, index: u32) -> u32 {
    return word(start, first + index * bits / 32u) >> (index * bits % 32u);
}

// The step and the minimum of the sub-block that has this column.
fn scales_at(start: u32, column: u32) -> vec2<f32> {
    if FORMAT != BLOCKS {
        return vec2(1.0, 0.0);
    }
    var scales = unpack2x16float(field(start, SCALES_AT, 16u * SCALE_COUNT, column / BLOCK));
    if BLOCK != SUB_BLOCK {
        let bytes = field(start, SUB_SCALES_AT, 8u * SCALE_COUNT, column / SUB_BLOCK);
        scales *= vec2(f32(i32(bytes << 24u) >> 24u), f32((bytes >> 8u) & 255u));
    }
    return vec2(scales.x, select(0.0, scales.y, SCALE_COUNT == 2u));
}

fn spread(packed: u32, bits: u32) -> vec4<u32> {
    return (vec4(packed) >> (vec4(0u, 1u, 2u, 3u) * bits)) & vec4((1u << bits) - 1u);
}

// A product of a step and a level is exact, so these are the weights of `Tensor::read_row`.
fn dequantize(low: u32, high: u32, scales: vec2<f32>) -> vec4<f32> {
    let codes = spread(low, LOW_BITS) | (spread(high, HIGH_BITS) << vec4(LOW_BITS));
    var levels = vec4<f32>(vec4<i32>(codes) - i32(ZERO));
    if HAS_CODEBOOK {
        levels = vec4(CODEBOOK[codes.x], CODEBOOK[codes.y], CODEBOOK[codes.z], CODEBOOK[codes.w]);
    }
    return fma(levels, vec4(scales.x), vec4(-scales.y));
}

fn four_floats(start: u32, quad: u32) -> vec4<f32> {
    if FORMAT == F32 {
        let at = 4u * quad;
        let words = vec4(word(start, at), word(start, at + 1u), word(start, at + 2u), word(start, at + 3u));
        return bitcast<vec4<f32>>(words);
    }
    let pair = vec2(word(start, 2u * quad), word(start, 2u * quad + 1u));
    if FORMAT == F16 {
        return vec4(unpack2x16float(pair.x), unpack2x16float(pair.y));
    }
    return bitcast<vec4<f32>>((pair.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
}

// The weights from column 8 × `eight` on.
fn eight_weights(start: u32, eight: u32, scales: vec2<f32>) -> mat2x4<f32> {
    if FORMAT != BLOCKS {
        return mat2x4(four_floats(start, 2u * eight), four_floats(start, 2u * eight + 1u));
    }
    var low = vec2(field(start, 0u, 8u * LOW_BITS, eight));
    if LOW_BITS == 8u {
        low.y = word(start, 2u * eight + 1u);
    } else {
        low.y >>= 4u * LOW_BITS % 32u;
    }
    var high = 0u;
    if HIGH_BITS > 0u {
        high = field(start, HIGH_AT, 8u * HIGH_BITS, eight);
    }
    return mat2x4(dequantize(low.x, high, scales), dequantize(low.y, high >> (4u * HIGH_BITS), scales));
}

// A choice is one token's use of one matrix. Only with experts or heads does a token have several.
fn input_start(choice: u32) -> u32 {
    return region(INPUT) + choice / SHARING * COLUMNS;
}

fn four_inputs(start: u32, column: u32) -> vec4<f32> {
    let at = start + column;
    if COLUMNS % 32u == 0u {
        return vec4(arena[at], arena[at + 1u], arena[at + 2u], arena[at + 3u]);
    }
    let inside = min(column + vec4(0u, 1u, 2u, 3u), vec4(COLUMNS - 1u));
    let inputs = vec4(arena[start + inside.x], arena[start + inside.y], arena[start + inside.z], arena[start + inside.w]);
    return select(inputs, vec4(0.0), column + vec4(0u, 1u, 2u, 3u) != inside);
}

fn write_result(choice: u32, panel: u32, row: u32, product: f32) {
    let entry = TABLE + 4u * panel;
    let width = constant(entry + 1u);
    let channel = constant(entry + 2u) + row;
    if channel >= width {
        return;
    }
    let at = region(constant(entry)) + choice * width + channel;
    var result = product;
    if ACCUMULATES {
        result += arena[at];
    }
    if HAS_BIAS {
        result += parameter(TABLE + 4u * constant(PANEL_COUNT) + 16u * panel + row);
    }
    arena[at] = soft_cap(result, SOFT_CAP);
}
