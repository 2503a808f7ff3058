"""The device functions that load a tile of a quantized matrix and decode it.

A `matrix` is the tuple (the result of `tensors_of`, expert, first row), and P is its `Packing`. A tile has BN rows of
BK columns. A thread reads them in vectors of 16 weights, which share a scale, or in a GEMM two such vectors at a time:
P.span weights. While it is decoded, a tile is a tuple of tensors [BN, BK / P.span], one for each place in a span.

Every load is flat, and is contiguous for no more than a span. That leaves Triton one layout to choose, in which a
thread has the codes, the scales and the inputs of its vectors, so that nothing goes through shared memory. Triton gives
loads of one shape the same layout, so those of the codes and of the scales have one and two more axes of size 1.

The codes are decoded with integer instructions, except FP8 from SM89 on. With its bits moved to their places in an fp32
number, a code is a power of two too small, and often subnormal, which costs a GPU nothing.
"""

# Tuples grow in unrolled loops, and Triton takes no annotation for that.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from qwen_gdn.kernels import descriptors
from qwen_gdn.kernels.triton.maths import divides
from qwen_gdn.kernels.triton.packing import Packing

VECTOR = tl.constexpr(descriptors.VECTOR)
NVFP4_SHORTFALL = tl.constexpr(8)  # see `gemm_operand`


@triton.constexpr_function
def power_of_two(exponent: int) -> float:
    return 2.0**exponent


@triton.constexpr_function
def deficit(packing: Packing) -> int:
    """The exponent of the factor by which the results of `raw_weights` are too small."""
    return 0 if packing.converts else {"dense": 0, "fp8": 120, "nvfp4": 126, "int4": 149}[packing.format]


