"""Checks, with no GPU, that onnxruntime-gpu has a CUDA kernel for every node of each family, head and given bundle.

    PYTHONPATH=tests cuda_placement.py FOLDER_WITH_ONNXRUNTIME_GPU BUNDLE...

ONNX Runtime's own partitioner decides, with its fallback to the CPU turned off. Its provider needs NVIDIA's
libraries to load, so this links empty ones: nothing is computed, and this is not a run on a GPU.
"""

import ctypes
import ctypes.util
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx

# What opening a session needs to get an answer from. Everything else only reports success.
BODIES = {
    "cudaMalloc": "(void** p, size_t n) { *p = malloc(n); return 0; }",
    "cudaMallocHost": "(void** p, size_t n) { *p = malloc(n); return 0; }",
    "cudaGetDeviceCount": "(int* count) { *count = 1; return 0; }",
    "cudaGetDevice": "(int* device) { *device = 0; return 0; }",
    "cudaMemGetInfo": "(size_t* left, size_t* all) { *left = *all = 8ul << 30; return 0; }",
    "cudaGetDeviceProperties": "(int* p) { memset(p, 0, 1000); p[90] = 8; return 0; }",  # compute capability 8.0
}


def load_empty_libraries(provider: Path, work: Path) -> None:
    symbols = subprocess.check_output(["nm", "-D", "--undefined-only", provider], text=True)
    headers = subprocess.check_output(["objdump", "-p", provider], text=True)
    libraries: dict[str, list[str]] = {name: [] for name in re.findall(r"NEEDED +(libcu\S+)", headers)}
    for name, library in re.findall(r" U (_*cu\w+)(?:@(\S+))?", symbols):
        libraries.setdefault(library or "libcuda.so.1", []).append(name)
    for library, names in libraries.items():
        functions = "".join(f"int {name}{BODIES.get(name, '() { return 0; }')}\n" for name in names)
        (work / "empty.c").write_text(f"#include <stdlib.h>\n#include <string.h>\n{functions}")
        (work / "versions").write_text(f"{library} {{ global: *; }};")
        linking = f"-Wl,-soname,{library},--version-script,versions"
        subprocess.run(["cc", "-shared", "-fPIC", "empty.c", linking, "-o", library], check=True, cwd=work)
        ctypes.CDLL(str(work / library), ctypes.RTLD_GLOBAL)


def tiny_bundles(work: Path) -> Iterator[Path]:
    import transformers

    import encoders
    import heads
    import shipped
    import support
    from foretree.export import export

    transformers.logging.disable_progress_bar()
    forms = itertools.cycle([("int4", "fp16"), ("int8", "fp16"), ("none", "bf16"), ("none", "fp32")])
    for family, (quant, precision) in zip(["gemma2", "gpt2", *support.FAMILIES], forms, strict=False):
        checkpoint = support.save(support.tiny_model(family=family, **support.FAMILIES[family]), work / family)
        settings = {"draft": checkpoint if family == "qwen2" else None, "quant": quant, "precision": precision}
        yield export(checkpoint, work / f"{family}-{quant}-{precision}", backend="cuda", progress=False, **settings)
    llama = support.save(support.tiny_model(), work / "llama")
    for quant in "int4", "int8":
        yield export(llama, work / f"llama-{quant}-fp16", quant=quant, backend="cuda", progress=False)
    t5 = encoders.save_t5(encoders.tiny_t5(), work / "t5")
    yield export(t5, work / "t5-int8-fp16", backend="cuda", context=64, progress=False)
    for family in "whisper", "smolvlm":
        checkpoint = encoders.save_sensing(family, work / family)
        yield export(checkpoint, work / f"{family}-int8-fp16", quant="int8", backend="cuda", progress=False)
    target = support.save(heads.deep_model(), work / "deep")
    for kind in "eagle3", "eagle", "medusa", "mlp", "dspark-speculators":
        head = heads.save_head(kind, work / kind)
        yield export(target, work / f"{kind}-int4-fp16", draft=head, backend="cuda", progress=False)
    for kind in "mtp", "assistant":
        target, draft = shipped.save_both(kind, work / kind)
        yield export(target, work / f"{kind}-int4-fp16", draft=draft, backend="cuda", progress=False)


def copies_from_the_host(graph: onnx.GraphProto) -> bool:
    """CUDA's Split reads a table of its sizes from the host, unless they are all equal."""
    small = (each for each in graph.initializer if each.data_type == onnx.TensorProto.INT64 and not each.external_data)
    tables = {each.name: onnx.numpy_helper.to_array(each) for each in small}
    splits = (node for node in graph.node if node.op_type == "Split" and len(node.input) > 1)
    uneven = any(len(set(tables[node.input[1]])) > 1 for node in splits)
    return uneven or any(node.op_type.startswith("Memcpy") for node in graph.node)


def require_a_clear_error(require_libraries: Callable[[Path], None], graph: Path) -> None:
    """Before the empty libraries are loaded. A machine with real ones has nothing to show."""
    from foretree import ForetreeError

    try:
        require_libraries(graph)
    except ForetreeError as error:
        print("without CUDA's libraries:", error)
    else:
        if not ctypes.util.find_library("cuda"):
            sys.exit("missing CUDA libraries went unnoticed")


def main() -> None:
    package, *bundles = map(Path, sys.argv[1:])
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.path.insert(0, str(package))
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        from foretree.runtime.engines.gpu.cuda import open_session, require_libraries, strict_options

        require_a_clear_error(require_libraries, bundles[0] / "portable" / "top.onnx")
        load_empty_libraries(package / "onnxruntime/capi/libonnxruntime_providers_cuda.so", work)
        require_libraries(bundles[0] / "portable" / "top.onnx")
        for bundle in [*bundles, *tiny_bundles(work)]:
            manifest, kinds = json.loads((bundle / "manifest.json").read_text()), Counter[str]()
            for graph in manifest["lowerings"]["portable"]["graphs"].values():
                options = strict_options()
                options.optimized_model_filepath = str(work / "placed.onnx")
                open_session(bundle / graph["file"], options, stream=1)
                placed = onnx.load(work / "placed.onnx", load_external_data=False).graph
                kinds.update(node.op_type for node in placed.node)
                if copies_from_the_host(placed):
                    sys.exit(f"{graph['file']} of {bundle.name} would copy from the host inside its CUDA graph")
            print(f"{bundle.name}: all on CUDA:", ", ".join(sorted(kinds)))
            if kinds["DequantizeLinear"] or bool(kinds["MatMulNBits"]) != (manifest["quant"] != "none"):
                sys.exit("some weights would be dequantized in every pass")


if __name__ == "__main__":
    main()
