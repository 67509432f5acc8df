"""The ops that are known to keep rows apart, and along which axes. Any other is a meeting.

A rule labels the axes of an op's inputs and outputs, as an einsum does. If the op is run on some
of the entries along one label, it gives those entries of each output that has the label, and a
partial result of each output that lacks it.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from neurst_like.step.graphs.partition import shapes
from neurst_like.step.graphs.partition.values import Fold, Unsplittable, Value

Labels = Sequence[Hashable]
"""One for each axis. An axis with the label None has a length of its own, and can't be split."""


class Axes(NamedTuple):
    """How an op's axes correspond. Inputs that are left out are needed whole.

    Attributes:
        shapes: By index, the inputs that are shapes, with the label of each entry.
        mixed: The labels along which the op keeps the length, but mixes the entries.
        fold: How partial results combine.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    shapes: Mapping[int, Labels] = {}
    mixed: Collection[Hashable] = ()
    fold: Fold = Fold.SUM


Rule = Callable[..., Axes]
"""Takes an op and the `Value` of each input. It raises `Unsplittable` if it can't tell."""
RULES: dict[str, Rule] = {}

FOLDS = {"Sum": Fold.SUM, "Mean": Fold.SUM, "Max": Fold.MAX, "Min": Fold.MIN}
FOLDS |= {"Prod": Fold.PRODUCT, "All": Fold.ALL, "Any": Fold.ANY}

SUMS = frozenset(("AddV2", "Add", "Sub", "AddN", "BiasAdd"))
"""The ops that add their inputs."""

_LINEAR_IN = {
    (0,): """Reshape Transpose Squeeze ExpandDims Neg Cast Sum Mean Slice StridedSlice Pad Unpack
        SplitV ReverseV2 GatherV2 Cumsum UnsortedSegmentSum RealDiv DivNoNan ReluGrad Relu6Grad
        SoftplusGrad BiasAddGrad""",
    (1,): "Split ScatterNd TanhGrad SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad",
    (4,): "StridedSliceGrad",
    (0, 1): "Mul MatMul BatchMatMulV2 Einsum",
}
LINEAR = {name: inputs for inputs, names in _LINEAR_IN.items() for name in names.split()}
"""For an op that turns a partial sum into another: the inputs of which one may be partial."""


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _labels(rank: int) -> list[Hashable]:
    """Counted from the last axis, so that they line up as broadcasting does."""
    return list(range(-rank, 0))


def _label(axis: int, rank: int) -> int:
    return axis % rank - rank


def _without(labels: Labels, dropped: Collection[Hashable], keep: bool = False) -> list[Hashable]:
    """`labels` less `dropped`. With `keep`, their axes stay, with no label."""
    return [None if each in dropped else each for each in labels if keep or each not in dropped]


def _with(labels: Labels, axis: int) -> list[Hashable]:
    """`labels` and a new axis."""
    axis %= len(labels) + 1
    return [*labels[:axis], None, *labels[axis:]]


@rule("""
    Abs Acos Acosh Add AddN AddV2 AsString Asin Asinh Atan Atan2 Atanh BesselI0e BesselI1e
    BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue Complex ComplexAbs
    Conj Cos Cosh Digamma Div DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVars Floor FloorDiv
    FloorMod Greater GreaterEqual Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan LeakyRelu
    LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike Polygamma Pow Real RealDiv
    Reciprocal ReciprocalGrad RegexFullMatch RegexReplace Relu Relu6 Relu6Grad ReluGrad RightShift
    Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus
    SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference StaticRegexFullMatch
    StaticRegexReplace StringJoin StringLength StringLower StringStrip StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper Sub Tan Tanh TanhGrad TruncateDiv
    TruncateMod Xdivy Xlog1py Xlogy ZerosLike OptionalFromValue OptionalGetValue TensorListPushBack
""")
def _elementwise(op: tf.Operation, *inputs: Value) -> Axes:
    each = [[] if value.is_blank else _labels(value.rank) for value in inputs]
    if len(op.outputs) > 1 or (op.type == "OptionalFromValue" and len(inputs) > 1):
        raise Unsplittable
    return Axes(each, [max(each, key=len)])