@triton.jit
def _unstack(flat, ROWS: tl.constexpr, COUNT: tl.constexpr):
    """[ROWS * vectors * COUNT] as COUNT tiles [ROWS, vectors]."""
    if COUNT == 1:
        tiles = (tl.reshape(flat, (ROWS, flat.shape[-1] // ROWS)),)
    else:
        even, odd = tl.split(tl.reshape(flat, (flat.shape[-1] // 2, 2)))
        evens, odds, tiles = _unstack(even, ROWS, COUNT // 2), _unstack(odd, ROWS, COUNT // 2), ()
        for index in tl.static_range(COUNT // 2):
            tiles += (evens[index], odds[index])
    return tiles


@triton.jit
def _interleave(tiles, FIRST: tl.constexpr, STEP: tl.constexpr):
    """The tiles FIRST, FIRST + STEP and so on as one, with their columns in turn."""
    if len(tiles) == STEP:
        tile = tiles[FIRST]
    else:
        even, odd = _interleave(tiles, FIRST, 2 * STEP), _interleave(tiles, FIRST + STEP, 2 * STEP)
        tile = tl.reshape(tl.join(even, odd), (even.shape[0], 2 * even.shape[1]))
    return tile


@triton.jit
def _places(
    rows_left, start, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, COUNT: tl.constexpr, SPAN: tl.constexpr,
    IN_FRAGMENTS: tl.constexpr,
):  # fmt: skip
    """For COUNT elements of each span: the row, the span's first column, the element, and whether it exists."""
    index = tl.arange(0, BN * BK // SPAN * COUNT)
    if IN_FRAGMENTS:  # four lanes share a row, a warp has two sets of 8 rows, and the warps take 16 rows each in turn
        quads = index // (4 * COUNT)
        rows = quads % 8 + quads // 8 % (BN // 16) * 16 + quads // (BN // 2) % 2 * 8
        columns = (quads // BN * 4 + index // COUNT % 4) * SPAN
    else:
        rows, columns = index // (BK // SPAN * COUNT), index // COUNT % (BK // SPAN) * SPAN
    mask = tl.full(index.shape, True, tl.int1)
    if rows_left is not None:
        mask &= rows < rows_left
    if not divides(BK, K):
        mask &= columns < K - start
    return rows, columns, index % COUNT, mask


@triton.constexpr_function
def _is_whole(outputs: int, block: int) -> bool:
    """Whether no tile is cut short. The second half of the rows may be an up projection, with tiles of its own."""
    return outputs % (2 * block) == 0


@triton.jit
def _load_dense(
    base, rows_left, start, K: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, IN_FRAGMENTS: tl.constexpr
):
    COUNT: tl.constexpr = 128 // base.dtype.element_ty.primitive_bitwidth
    rows, columns, elements, mask = _places(rows_left, start, K, BN, BK, COUNT, VECTOR, IN_FRAGMENTS)
    pointers, parts = base + start + (rows * K + columns + elements), ()
    for part in tl.static_range(VECTOR // COUNT):
        parts += (tl.load(pointers + part * COUNT, mask=mask, other=0.0),)
    return parts


@triton.jit
def _widen(parts, BN: tl.constexpr):
    tiles = ()
    for part in tl.static_range(len(parts)):
        tiles += _unstack(parts[part].to(tl.float32), BN, VECTOR // len(parts))
    return tiles


@triton.jit
def load_inputs(x, start, K: tl.constexpr, BK: tl.constexpr):
    """BK of a row's K numbers, as 16 tiles [1, BK / 16] in fp32."""
    return _widen(_load_dense(x, None, start, K, 1, BK, False), 1)


@triton.jit
def _first_row(matrix, P: tl.constexpr):
    return tl.cast(matrix[1], tl.int64) * P.outputs + matrix[2]


@triton.jit
def load_codes(matrix, start, P: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """The codes of the tile that begins at column `start`. As in `load_scales`, no instruction waits for the load."""
    rows_left = None if _is_whole(P.outputs, BN) else P.outputs - matrix[2]
    if P.format == "dense":
        base = matrix[0][0] + _first_row(matrix, P) * P.inputs
        codes = _load_dense(base, rows_left, start, P.inputs, BN, BK, P.in_fragments)
    else:
        A_WORD: tl.constexpr = 32 // P.bits
        rows, columns, words, mask = _places(
            rows_left, start, P.inputs, BN, BK, P.span // A_WORD, P.span, P.in_fragments
        )
        base = matrix[0][0].to(tl.pointer_type(tl.int32)) + _first_row(matrix, P) * (P.inputs // A_WORD)
        base += start // BK * (BK // A_WORD)
        places = rows * (P.inputs // A_WORD) + columns // P.span * (P.span // A_WORD) + words
        codes = (tl.load(base + places[None, :], mask=mask[None, :], other=0, eviction_policy="evict_first"),)
    return codes


@triton.jit
def load_scales(matrix, start, P: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """The scale of each span of that tile, and then its zero point, as far as the matrix has them.

    A span of two NVFP4 vectors has two scales, which come as one 16-bit number.
    """
    scales = ()
    if P.format != "dense":
        rows_left = None if _is_whole(P.outputs, BN) else P.outputs - matrix[2]
        rows, columns, _, mask = _places(rows_left, start, P.inputs, BN, BK, 1, P.span, P.in_fragments)
        first = tl.cast(matrix[1], tl.int64) * (P.row_blocks * P.column_blocks)
        if P.height == 1:
            first += tl.cast(matrix[2], tl.int64) * P.column_blocks
        else:
            rows = (matrix[2] + rows) // P.height
        if divides(P.width, BK):
            first, blocks = first + start // BK * (BK // P.width), columns // P.width
        else:
            blocks = (start + columns) // P.width
        places, mask = (rows * P.column_blocks + blocks)[None, None, :], mask[None, None, :]
        base = matrix[0][1] + first
        if P.format == "nvfp4" and P.span > VECTOR:
            scales += (tl.load(base.to(tl.pointer_type(tl.uint16)) + places // 2, mask=mask, other=0),)
        else:
            scales += (tl.load(base + places, mask=mask, other=0),)
        if P.has_zero_points:
            scales += (tl.load(matrix[0][2] + first + places, mask=mask, other=0),)
    return scales


@triton.jit
def load_global_scales(matrix, P: tl.constexpr, BN: tl.constexpr):
    """The factor of each row as a [BN, 1] tile, or 1."""
    if P.global_scales == 0:
        factors = 1.0
    else:
        first = matrix[0][3] + matrix[1] * P.global_scales
        factors = tl.load(first)
        if P.global_scales == 2:
            is_first_half = (matrix[2] + tl.arange(0, BN) < P.outputs // 2)[:, None]
            factors = tl.where(is_first_half, factors, tl.load(first + 1))
    return factors


@triton.jit
def _convert_e4m3(word):
    """The values of a word's four codes."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b16 low, high, a, b, c, d;
        .reg .b32 first, second;
        mov.b32 {low, high}, $4;
        cvt.rn.f16x2.e4m3x2 first, low;
        cvt.rn.f16x2.e4m3x2 second, high;
        mov.b32 {a, b}, first;
        mov.b32 {c, d}, second;
        cvt.f32.f16 $0, a;
        cvt.f32.f16 $1, b;
        cvt.f32.f16 $2, c;
        cvt.f32.f16 $3, d;
        }""",
        "=r,=r,=r,=r,r", [word], (tl.float32, tl.float32, tl.float32, tl.float32), is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def _raw_e4m3(word, BYTE: tl.constexpr):
    """The arithmetic shift keeps the sign in place, and the mask clears its copies."""
    return ((word << (24 - 8 * BYTE) >> 4) & (0x87F00000 - 2**32)).to(tl.float32, bitcast=True)


@triton.jit
def e4m3(byte, NAN: tl.constexpr):
    """The value of e4m3 bits. Without NAN, the two codes of NaN are read as 480 and -480."""
    return _finish_e4m3(_raw_e4m3(byte.to(tl.int32), 0), NAN)


@triton.jit
def _finish_e4m3(raw, NAN: tl.constexpr):
    value = raw * power_of_two(120)
    if NAN:
        value = tl.where(tl.abs(value) == 480.0, float("nan"), value)
    return value


@triton.jit
def _raw_e2m1(word):
    """One multiplication copies two nibbles to the sign and to the exponent of two bf16 numbers."""
    lows, highs = (), ()
    for index in tl.static_range(4):
        pair = ((word >> (index // 2 * 8)) & (0x000F000F << (index % 2 * 4))) * (0x1040 >> (index % 2 * 4))
        lows += (((pair << 16) & 0x81C00000).to(tl.float32, bitcast=True),)
        highs += ((pair & 0x81C00000).to(tl.float32, bitcast=True),)
    return lows + highs


@triton.constexpr_function
def int4_place(index: int) -> int:
    """The lowest bit of the number `index` of `raw_weights`. Up to bit 23, an fp32 number is linear in its bits."""
    return 4 * (index % 8) if index % 8 < 6 else 0


@triton.jit
def raw_weights(codes, P: tl.constexpr, BN: tl.constexpr):
    """The codes as fp32 numbers, each too small by the `deficit`. For int4, that is less by `int4_place`."""
    if P.format == "dense":
        tiles = _widen(codes, BN)
    else:
        words, tiles = _unstack(codes[0], BN, P.span * P.bits // 32), ()
        for index in tl.static_range(len(words)):
            word = words[index].to(tl.uint32, bitcast=True)
            if P.converts:
                values = _convert_e4m3(words[index])
                tiles += (values[0], values[1], values[2], values[3])
            elif P.format == "fp8":
                for byte in tl.static_range(4):
                    tiles += (_raw_e4m3(words[index], byte),)
            elif P.format == "nvfp4":
                tiles += _raw_e2m1(word)
            else:
                for nibble in tl.static_range(8):
                    bits = (word >> (4 * nibble - int4_place(nibble))) & (15 << int4_place(nibble))
                    tiles += (bits.to(tl.float32, bitcast=True),)
    return tiles


@triton.jit
def vector_scales(scales, P: tl.constexpr, BN: tl.constexpr, NAN: tl.constexpr):
    """The scales of `load_scales` as an fp32 tile [BN, BK / P.span]."""
    return _unstack(e4m3(scales[0], NAN) if P.format == "nvfp4" else scales[0].to(tl.float32), BN, 1)[0]


@triton.jit
def zero_points(scales, P: tl.constexpr, BN: tl.constexpr):
    """Likewise its zero points."""
    return _unstack(scales[1].to(tl.float32), BN, 1)[0] if P.has_zero_points else 8.0


@triton.jit
def _decode_int4(codes, scales, P: tl.constexpr, BN: tl.constexpr):
    """An exact FMA subtracts the zero point. Its result is still 2^32 times too small, which the scale makes up for."""
    values, tiles = raw_weights(codes, P, BN), ()
    zeros = zero_points(scales, P, BN) * power_of_two(-32)
    factors = vector_scales(scales, P, BN, False) * power_of_two(32)
    for index in tl.static_range(len(values)):
        tiles += ((values[index] * power_of_two(deficit(P) - 32 - int4_place(index)) - zeros) * factors,)
    return tiles


@triton.jit
def decode(codes, scales, global_scales, P: tl.constexpr, BN: tl.constexpr):
    """The weights as one fp32 tile [BN, BK], with the same bits as the reference."""
    if P.format == "int4":
        tiles = _decode_int4(codes, scales, P, BN)
    else:
        values, factors, tiles = raw_weights(codes, P, BN), vector_scales(scales, P, BN, True), ()
        if P.format == "nvfp4":
            factors *= global_scales
        for index in tl.static_range(VECTOR):
            if P.format == "fp8" and not P.converts:
                tiles += (_finish_e4m3(values[index], True) * factors,)
            else:
                tiles += (values[index] * power_of_two(deficit(P)) * factors,)
    return _interleave(tiles, 0, 1)


@triton.jit
def gemm_operand(codes, scales, P: tl.constexpr, BN: tl.constexpr):
    """The weights as one fp32 tile [BN, BK], whose columns are those that `operand_columns` lists.

    A floating-point code takes one multiplication. For that, an FP8 scale must be below 256 before SM89, and NVFP4
    weights lack their global scale and a factor of 2^NVFP4_SHORTFALL, which also makes them exact in 16 bits.
    """
    if P.format == "int4":
        tiles = _decode_int4(codes, scales, P, BN)
    elif P.format == "dense":
        tiles = _widen(codes, BN)
    else:
        LIFT: tl.constexpr = power_of_two(deficit(P) - (NVFP4_SHORTFALL if P.format == "nvfp4" else 0))
        values, tiles = raw_weights(codes, P, BN), ()
        for vector in tl.static_range(len(values) // VECTOR):
            factors = vector_scales((scales[0] >> 8,) if vector else scales, P, BN, False) * LIFT
            for index in tl.static_range(VECTOR):
                tiles += (values[vector * VECTOR + index] * factors,)
    tile = _interleave(tiles, 0, 1)
    if P.in_fragments:
        BK: tl.constexpr = tile.shape[1]
        tile = tl.reshape(tile, (BK // (4 * P.span), 2, BN // 16, 8, 4, P.span // 2, 2))
        tile = tl.reshape(tl.permute(tile, (2, 1, 3, 0, 5, 4, 6)), (BN, BK))
    return tile


@triton.jit
def operand_columns(P: tl.constexpr, BK: tl.constexpr):
    """The column of the matrix, within its tile, that each column of `gemm_operand` holds.

    In a fragment of wgmma's left operand, a thread holds two columns of every eight. A product does not depend on the
    order of its terms, so with P.in_fragments a thread's span simply fills those places, and stays in its registers.
    """
    columns = tl.arange(0, BK)
    if P.in_fragments:
        pairs = columns // 2
        columns = (pairs // (2 * P.span) * 4 + pairs % 4) * P.span + pairs // 4 % (P.span // 2) * 2 + columns % 2
    return columns
