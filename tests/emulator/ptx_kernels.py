"""Runs hand-written PTX in the emulator, with no driver between."""

import numpy as np

from emulator.executor import Program
from emulator.lanes import TYPES
from emulator.memory import GlobalMemory
from emulator.ptx import Module
from emulator.state import Launch


def source(body, buffers=1, before=""):
    """In `body`, %a0, %a1... point at the buffers, %t is the thread's number in its block, and %i that in the grid."""
    parameters = ", ".join(f".param .u64 .ptr .global .align 16 p{index}" for index in range(buffers))
    loads = " ".join(f"ld.param.u64 %a{index}, [p{index}];" for index in range(buffers))
    return f""".version 7.8
.target sm_90
.address_size 64
{before}
.visible .entry probe({parameters})
{{
.reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<32>, %t, %i; .reg .b64 %d<8>, %a<8>;
{loads}
mov.u32 %t, %tid.x; mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mad.lo.u32 %i, %r0, %r1, %t;
{body}
ret;
}}"""


def launch(body, *arrays, threads=32, blocks=1, before="", shared=0, sample=None):
    """Gives the arrays as the kernel left them, and the counts."""
    memory = GlobalMemory()
    addresses = [memory.allocate(array.nbytes) for array in arrays]
    spans = [memory.span(address, array.nbytes) for address, array in zip(addresses, arrays, strict=True)]
    for span, array in zip(spans, arrays, strict=True):
        span[:] = np.frombuffer(array.tobytes(), np.uint8)
    kernel = Module(source(body, len(arrays), before), memory).kernels["probe"]
    arguments = {f"p{index}": address.to_bytes(8, "little") for index, address in enumerate(addresses)}
    counts = Program(kernel).run(Launch((blocks, 1, 1), (threads, 1, 1), shared, arguments, memory), sample, True)
    return [span.view(each.dtype).reshape(each.shape).copy() for span, each in zip(spans, arrays, strict=True)], counts


def own(buffer, size):
    """Moves a buffer's pointer to the thread's own `size` bytes."""
    return f"mad.wide.u32 %a{buffer}, %i, {size}, %a{buffer};\n"


def apply(opcode, result, *operands):
    """One instruction on arrays, a thread to an element."""
    arrays = [np.zeros(len(operands[0]), TYPES[result]), *operands]
    names = [f"%{'hhrd'[array.itemsize.bit_length() - 1]}{index + 2}" for index, array in enumerate(arrays)]
    body = "".join(own(index, array.itemsize) for index, array in enumerate(arrays))
    body += "".join(f"ld.global.b{8 * arrays[n].itemsize} {names[n]}, [%a{n}];\n" for n in range(1, len(arrays)))
    body += f"{opcode} {', '.join(names)};\nst.global.b{8 * arrays[0].itemsize} [%a0], {names[0]};"
    return launch(body, *arrays, threads=1, blocks=len(arrays[0]))[0][0]
