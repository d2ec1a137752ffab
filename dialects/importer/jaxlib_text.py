"""A program: reads StableHLO with jaxlib and prints it as text. Any arguments are static types for `main`'s own."""

import importlib
import sys


def main() -> None:
    ir, passes, stablehlo, chlo, extension = (
        importlib.import_module(f"jaxlib.mlir.{name}")
        for name in ("ir", "passmanager", "dialects.stablehlo", "dialects.chlo", "_mlir_libs._jax_mlir_ext")
    )
    content, registry = sys.stdin.buffer.read(), ir.DialectRegistry()
    extension.register_dialects(registry)
    with ir.Context() as context:
        context.append_dialect_registry(registry)
        stablehlo.register_dialect(context)
        chlo.register_dialect(context)
        stablehlo.register_stablehlo_passes()
        is_portable = b"StableHLO_v" in content[:32]
        module = stablehlo.deserialize_portable_artifact(context, content) if is_portable else ir.Module.parse(content)
        if types := ",".join(sys.argv[1:]):
            steps = (
                f"func.func(stablehlo-legalize-composite-to-call),stablehlo-refine-arguments{{types='{types}'}},"
                "stablehlo-refine-shapes,func.func(stablehlo-canonicalize-dynamism),symbol-dce"
            )
            passes.PassManager.parse(f"builtin.module({steps})").run(module.operation)
        module.operation.print(file=sys.stdout.buffer, binary=True, enable_debug_info=True)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit("error: " + " ".join(str(error).split()))
