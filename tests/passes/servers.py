"""Builds a server's traces: captures of graphs, and batches that replay them. Times are in microseconds."""

import itertools

import kprof_trace as kp
from tests.support import kernel, launch, span, write

BF16, H100 = "c10::BFloat16", {"deviceProperties": [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]}
H100_BYTES_PER_S = 3350e9


def layer(tokens, width=4096):
    """Each operator with its inputs, its kernel and that kernel's time."""
    new = [tokens, 8, 128]
    return [
        ("lib::rms_norm", [[tokens, 4096]], "rms_norm_kernel", 10),
        ("aten::mm", [[tokens, 4096], [4096, width]], "sm90_xmma_gemm_bf16", 50),
        ("_C_cache_ops::reshape_and_cache_flash", [new, new, [9999, 16, 8, 128]], "reshape_and_cache_kernel", 5),
        ("vllm::unified_attention_with_output", [[tokens, 32, 128], new, new], "paged_attention_kernel", 35),
    ]


class Server:
    def __init__(self, at=1000):
        self.events, self.host, self.gpu, self._ids = [], at, at, itertools.count(100)

    def call(self, name, **args):
        self.events.append(launch(self.host + 1, number := next(self._ids), 2, name=name))
        self.events[-1]["args"] |= args
        self.host += 5
        return number

    def operator(self, name, shapes):
        self.events.append(span(name, self.host, 4, **{"Input Dims": shapes, "Input type": [BF16] * len(shapes)}))

    def capture(self, *graphs, label=None, named=False, forks=False):
        began = self.host
        for operators in graphs:
            self.call("cudaStreamBeginCapture")
            if forks:
                self.call("cudaStreamWaitEvent")
            for name, shapes, kernel_name, _ in operators:
                self.operator(name, shapes)
                self.call("cudaLaunchKernel", **{"kernel": kernel_name} if named else {})
            self.call("cudaStreamEndCapture")
        if label:
            self.events.append(span(label, began, self.host - began, "user_annotation"))
        return self

    def run(self, name, time, number, **where):
        self.gpu = max(self.gpu, self.host)
        self.events.append(kernel(name, self.gpu, time, number, **where))
        self.gpu += time

    def replay(self, operators, **args):
        number = self.call("cudaGraphLaunch")
        for _, _, name, time in operators:
            self.run(name, time, number, **args)
        return self

    def batch(self, label, *graphs, eager=(), slower=1, wait=0):
        self.host = max(self.host, self.gpu + wait) if wait else self.host
        began = self.host
        for name, shapes, kernel_name, time in eager:
            self.operator(name, shapes)
            self.run(kernel_name, time * slower, self.call("cudaLaunchKernel"))
        for operators in graphs:
            self.replay([(*rest, time * slower) for *rest, time in operators])
        self.events.append(span(label, began, self.host - began, "user_annotation"))
        return self

    def decode(self, tokens, *graphs, **options):
        return self.batch(f"execute_context_0(0)_generation_{tokens}({tokens})", *graphs, **options)

    def prefill(self, tokens, **options):
        return self.batch(f"execute_context_1({tokens})_generation_0(0)", eager=layer(tokens), **options)

    def save(self, path, **members):
        path.parent.mkdir(exist_ok=True)
        return write(path, self.events, **H100, **members)


def summary(*paths, **options):
    return kp.summarize(paths[0] if len(paths) == 1 else kp.merge(paths), **options).to_dict()
