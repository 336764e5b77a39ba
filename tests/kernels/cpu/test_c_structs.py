"""The structs that Python hands over, in the CPU's C kernels."""

import ctypes

from vergence_kernels import sample_params, toolchain
from vergence_kernels.cpu import activation as c_activation
from vergence_kernels.cpu import delta_net as c_delta_net
from vergence_kernels.cpu import experts as c_experts
from vergence_kernels.cpu import graph, jobs, library
from vergence_kernels.cpu import matmul as c_matmul
from vergence_kernels.cpu import norm as c_norm
from vergence_kernels.cpu import paged_attention as c_paged_attention
from vergence_kernels.cpu import rotary as c_rotary
from vergence_kernels.cpu import sample as c_sample


def test_python_and_c_declare_the_same_structs():
    modules = (
        jobs,
        graph,
        c_activation,
        c_delta_net,
        c_experts,
        c_matmul,
        c_norm,
        c_paged_attention,
        c_rotary,
        c_sample,
    )
    structs = {x for module in modules for x in vars(module).values() if type(x) is type(ctypes.Structure)}
    claims = [f"sizeof({struct.__name__}) == {ctypes.sizeof(struct)}" for struct in structs]
    for struct in structs:
        for field, kind in struct._fields_:
            claims.append(f"offsetof({struct.__name__}, {field}) == {getattr(struct, field).offset}")
            claims.append(
                f"_Generic(({struct.__name__}){{0}}.{field}, double: 1, default: 0) == {kind is jobs.double:d}"
            )
    assert len(structs) >= 11
    claims += [f"offsetof(SampleRow, {name}) == {at}" for name, (_, at) in sample_params.ROW.fields.items()]
    claims += [
        f"sizeof(SampleRow) == {sample_params.ROW.itemsize}",
        f"sizeof(SampleResult) == 4 * {sample_params.RESULT_WORDS}",
    ]
    source = '#include <stddef.h>\n#include "library.c"\n' + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims)
    toolchain.run_compiler(toolchain.compiler(), ["-fsyntax-only", f"-I{library.SOURCES}", "-xc", "-"], source)
