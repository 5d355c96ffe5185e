#!/usr/bin/env python3
"""The PyTorch baseline: one training step written the way a careful PyTorch user would.

bf16 compute over fp32 master weights, fp32 gradient accumulation, gradient clipping, fused AdamW,
cuDNN attention, grouped GEMM for experts, and torch.compile on every block and on the loss.
A model whose state does not fit the GPU has its master weights and AdamW on the host.

    torch_baseline.py gpt2-124m llama-1b deepseek-moe-2b [--eager]
    torch_baseline.py cpu-llama cpu-moe --eager --device cpu --precision fp32

Prints one JSON line per workload. `tflops` counts 6 FLOPs per active matmul weight and token, plus
causal attention (half of the full score matrix).
"""

import argparse
import json
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class Workload:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    sequence: int
    micro_batch: int
    accumulation: int
    # LayerNorm, GELU, biases, learned positions; otherwise RMSNorm, SwiGLU, RoPE
    gpt2: bool = False
    tied: bool = True
    experts: int = 0  # layer 0 stays dense, as in DeepSeek-MoE
    top_k: int = 0
    shared_experts: int = 0
    expert_ffn: int = 0
    qkv_bias: bool = False
    offloads: bool = False  # the master weights and moments do not fit the GPU


WORKLOADS = {
    "gpt2-124m": Workload(12, 768, 12, 12, 3072, 50304, 1024, 64, 4, gpt2=True),
    "gpt2-short-step": Workload(12, 768, 12, 12, 3072, 50304, 1024, 1, 1, gpt2=True),
    "llama-1b": Workload(16, 2048, 32, 8, 8192, 128256, 2048, 8, 4),
    "llama-1b-16k": Workload(16, 2048, 32, 8, 8192, 128256, 16384, 1, 4),
    "llama-2b": Workload(26, 2560, 20, 4, 6912, 32000, 4096, 2, 8, tied=False),
    "deepseek-moe-2b": Workload(4, 2048, 16, 16, 10944, 102400, 4096, 4, 4, tied=False,
                                experts=64, top_k=6, shared_experts=2, expert_ffn=1408),
    "llama-8b-cut": Workload(8, 4096, 32, 8, 14336, 128256, 8192, 1, 4, tied=False),
    "fine-moe": Workload(4, 2048, 16, 4, 6144, 32000, 4096, 2, 8, tied=False,
                         experts=128, top_k=8, shared_experts=1, expert_ffn=768),
    "qwen2.5-7b": Workload(28, 3584, 28, 4, 18944, 152064, 1024, 2, 256, tied=False,
                           qkv_bias=True, offloads=True),
    "cpu-llama": Workload(4, 256, 8, 4, 768, 4096, 256, 4, 2),
    "cpu-moe": Workload(4, 256, 8, 8, 768, 4096, 256, 4, 2, tied=False,
                        experts=8, top_k=2, shared_experts=1, expert_ffn=256),
}  # fmt: skip


def make_norm(w: Workload) -> nn.Module:
    return nn.LayerNorm(w.hidden) if w.gpt2 else nn.RMSNorm(w.hidden, eps=1e-5)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.float().chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(x.dtype)


