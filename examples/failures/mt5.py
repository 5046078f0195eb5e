"""Torch's "grad.numel() == bucket_view.numel() INTERNAL ASSERT FAILED", on MT5.

The model is in FairScale's FSDP, and Seq2SeqTrainer puts DDP around that. DDP sizes its buckets for
a rank's slice of the weights, and FSDP then makes the parameter whole for backward.

    torchrun --standalone --nproc-per-node 2 -m bucketred.patch examples/failures/mt5.py --fairscale
    torchrun --standalone --nproc-per-node 2 -m bucketred.patch examples/failures/mt5.py \\
        --deepspeed examples/failures/zero3.json

Without -m bucketred.patch, the first runs on torch's own DDP. The second needs no FairScale.
"""

import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

import shared
import torch
import torch.distributed as dist
import transformers
from shared import Batch
from torch import nn


def build_model() -> nn.Module:
    torch.manual_seed(0)
    config = transformers.MT5Config(
        vocab_size=shared.VOCABULARY,
        d_model=shared.WIDTH,
        d_ff=shared.INNER,
        d_kv=16,
        num_heads=4,
        num_layers=2,
        num_decoder_layers=2,
        dropout_rate=0.0,
        use_cache=False,
    )
    return transformers.MT5ForConditionalGeneration(config)


def samples(count: int = 64) -> list[Batch]:
    """The translation of a caption is its tokens from last to first."""
    subjects = shared.draw_subjects(count, torch.Generator().manual_seed(0))
    captions = map(shared.caption, subjects)
    return [{"input_ids": tokens, "labels": tokens.flip(0)} for tokens in captions]


class _TorchWithoutStreams:
    """FairScale orders its work on CUDA streams, wherever the tensors are."""

    cuda = mock.MagicMock()
    cuda.Stream = cuda.current_stream

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def in_fairscale(model: nn.Module, device: torch.device) -> nn.Module:
    if not dist.is_initialized():
        raise SystemExit("Start this script with torchrun to use --fairscale. See its --help.")
    if device.type == "cpu":
        os.environ["ENABLE_NCCL_BASE_COLLECTIVES"] = "0"  # Gloo refuses the shapes that those use.
    try:
        from fairscale.nn.data_parallel import fully_sharded_data_parallel as fsdp
    except ModuleNotFoundError as error:
        raise SystemExit(f"--fairscale needs FairScale: {error}.") from None
    if device.type == "cpu":
        fsdp.torch = _TorchWithoutStreams()
        torch.Tensor.record_stream = lambda *unused: None  # type: ignore[method-assign, assignment]
    group = dist.group.WORLD
    return fsdp.FullyShardedDataParallel(
        model.to(device), group, process_group_reduce_scatter=group, compute_device=device
    )


def main(argv: Sequence[str] | None = None) -> Any:
    parser = shared.argument_parser(__doc__, steps=20)
    sharding = parser.add_mutually_exclusive_group()
    sharding.add_argument("--fairscale", action="store_true", help="shard with FairScale's FSDP")
    sharding.add_argument("--deepspeed", metavar="CONFIG", help="zero3.json")
    shared.add_batch_size(parser)
    flags = parser.parse_args(argv)
    arguments = shared.training_arguments(
        transformers.Seq2SeqTrainingArguments,
        flags.steps,
        flags.deepspeed,
        # FairScale joins all weights in one parameter, so the Trainer could not spare the norms.
        weight_decay=0,
        per_device_train_batch_size=flags.batch_size,
    )
    model = build_model()
    if flags.fairscale:
        model = in_fairscale(model, arguments.device)
    trainer = transformers.Seq2SeqTrainer(model=model, args=arguments, train_dataset=samples())
    # MT5 does not take the count of tokens. The Trainer would infer from **kwargs that it does.
    trainer.model_accepts_loss_kwargs = False
    shared.run_trainer(trainer)
    return trainer


if __name__ == "__main__":
    main()
    shared.leave()
