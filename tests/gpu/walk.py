"""Reads a traced step as a GPU would have to run it. TensorFlow lists its GPU kernels anywhere."""

import functools
import math
from typing import NamedTuple

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

HOST_OPS = {
    "Assert": "It reads one flag, and prints.",
    "BytepsHostPushPull": "Our build of BytePS sums in host memory.",
    "HorovodAllreduce": "Horovod has GPU kernels only when it is built with --nccl.",
    "HorovodAllgather": "Likewise.",
    "HorovodAlltoall": "Likewise.",
    "PyFunc": "It reads the clock under op determinism, and takes no tensor.",
}
"""Ops with no GPU kernel, which TensorFlow moves to the host by itself, and why that will do."""

# On a GPU these add floats in any order, so replicas that ran one on the same sums would differ.
_UNORDERED = ("UnsortedSegmentSum", "ScatterNd", "TensorScatterAdd", "ResourceScatterAdd")
# Under op determinism a GPU's kernel for these raises, or copies its operands to the host and back.
_NOT_DETERMINISTIC = ("ScatterNd", "TensorScatter", "ResourceScatter", "Bincount", "DenseBincount")
_READ_NO_VALUES = ("Const", "Shape", "ShapeN", "Size", "Rank", "TensorListLength")
_LARGE = 1024  # No shape or index in our small models has this many values. Their buckets do.
_MICRO_BATCH_FUNCTION = "__inference__packed_"


class Op(NamedTuple):
    """A node of the graph, with what it inherits from the calls that lead to it."""

    node: object
    size: int  # The values in the largest of its inputs and outputs whose shape is known.
    on_host: bool
    in_micro_batch: bool
    reads_block: bool

    def attribute(self, name):
        if name in self.node.attr:
            return self.node.attr[name]
        return next(
            a for a in op_def_registry.get(self.node.op).attr if a.name == name
        ).default_value

    def dtype(self):
        names = [name for name in ("T", "dtype", "DstT") if name in self.node.attr]
        names = [name for name in names if self.node.attr[name].type]  # Not a list of types.
        return tf.as_dtype(self.node.attr[names[0]].type).name if names else ""

    def gpu_kernel(self):
        for kernel in _gpu_kernels(self.node.op):
            wanted = [(self.attribute(c.name), c.allowed_values.list) for c in kernel.constraint]
            if all({a.type, *a.list.type} - {0} <= set(allowed.type) for a, allowed in wanted):
                return kernel
        return None


def ops_of(loop):
    """Every op of a `Step`'s loop, and of the functions that it calls. The calls are left out."""
    graph = loop.graph.as_graph_def(add_shapes=True)
    library = {function.signature.name: function for function in graph.library.function}
    blocks = loop.structured_input_signature[0][0]
    width, arrays = len(tf.nest.flatten(blocks[0])), len(blocks[0].values)
    values = {loop.inputs[b * width + a].op.name for b in range(len(blocks)) for a in range(arrays)}

    def walk(nodes, block_names, on_host, in_micro_batch):
        sizes = {node.name: _size(node) for node in nodes}
        for node in nodes:
            pinned = _is_host(node.device) if node.device else on_host
            is_block = [name.split(":")[0] in block_names for name in node.input]
            called = [f.name for a in node.attr.values() for f in (a.func, *a.list.func) if f.name]
            called += [node.op] if node.op in library else []
            if not called:
                # An input counts as its node's largest output, but an identity's is its own size.
                inputs = () if node.op == "Identity" else node.input
                size = max(sizes.get(name.split(":")[0], 0) for name in (node.name, *inputs))
                yield Op(node, size, pinned, in_micro_batch, any(is_block))
            for name in called:
                arguments = [argument.name for argument in library[name].signature.input_arg]
                given = is_block[1:] if node.op.endswith(("If", "Case")) else is_block
                inner = {argument for argument, yes in zip(arguments, given, strict=False) if yes}
                within = in_micro_batch or name.startswith(_MICRO_BATCH_FUNCTION)
                yield from walk(library[name].node_def, inner, pinned, within)

    return list(walk(graph.node, values, False, False))


def faults(ops, deterministic):
    """What would fail, drift or crawl on a GPU, as pairs of the kind of fault and the op."""
    found = set()
    for op in ops:
        name, dtype = op.node.op, op.dtype()
        kinds = {"raises under determinism": deterministic and name == "Timestamp"}
        if not op.on_host and name not in HOST_OPS:
            kernel = op.gpu_kernel()
            # Most of TensorFlow's int32 "GPU" kernels are the CPU's, on copies in host memory.
            outputs = {output.name for output in op_def_registry.get(name).output_arg}
            in_host_memory = kernel and outputs & set(kernel.host_memory_arg)
            in_host_memory = in_host_memory and name not in _READ_NO_VALUES
            unordered = name in _UNORDERED and "float" in dtype
            kinds |= {
                "no kernel": not kernel,
                "int32 collective": name.startswith("Collective") and dtype == "int32",
                "replicas drift": unordered and not op.in_micro_batch,
                "slow under determinism": deterministic and name.startswith(_NOT_DETERMINISTIC),
                "bucket in host memory": in_host_memory and op.size >= _LARGE,
                "block on the device": op.reads_block,
            }
        found |= {(kind, f"{name} {dtype}".strip()) for kind, holds in kinds.items() if holds}
    return sorted(found)


def _size(node):
    outputs = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
    shapes = map(tf.TensorShape, outputs)
    return max((math.prod(shape) for shape in shapes if shape.is_fully_defined()), default=0)


def _is_host(device):
    """Mirrored's replicas are CPUs here. It spells their names in full, and our pins don't."""
    spec = tf.DeviceSpec.from_string(device)
    return spec.device_type == "CPU" and spec.job != "localhost"


@functools.cache
def _gpu_kernels(name):
    registered = kernels.get_registered_kernels_for_op(name).kernel
    usable = [k for k in registered if k.device_type in ("GPU", "DEFAULT") and not k.label]
    return sorted(usable, key=lambda kernel: kernel.device_type != "GPU")
