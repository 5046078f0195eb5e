"""A small vision-language model with routed experts. It knows nothing about ranks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

MAX_IMAGES = 4

# Tokens 0 to 9 are the digits.
END = 10
START = 11


class RoutedExperts(nn.Module):
    """Sends each token to one expert. An expert that gets no token is not called."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(experts)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, 1)
        gate, choice = self.router(tokens).softmax(-1).max(-1)
        output = torch.zeros_like(tokens)
        for expert in choice.unique().tolist():
            routed = choice == expert
            output[routed] = self.experts[expert](tokens[routed])
        # The choice has no gradient; the router learns through the gate.
        return (output * gate[:, None]).view_as(hidden)


class DecoderBlock(nn.Module):
    """Causal self-attention, then routed experts."""

    def __init__(self, width: int, heads: int, experts: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_output = nn.Linear(width, width)
        self.experts_norm = nn.LayerNorm(width)
        self.experts = RoutedExperts(width, experts)

    def forward(self, hidden: Tensor) -> Tensor:
        projected = self.query_key_value(self.attention_norm(hidden))
        query, key, value = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_output(attended.transpose(1, 2).flatten(2))
        return hidden + self.experts(self.experts_norm(hidden))


class DigitReader(nn.Module):
    """Decodes the sequence `image ... image START digit ... digit END`, one embedding an image."""

    def __init__(self, width: int = 64, blocks: int = 2, heads: int = 4, experts: int = 8) -> None:
        super().__init__()
        # Outside the checkpoint: a reentrant one trains nothing unless an input requires grad.
        self.stem = nn.Conv2d(1, 16, kernel_size=3, padding=1)
        self.tower = nn.Sequential(
            nn.GELU(),
            nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
            nn.LayerNorm(width),
        )
        self.token_embedding = nn.Embedding(START + 1, width)
        # An image shares its position with the token that has to name it.
        self.position_embedding = nn.Parameter(torch.randn(MAX_IMAGES + 1, width))
        self.blocks = nn.Sequential(*(DecoderBlock(width, heads, experts) for _ in range(blocks)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, END + 1))

    def forward(self, images: Tensor, digits: Tensor) -> Tensor:
        """Next-token logits after START and after each of `digits`.

        `images` is [batch, count, 8, 8] and `digits` is [batch, length]; either size may be 0.
        """
        sequence = [
            (self.embed_image(image) + self.position_embedding[position])[:, None]
            for position, image in enumerate(images.unbind(1))
        ]
        tokens = F.pad(digits, (1, 0), value=START)
        length = tokens.shape[1]
        sequence.append(self.token_embedding(tokens) + self.position_embedding[:length])
        return self.head(self.blocks(torch.cat(sequence, dim=1))[:, -length:])

    def embed_image(self, image: Tensor) -> Tensor:
        features = self.stem(image[:, None])
        if not torch.is_grad_enabled():
            return self.tower(features)
        # Each call gets a nested backward of its own, so the tower's gradients arrive once a call.
        return checkpoint(self.tower, features, use_reentrant=True)

    @torch.no_grad()
    def read_out(self, images: Tensor) -> list[list[int]]:
        """Decode greedily, and return each sample's digits up to its first END."""
        tokens = torch.empty(len(images), 0, dtype=torch.long, device=images.device)
        for _ in range(MAX_IMAGES + 1):
            tokens = torch.cat([tokens, self(images, tokens)[:, -1:].argmax(-1)], dim=1)
        return [row[: row.index(END)] if END in row else row for row in tokens.tolist()]