@rule("Bitcast")
def _bitcast(op: tf.Operation, value: Value) -> Axes:
    if value.dtype.size != op.outputs[0].dtype.size:
        raise Unsplittable
    return _elementwise(op, value)


@rule("Select")
def _select(op: tf.Operation, test: Value, *options: Value) -> Axes:
    labels = _labels(options[0].rank)
    return Axes([labels[: test.rank], labels, labels], [labels])


@rule("LookupTableFindV2")
def _look_up(op: tf.Operation, table: Value, keys: Value, default: Value) -> Axes:
    if default.rank:
        raise Unsplittable
    return Axes([[], _labels(keys.rank)], [_labels(keys.rank)])


@rule("Fill")
def _fill(op: tf.Operation, shape: Value, value: Value) -> Axes:
    labels = _labels(len(shape.lengths))
    return Axes([], [labels], {0: labels})


@rule("BroadcastTo")
def _broadcast(op: tf.Operation, value: Value, shape: Value) -> Axes:
    labels = _labels(len(shape.lengths))
    return Axes([_labels(value.rank)], [labels], {1: labels})


@rule("Tile")
def _tile(op: tf.Operation, value: Value, multiples: Value) -> Axes:
    triples = list(zip(_labels(value.rank), value.shape, multiples.lengths, strict=True))
    kept = [label if times == 1 else None for label, _, times in triples]
    spread = [label if length == 1 and times != 1 else None for label, length, times in triples]
    return Axes([kept], [[a or b for a, b in zip(kept, spread, strict=True)]], {1: spread})


@rule("Sum Mean Max Min Prod All Any ArgMax ArgMin")
def _reduce(op: tf.Operation, value: Value, axes: Value) -> Axes:
    labels, keeps = _labels(value.rank), op.type in FOLDS and op.get_attr("keep_dims")
    certain, possible = axes.summed_axes or (axes.numbers, [])
    keeps = keeps or bool(possible)  # Then only a reshape follows, which takes any rank.
    reduced = [_label(axis, value.rank) for axis in [*certain, *possible]]
    folds = op.type in FOLDS and (op.type != "Mean" or value.dtype.is_floating)
    mixed = reduced[len(certain) :] if folds else reduced
    return Axes(
        [labels], [_without(labels, reduced, keeps)], {}, mixed, FOLDS.get(op.type, Fold.SUM)
    )


@rule("BiasAdd BiasAddGrad")
def _bias(op: tf.Operation, value: Value, *_: Value) -> Axes:
    labels = _labels(value.rank)
    channel = [labels[1 if op.get_attr("data_format") == b"NCHW" else -1]]
    return Axes([labels, channel], [labels]) if op.type == "BiasAdd" else Axes([labels], [channel])


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _multiply(op: tf.Operation, left: Value, right: Value) -> Axes:
    names = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    first, second = (
        ("ki" if op.get_attr(names[0]) else "ik"),
        "jk" if op.get_attr(names[1]) else "kj",
    )
    inputs = [[*_labels(left.rank - 2), *first], [*_labels(right.rank - 2), *second]]
    return Axes(inputs, [[*_labels(max(left.rank, right.rank) - 2), *"ij"]])


@rule("Einsum")
def _einsum(op: tf.Operation, *inputs: Value) -> Axes:
    *terms, result = op.get_attr("equation").decode().replace("->", ",").split(",")
    counts = [v.rank - len(term.replace("...", "")) for v, term in zip(inputs, terms, strict=True)]

    def labels(term: str, count: int) -> Labels:
        first, dots, last = term.partition("...")
        return [*first, *(_labels(count) if dots else ()), *last]

    repeated = [letter for term in [*terms, result] for letter in term if term.count(letter) > 1]
    return Axes(list(map(labels, terms, counts)), [labels(result, max(counts))], {}, repeated)