class Mlp(nn.Module):
    def __init__(self, w: Workload, width: int) -> None:
        super().__init__()
        self.gelu = w.gpt2
        self.up = nn.Linear(w.hidden, width if w.gpt2 else 2 * width, bias=w.gpt2)
        self.down = nn.Linear(width, w.hidden, bias=w.gpt2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        return self.down(F.gelu(x, approximate="tanh") if self.gelu else swiglu(x))


class Moe(nn.Module):
    """Dropless top-k routing; tokens are sorted by expert on the device."""

    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.w = w
        self.router = nn.Linear(w.hidden, w.experts, bias=False)
        self.up = nn.Parameter(torch.empty(w.experts, 2 * w.expert_ffn, w.hidden))
        self.down = nn.Parameter(torch.empty(w.experts, w.hidden, w.expert_ffn))
        self.shared = Mlp(w, w.shared_experts * w.expert_ffn)

    def run_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        if not rows.is_cuda:
            parts = zip(
                rows.split(counts.tolist()), self.up.unbind(), self.down.unbind(), strict=False
            )
            return torch.cat([F.linear(swiglu(F.linear(x, up)), down) for x, up, down in parts])
        ends = counts.cumsum(0).int()
        inner = swiglu(torch._grouped_mm(rows.bfloat16(), self.up.bfloat16().mT, offs=ends))
        return torch._grouped_mm(inner, self.down.bfloat16().mT, offs=ends)

    def forward(self, x: Tensor) -> Tensor:
        w, tokens = self.w, x.flatten(0, 1)
        weights, chosen = self.router(tokens).float().softmax(-1).topk(w.top_k)
        chosen = chosen.flatten()
        order = chosen.argsort(stable=True)
        counts = chosen.new_zeros(w.experts).scatter_add_(0, chosen, torch.ones_like(chosen))
        inverse = torch.empty_like(order).scatter_(
            0, order, torch.arange(len(order), device=x.device)
        )
        rows = Permute.apply(tokens.repeat_interleave(w.top_k, 0), order, inverse)
        routed = Permute.apply(self.run_experts(rows, counts), inverse, order)
        mixed = (routed.view(-1, w.top_k, w.hidden) * weights.unsqueeze(-1)).sum(1)
        return mixed.to(x.dtype).view_as(x) + self.shared(x)


class Permute(torch.autograd.Function):
    """A row permutation whose backward pass is a gather too, so that it needs no atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x[order]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.saved_tensors[0]], None, None


class Block(nn.Module):
    def __init__(self, w: Workload, layer: int) -> None:
        super().__init__()
        self.w, self.head = w, w.hidden // w.heads
        self.attention_norm, self.mlp_norm = make_norm(w), make_norm(w)
        qkv_width = (w.heads + 2 * w.kv_heads) * self.head
        self.qkv = nn.Linear(w.hidden, qkv_width, bias=w.gpt2 or w.qkv_bias)
        self.out = nn.Linear(w.hidden, w.hidden, bias=w.gpt2)
        self.mlp = Moe(w) if w.experts and layer > 0 else Mlp(w, w.ffn)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        w = self.w
        qkv = self.qkv(self.attention_norm(x).to(x.dtype)).unflatten(-1, (-1, self.head))
        q, k, v = qkv.transpose(1, 2).split((w.heads, w.kv_heads, w.kv_heads), 1)
        if not w.gpt2:
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        y = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=w.heads != w.kv_heads
        )
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x).to(x.dtype))


class Head(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        self.norm, self.logits = make_norm(w), nn.Linear(w.hidden, w.vocab, bias=False)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.logits(self.norm(x)).flatten(0, 1).float(), labels.flatten())


class Model(nn.Module):
    def __init__(self, w: Workload, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.embedding = nn.Embedding(w.vocab, w.hidden)
        self.positions = nn.Parameter(torch.empty(w.sequence, w.hidden)) if w.gpt2 else None
        self.blocks = nn.ModuleList(Block(w, layer) for layer in range(w.layers))
        self.head = Head(w)
        if w.tied:
            self.head.logits.weight = self.embedding.weight
        half = w.hidden // w.heads // 2
        angles = torch.outer(torch.arange(w.sequence), 10000.0 ** (-torch.arange(half) / half))
        self.cos, self.sin = angles.cos(), angles.sin()
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        if self.positions is not None:
            x = x + self.positions
        x = x.to(self.dtype)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(x, tokens[:, 1:].contiguous())


class DeviceAdamW:
    def __init__(self, model: Model) -> None:
        self.parameters = list(model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, lr=1e-5, fused=True)

    def step(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


class HostAdamW:
    """Leaves only rounded weights and fp32 gradient sums on the device."""

    def __init__(self, model: Model) -> None:
        self.masters = {p: p.detach().to("cpu", copy=True) for p in model.parameters()}
        self.optimizer = torch.optim.AdamW(self.masters.values(), lr=1e-5, fused=True)
        for parameter in self.masters:
            parameter.data = parameter.data.to(model.dtype)
            parameter.register_post_accumulate_grad_hook(self.accumulate)
        self.sums = {p: torch.zeros_like(p, dtype=torch.float32) for p in self.masters}
        largest = max(p.numel() for p in self.masters)
        self.staging = torch.empty(largest, pin_memory=model.cos.is_cuda)

    def accumulate(self, parameter: Tensor) -> None:
        assert parameter.grad is not None
        self.sums[parameter] += parameter.grad
        parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        norm = nn.utils.get_total_norm(self.sums.values())
        scale = (1.0 / (norm + 1e-6)).clamp(max=1.0)
        # One gradient at a time, because the host has no room for them all beside the moments.
        for parameter, master in self.masters.items():
            staged = self.staging[: master.numel()].view_as(master)
            master.grad = staged.copy_(self.sums[parameter].mul_(scale))
            self.optimizer.step()
            master.grad = None
            parameter.copy_(master)
            self.sums[parameter].zero_()


def flops_per_token(w: Workload) -> int:
    attention = w.hidden * (2 * w.hidden + 2 * w.kv_heads * (w.hidden // w.heads))
    dense = (2 if w.gpt2 else 3) * w.hidden * w.ffn
    sparse = w.hidden * (3 * w.expert_ffn * (w.top_k + w.shared_experts) + w.experts)
    mlps = dense + (w.layers - 1) * (sparse if w.experts else dense)
    return (
        6 * (w.layers * attention + mlps + w.hidden * w.vocab)
        + 6 * w.layers * w.sequence * w.hidden
    )


def measure(name: str, args: argparse.Namespace) -> dict[str, object]:
    w, on_gpu = WORKLOADS[name], args.device == "cuda"
    dtype = torch.bfloat16 if args.precision == "bf16" else torch.float32
    torch.manual_seed(0)
    torch.compiler.reset()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with torch.device(args.device):
        model = Model(w, dtype)
    if not args.eager:
        for module in (*model.blocks, model.head):
            module.compile(dynamic=False)
    optimizer = HostAdamW(model) if w.offloads else DeviceAdamW(model)
    backends = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    seconds = []
    for _ in range(args.warmup + args.steps):
        start = time.perf_counter()
        for _ in range(w.accumulation):
            tokens = torch.randint(w.vocab, (w.micro_batch, w.sequence + 1), device=args.device)
            with sdpa_kernel(backends, set_priority=True):
                with torch.autocast(args.device, torch.bfloat16, enabled=dtype == torch.bfloat16):
                    loss = model(tokens)
                (loss / w.accumulation).backward()
        optimizer.step()
        last_loss = loss.item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    rate = w.accumulation * w.micro_batch * w.sequence / statistics.median(seconds[args.warmup :])
    return {
        "workload": name,
        "mode": "eager" if args.eager else "compiled",
        "device": torch.cuda.get_device_name()
        if on_gpu
        else f"cpu, {torch.get_num_threads()} threads",
        "torch": torch.__version__,
        "parameters": sum(p.numel() for p in model.parameters()),
        "tokens_per_s": round(rate),
        "tflops": round(rate * flops_per_token(w) / 1e12, 3),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1) if on_gpu else None,
        "first_step_s": round(seconds[0], 1),
        "loss": round(last_loss, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--eager", action="store_true", help="skip torch.compile")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--precision", default="bf16", choices=("bf16", "fp32"))
    parser.add_argument("--warmup", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8)
    args = parser.parse_args()
    for name in args.workloads:
        print(json.dumps(measure(name, args)), flush=True)


if __name__ == "__main__":
    main()
