"""A program: reads StableHLO with jaxlib and prints it as text."""

import importlib
import sys


def main() -> None:
    ir, stablehlo, chlo, extension = (
        importlib.import_module(f"jaxlib.mlir.{name}")
        for name in ("ir", "dialects.stablehlo", "dialects.chlo", "_mlir_libs._jax_mlir_ext")
    )
    content, registry = sys.stdin.buffer.read(), ir.DialectRegistry()
    extension.register_dialects(registry)
    with ir.Context() as context:
        context.append_dialect_registry(registry)
        stablehlo.register_dialect(context)
        chlo.register_dialect(context)
        is_portable = b"StableHLO_v" in content[:32]
        module = stablehlo.deserialize_portable_artifact(context, content) if is_portable else ir.Module.parse(content)
        module.operation.print(file=sys.stdout.buffer, binary=True, enable_debug_info=True)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit("error: " + " ".join(str(error).split()))