@rule("Transpose")
def _transpose(op: tf.Operation, value: Value, order: Value) -> Axes:
    labels = _labels(value.rank)
    return Axes([labels], [[labels[axis] for axis in order.numbers]])


@rule("ExpandDims")
def _expand(op: tf.Operation, value: Value, axis: Value) -> Axes:
    return Axes([_labels(value.rank)], [_with(_labels(value.rank), axis.numbers[0])])


@rule("Squeeze")
def _squeeze(op: tf.Operation, value: Value) -> Axes:
    axes = op.get_attr("squeeze_dims")
    if not axes and not all(isinstance(length, int) for length in value.shape):
        raise Unsplittable  # A micro-batch of one example would lose that axis too.
    axes = axes or [axis for axis, length in enumerate(value.shape) if length == 1]
    labels, dropped = _labels(value.rank), [_label(axis, value.rank) for axis in axes]
    return Axes([labels], [_without(labels, dropped)], {}, dropped)


@rule("Pack")
def _pack(op: tf.Operation, *inputs: Value) -> Axes:
    labels = _labels(inputs[0].rank)
    return Axes([labels] * len(inputs), [_with(labels, op.get_attr("axis"))])


@rule("Unpack")
def _unpack(op: tf.Operation, value: Value) -> Axes:
    labels = _labels(value.rank - 1)
    return Axes([_with(labels, op.get_attr("axis"))], [labels] * len(op.outputs))


@rule("OneHot")
def _one_hot(op: tf.Operation, indices: Value, *_: Value) -> Axes:
    return Axes([_labels(indices.rank)], [_with(_labels(indices.rank), op.get_attr("axis"))])


@rule("ConcatV2 Split SplitV")
def _join_or_split(op: tf.Operation, *inputs: Value) -> Axes:
    axis, first = (inputs[0], inputs[1]) if op.type == "Split" else (inputs[-1], inputs[0])
    labels = _without(_labels(first.rank), [_label(axis.numbers[0], first.rank)], keep=True)
    given = {"ConcatV2": [labels] * (len(inputs) - 1), "Split": [[], labels], "SplitV": [labels]}
    return Axes(given[op.type], [labels] * len(op.outputs))


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(op: tf.Operation, value: Value, paddings: Value, *_: Value) -> Axes:
    widths, labels = paddings.lengths, _labels(value.rank)
    padded = [label for i, label in enumerate(labels) if widths[2 * i : 2 * i + 2] != [0, 0]]
    return Axes([kept := _without(labels, padded, keep=True)], [kept])


@rule("Slice")
def _slice(op: tf.Operation, value: Value, begin: Value, size: Value) -> Axes:
    kept, sized = [], []
    for axis, (first, length) in enumerate(zip(begin.lengths, size.lengths, strict=True)):
        is_all = first == 0 and length in (-1, value.shape[axis])
        kept.append(axis if is_all else None)
        sized.append(None if length == -1 else axis if is_all else f"part {axis}")
    result = [one if other is None else other for one, other in zip(kept, sized, strict=True)]
    return Axes([kept], [result], {2: sized}, [each for each in sized if isinstance(each, str)])


@rule("StridedSlice StridedSliceGrad")
def _strided_slice(op: tf.Operation, first: Value, *rest: Value) -> Axes:
    rank = first.rank if op.type == "StridedSlice" else len(first.lengths)
    before: list[Hashable] = []
    after: list[Hashable] = []
    for item in expanded_slice(op, rank, *rest[:3]):
        label = len(before) if item in (slice(None, None, 1), slice(0, None, 1)) else None
        before += [label] * (item is not None)
        after += [label] * (item is None or isinstance(item, slice))
    if op.type == "StridedSlice":
        return Axes([before], [after])
    labels = [f"part {axis}" if label is None else label for axis, label in enumerate(before)]
    mixed = [each for each in labels if isinstance(each, str)]
    return Axes([[], [], [], [], after], [labels], {0: labels}, mixed)


