"""Gemini's "ZERO DDP error: the synchronization of gradients doesn't exit properly", on Mixtral.

A short batch leaves some experts without a token, and those differ between ranks. ColossalAI's
Gemini needs a gradient for every parameter on every rank. This is stage 3, in fp16, with clipping
and a dynamic loss scale that starts too high.

    torchrun --standalone --nproc-per-node 2 -m bucketred.patch examples/failures/mixtral.py

Try --stacked too. Without -m bucketred.patch, DeepSpeed itself runs, or ColossalAI with --gemini.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import shared
import torch
import torch.distributed as dist
import transformers
from shared import INNER, WIDTH, Batch
from torch import nn

CONFIG = shared.FOLDER / "mixtral.json"
EXPERTS = 8


class Expert(nn.Module):
    def __init__(self, gate_and_up: torch.Tensor, down: torch.Tensor) -> None:
        super().__init__()
        self.w1, self.w3 = nn.Linear(WIDTH, INNER, bias=False), nn.Linear(WIDTH, INNER, bias=False)
        self.w2 = nn.Linear(INNER, WIDTH, bias=False)
        gate, up = gate_and_up.chunk(2)
        self.load_state_dict({"w1.weight": gate, "w3.weight": up, "w2.weight": down})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.w2(nn.functional.silu(self.w1(x)) * self.w3(x))


class ExpertList(nn.ModuleList):
    """One module an expert, as in transformers 4. One that has no token is not called."""

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        y = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows, places = torch.where(chosen == number)
            y.index_add_(0, rows, (self[number](x[rows]) * shares[rows, places, None]).to(y.dtype))
        return y


def build_model(stacked: bool) -> nn.Module:
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**shared.DECODER_SIZES, num_local_experts=EXPERTS)
    model = transformers.MixtralForCausalLM(config)
    comes_stacked = hasattr(model.model.layers[0], "mlp")
    if stacked and not comes_stacked:
        raise SystemExit("--stacked needs transformers 5.")
    if comes_stacked and not stacked:
        for layer in model.model.layers:
            experts = layer.mlp.experts
            layer.mlp.experts = ExpertList(map(Expert, experts.gate_up_proj, experts.down_proj))
    return model


def batches(rank: int, count: int) -> Iterator[Batch]:
    """One caption each, whose six tokens choose two experts of eight."""
    for subject in shared.draw_subjects(count, torch.Generator().manual_seed(rank)):
        yield {"tokens": shared.caption(subject)[None]}


def loss_of(model: nn.Module, batch: Batch) -> torch.Tensor:
    return model(input_ids=batch["tokens"], labels=batch["tokens"]).loss


def train(
    initialize: Callable[..., Any], steps: int, stacked: bool
) -> tuple[Any, list[shared.Step]]:
    model = build_model(stacked)
    engine, *_ = initialize(model=model, model_parameters=model.parameters(), config=str(CONFIG))
    return engine, shared.run_engine(engine, batches(dist.get_rank(), steps), loss_of)


def train_on_gemini(device: torch.device, steps: int, stacked: bool) -> None:
    """With the settings of CONFIG."""
    try:
        from colossalai.booster import Booster
        from colossalai.booster.plugin import GeminiPlugin
        from colossalai.nn.optimizer import HybridAdam
    except ImportError as error:
        raise SystemExit(f"--gemini needs ColossalAI: {error}.") from None
    if device.type != "cuda":
        raise SystemExit("--gemini needs a GPU for each rank.")
    config = json.loads(CONFIG.read_text())
    plugin = GeminiPlugin(
        precision="fp16",
        initial_scale=2 ** config["fp16"]["initial_scale_power"],
        max_norm=config["gradient_clipping"],
    )
    booster, model = Booster(plugin=plugin), build_model(stacked)
    adam = {key: config["optimizer"]["params"][key] for key in ("lr", "eps", "weight_decay")}
    model, optimizer, *_ = booster.boost(model, HybridAdam(model.parameters(), **adam))
    losses = []
    for batch in batches(dist.get_rank(), steps):
        loss = loss_of(model, {"tokens": batch["tokens"].to(device)})
        booster.backward(loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    shared.report(model, losses)


def main(argv: Sequence[str] | None = None) -> None:
    parser = shared.argument_parser(__doc__, steps=20)
    parser.add_argument(
        "--stacked", action="store_true", help="keep a layer's experts in two tensors"
    )
    parser.add_argument("--gemini", action="store_true", help="run ColossalAI's Gemini")
    flags = parser.parse_args(argv)
    with shared.process_group() as device:
        if flags.gemini:
            train_on_gemini(device, flags.steps, flags.stacked)
        else:
            train(shared.import_deepspeed().initialize, flags.steps, flags.stacked)


if __name__ == "__main__":
    main()
