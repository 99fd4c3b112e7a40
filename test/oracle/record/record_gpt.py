"""Writes gpt-losses.json: the losses of examples/gpt/model.js, written in PyTorch, over 20 steps of AdamW.

Usage: python record_gpt.py > ../gpt-losses.json
"""

import json
import math

import torch
from torch.nn import functional as F

CONFIG = {"vocabulary": 23, "context": 12, "width": 24, "heads": 4, "layers": 2, "dropout": 0}
BATCH, STEPS = 7, 20
variables = []


def create(role, *shape):
    """The test makes the same values, in the same order."""
    waves = torch.sin((torch.arange(math.prod(shape), dtype=torch.float64) + len(variables)) ** 2 * 0.7)
    variables.append((waves * 0.2 + (role == "scale")).float().reshape(shape).requires_grad_())
    return variables[-1]


width, heads, context = CONFIG["width"], CONFIG["heads"], CONFIG["context"]


def norm():
    scale, bias = create("scale", width), create("bias", width)
    return lambda x: F.layer_norm(x, [width], scale, bias)


def block():
    norm1 = norm()
    query, key, value, mix = (create("matrix", width, width) for _ in range(4))
    norm2 = norm()
    up, down = create("matrix", width, 4 * width), create("matrix", 4 * width, width)

    def run(x):
        q, k, v = ((norm1(x) @ w).reshape(BATCH, context, heads, -1).transpose(1, 2) for w in (query, key, value))
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(x.shape) @ mix
        return x + F.gelu(norm2(x) @ up) @ down

    return run


table, positions = create("table", CONFIG["vocabulary"], width), create("table", context, width)
layers = [block() for _ in range(CONFIG["layers"])] + [norm()]
optimizer = torch.optim.AdamW(variables, lr=0.01, weight_decay=0.1)
losses = []
for step in range(STEPS):
    rows = torch.arange(BATCH)[:, None]
    text = (step + rows * 5 + torch.arange(context + 1) * (1 + rows % 2)) % CONFIG["vocabulary"]
    x = table[text[:, :-1]] + positions
    for layer in layers:
        x = layer(x)
    loss = F.cross_entropy((x @ table.T).flatten(0, 1), text[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(variables, 1)
    optimizer.step()
    losses.append(loss.item())
print(json.dumps({"torch": torch.__version__, "config": CONFIG, "batch": BATCH, "losses": losses}))