def expanded_slice(op: tf.Operation, rank: int, *bounds: Value) -> list[Any]:
    """The items of a strided slice: one for each axis of its input, and None for a new axis."""
    items = shapes.slice_items(op, *(bound.lengths for bound in bounds))
    place = items.index(...) if ... in items else len(items)
    missing = rank - sum(item not in (None, ...) for item in items)
    return [*items[:place], *[slice(None, None, 1)] * missing, *items[place + 1 :]]


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _along_axes(op: tf.Operation, value: Value, *rest: Value) -> Axes:
    mixed = [_label(axis, value.rank) for axis in rest[-1].numbers]
    return Axes([_labels(value.rank)], [_labels(value.rank)], {}, mixed)


@rule("ReverseSequence")
def _reverse_sequence(op: tf.Operation, value: Value, _: Value) -> Axes:
    labels = _labels(value.rank)
    batch, time = (labels[op.get_attr(name)] for name in ("batch_dim", "seq_dim"))
    return Axes([labels, [batch]], [labels], {}, [time])


@rule("GatherV2")
def _gather(op: tf.Operation, table: Value, indices: Value, axis: Value) -> Axes:
    shared, place = op.get_attr("batch_dims"), axis.numbers[0] % table.rank
    if shared < 0:
        raise Unsplittable
    labels = _without(range(table.rank), [place], keep=True)
    own = _labels(indices.rank - shared)
    return Axes([labels, [*labels[:shared], *own]], [[*labels[:place], *own, *labels[place + 1 :]]])


@rule("GatherNd ScatterNd")
def _by_coordinates(op: tf.Operation, first: Value, second: Value, *shape: Value) -> Axes:
    indices = second if op.type == "GatherNd" else first
    if not isinstance(depth := indices.shape[-1], int):
        raise Unsplittable
    points, rest = (
        _labels(indices.rank - 1),
        range(depth, len(shape[0].lengths) if shape else first.rank),
    )
    table = [*[None] * depth, *rest]
    if op.type == "GatherNd":
        return Axes([table, [*points, None]], [[*points, *rest]])
    return Axes([[*points, None], [*points, *rest]], [table], {}, rest)


@rule("DenseBincount")
def _count(op: tf.Operation, ids: Value, size: Value, weights: Value) -> Axes:
    """Each row of a matrix is counted by itself, as for a multi-hot encoding."""
    if ids.rank != 2:
        raise Unsplittable
    rows = ["batch", None]
    return Axes([rows, [], rows if weights.rank == 2 else []], [rows])


@rule("UnsortedSegmentSum")
def _segment_sum(op: tf.Operation, data: Value, ids: Value, count: Value) -> Axes:
    labels = list(range(data.rank))
    result = ["segments", *labels[ids.rank :]]
    return Axes([labels, labels[: ids.rank]], [result], {2: ["segments"]}, ["segments"])


@rule("TensorListFromTensor TensorListStack TensorListGetItem TensorListPopBack TensorListSetItem")
def _list(op: tf.Operation, first: Value, *rest: Value) -> Axes:
    if op.type == "TensorListSetItem":
        labels = _labels(rest[1].rank)
        return Axes([[] if first.is_blank else labels, [], labels], [labels])
    is_made = op.type == "TensorListFromTensor"
    labels = _labels(first.rank - is_made)
    outputs = [[None, *labels]] if op.type == "TensorListStack" else [labels] * len(op.outputs)
    # The last input is the shape of an element, or the scalar -1.
    shape = {len(rest): labels} if rest[-1].rank else {}
    return Axes([[None, *labels] if is_made else labels], outputs, shape)


