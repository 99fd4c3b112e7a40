"""PyTorch's side of the work in workloads.js, on a CPU or a card. protocol.js states what it is told."""

import base64
import json
import math
import sys
import time

import numpy as np
import torch
from torch.nn import functional

WEIGHTS_PER_BLOCK = 8


def add(x):
    return lambda: x + x


def add_and_read(x):
    return lambda: (x + x).cpu()


def upload(x):
    source, device = x.cpu(), x.device
    return lambda: source.to(device, copy=True)


def download(x):
    return lambda: (-x).cpu()


def matmul(a, b):
    return lambda: a @ b


def gelu(x):
    return lambda: functional.gelu(x, approximate="tanh")


def softmax(x):
    return lambda: x.softmax(-1)


def conv(x, kernel):
    """The images stay channels-last in memory, which is PyTorch's faster layout. A permutation copies nothing."""
    x = x.permute(0, 3, 1, 2)
    kernel = kernel.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
    return lambda: functional.conv2d(x, kernel, padding=1).permute(0, 2, 3, 1)


def trainer(optimizer, weights, options, loss_of):
    optimizer = optimizer([weight.requires_grad_() for weight in weights], lr=options["learningRate"], fused=True)

    def step():
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        return loss

    return step


def mlp(images, one_hot, *weights, **options):
    w1, b1, w2, b2, w3, b3 = weights
    labels = one_hot.argmax(1)

    def loss_of():
        hidden = torch.addmm(b2, torch.addmm(b1, images, w1).relu_(), w2).relu_()
        return functional.cross_entropy(torch.addmm(b3, hidden, w3), labels)

    return trainer(torch.optim.SGD, weights, options, loss_of)


def gpt(tokens, following, *weights, heads, **options):
    embedding, positions, head, *blocks = weights
    length, width = positions.shape

    def attention(projected):
        query, key, value = (x.view(-1, length, heads, width // heads).transpose(1, 2) for x in projected.chunk(3, 1))
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return mixed.transpose(1, 2).reshape(-1, width)

    def loss_of():
        x = (functional.embedding(tokens, embedding) + positions).view(-1, width)
        for i in range(0, len(blocks), WEIGHTS_PER_BLOCK):
            gain1, bias1, project, mix, gain2, bias2, up, down = blocks[i : i + WEIGHTS_PER_BLOCK]
            x = x + attention(functional.layer_norm(x, [width], gain1, bias1) @ project) @ mix
            x = x + functional.gelu(functional.layer_norm(x, [width], gain2, bias2) @ up, approximate="tanh") @ down
        return functional.cross_entropy(x @ head, following)

    return trainer(torch.optim.Adam, weights, options, loss_of)


WORKS = {
    "addAndRead": add_and_read,
    **{work.__name__: work for work in (add, upload, download, matmul, gelu, softmax, conv, mlp, gpt)},
}


def decode(tensor, device):
    period = torch.from_numpy(np.frombuffer(base64.b64decode(tensor["data"]), np.float32).copy()).to(device)
    size = math.prod(tensor["shape"])
    values = period.repeat(math.ceil(size / len(period)))[:size].view(tensor["shape"])
    return values.long() if tensor.get("integers") else values


def set_up(request, device):
    if "threads" in request:
        torch.set_num_threads(request["threads"])
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = request.get("math") == "tf32"
    torch.backends.cudnn.benchmark = True
    return WORKS[request["work"]](*(decode(tensor, device) for tensor in request["inputs"]), **request["options"])


def main():
    for line in sys.stdin:
        request = json.loads(line)
        if isinstance(request, dict) and request["device"] == "cuda" and not torch.cuda.is_available():
            answer = None
        elif isinstance(request, dict):
            device = request["device"]
            if device == "any":
                device = "cuda" if torch.cuda.is_available() else "cpu"
            step = set_up(request, device)
            for _ in range(request["calls"]):
                result = step()
            kept = result.detach().flatten()[:: request["stride"]].cpu().numpy()
            answer = base64.b64encode(kept.tobytes()).decode()
        else:
            start = time.perf_counter()
            for _ in range(request):
                step()
            if device == "cuda":
                torch.cuda.synchronize()
            answer = (time.perf_counter() - start) * 1000
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