def _last_axes(count: int, inputs: int, outputs: Sequence[int | None]) -> Rule:
    """An op on the last `count` axes of its first `inputs`. Each output has so many of its own.

    An output with None keeps the shape of the first input.
    """

    def axes(op: tf.Operation, *values: Value) -> Axes:
        labels = _labels(values[0].rank)
        batch, own = labels[:-count], [None] * count
        given = [labels, *([*_labels(v.rank)[:-count], *own] for v in values[1:inputs])]
        results = [labels if n is None else [*batch, *[None] * n] for n in outputs]
        return Axes(given, results, {}, labels[-count:])

    return axes


for _names, _rule in {
    "Softmax LogSoftmax RGBToHSV HSVToRGB FFT IFFT": _last_axes(1, 1, [None]),
    "RFFT IRFFT": _last_axes(1, 1, [1]),
    "TopKV2": _last_axes(1, 1, [1, 1]),
    "MatrixDiagV3": _last_axes(1, 1, [2]),
    "UpperBound LowerBound": _last_axes(1, 2, [1]),
    "MatrixBandPart MatrixInverse Cholesky FFT2D IFFT2D": _last_axes(2, 1, [None]),
    "MatrixDeterminant": _last_axes(2, 1, [0]),
    "LogMatrixDeterminant": _last_axes(2, 1, [0, 0]),
    "MatrixDiagPartV3": _last_axes(2, 1, [1]),
    "RFFT2D IRFFT2D": _last_axes(2, 1, [2]),
    "MatrixSolve MatrixTriangularSolve": _last_axes(2, 2, [2]),
    "AdjustContrastv2 AdjustHue AdjustSaturation": _last_axes(3, 1, [None]),
}.items():
    rule(_names)(_rule)


def _batch_first(signature: str) -> Rule:
    """An op on a batch of examples, with a letter for each input, and after `>` for each output.

    `b` has the batch as its first axis, `B` is the shape of such a tensor, `x` has the very shape
    of any other `x`, `X` is that shape, `s` is a sum over the batch, and `-` has no batch axis.
    """
    given, results = signature.split(">")

    def axes(op: tf.Operation, *values: Value) -> Axes:
        def labels(letter: str, rank: int | None) -> Labels:
            if letter in "-s":
                return [None] * (rank or 0)
            if rank is None:
                raise Unsplittable
            return ["batch", *(range(1, rank) if letter in "xX" else [None] * (rank - 1))]

        pairs = list(zip(given, values, strict=False))
        inputs = [labels(letter, v.rank) if letter in "bx" else [] for letter, v in pairs]
        shapes = {i: labels(a, len(v.lengths)) for i, (a, v) in enumerate(pairs) if a in "BX"}
        rank = max(map(len, inputs))  # A gradient's outputs may have lost their static ranks.
        ranks = [rank if t.shape.rank is None else t.shape.rank for t in op.outputs]
        return Axes(inputs, list(map(labels, results, ranks)), shapes, range(1, rank))

    return axes


for _names, _signature in {
    """Conv2D Conv3D DepthwiseConv2dNative Dilation2D MaxPool MaxPoolV2 MaxPool3D AvgPool AvgPool3D
    ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeNearestNeighborGrad ResizeArea
    ScaleAndTranslate DepthToSpace SpaceToDepth ExtractImagePatches ExtractVolumePatches
    LRN""": "b>b",
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": "X-b>x",
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter": "b-b>s",
    "MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad": "xbb>x",
    "MaxPoolGradGrad MaxPool3DGradGrad": "bxb>x",
    "AvgPoolGrad AvgPool3DGrad": "Xb>x",
    "ResizeBilinearGrad ResizeBicubicGrad ScaleAndTranslateGrad": "bx>x",
    "LRNGrad": "xxx>x",
    "ImageProjectiveTransformV3 InTopKV2": "bb>b",
    "SoftmaxCrossEntropyWithLogits": "xx>bx",
    "SparseSoftmaxCrossEntropyWithLogits": "xb>bx",
}.items():
    rule(_names)(_batch_first(_signature))
