"""Keeps stock DDP's constructor from destroying the shards of an inner FSDP wrapper.

It broadcasts rank 0's parameters, and so writes rank 0's slice over every other rank's, before
`attach` can be called. Nothing can bring those back. So importing bucketred makes that broadcast
skip parameters whose slices differ between the ranks. For any other model it changes nothing.
"""

import functools
import warnings
import zlib
from collections.abc import Callable, Collection
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from bucketred import _compat
from bucketred._comm.rendezvous import gather_numbers
from bucketred._errors import Error
from bucketred._reducer.inner_shards import InnerShard, find_shards

_spared = WeakIdKeyDictionary()  # The parameters that a broadcast has skipped, with their names.


def sparing_shards(broadcast: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(broadcast)
    def sparing(
        module: nn.Module,
        process_group: dist.ProcessGroup,
        broadcast_bucket_size: int,
        src: int,
        params_and_buffers_to_ignore: Collection[str],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        ignored = params_and_buffers_to_ignore
        distinct = {id(shard.parameter) for shard in _distinct(module, process_group, ignored)}
        if spared := {p: name for name, p in module.named_parameters() if id(p) in distinct}:
            names = list(spared.values())
            ignored = {*ignored, *names}
            _spared.update(spared)
            warnings.warn(
                f"Each rank holds another slice of {names[0]}, which stock DDP cannot reduce. "
                "bucketred has kept it from overwriting the slices with one rank's. Now call "
                "bucketred.attach(ddp), or use bucketred.DDP.",
                stacklevel=3,
            )
        broadcast(module, process_group, broadcast_bucket_size, src, ignored, *args, **kwargs)

    return sparing


def _distinct(
    module: nn.Module, group: dist.ProcessGroup, ignored: Collection[str]
) -> list[InnerShard]:
    """The shards of which the group's ranks hold different slices. Collective if there are any."""
    shards = find_shards(module, _compat.ignored_names(ignored))
    names = {id(p): name for name, p in module.named_parameters()} if shards else {}
    shards = [shard for shard in shards if names.get(id(shard.parameter)) not in ignored]
    places = [zlib.crc32(shard.coordinate.encode()) for shard in shards]
    by_shard = gather_numbers(group, shards[0].parameter.device, places) if shards else []
    return [shard for shard, held in zip(shards, by_shard, strict=True) if len(set(held)) > 1]


def check_can_average(bucket: dist.GradBucket) -> None:
    for parameter in bucket.parameters() if _spared else ():
        if parameter in _spared:
            raise Error(
                f"Each rank holds another slice of {_spared[parameter]}, and a comm hook would "
                "average them. Call bucketred.attach(ddp), or use bucketred.DDP."
            )


def check_intact(module: nn.Module, group: dist.ProcessGroup, ignored: Collection[str]) -> None:
    """Raises on every rank if a stock wrapper was made before the import. Collective."""
    shards = _distinct(module, group, ignored)
    if not shards:
        return
    # Slices of a constant are equal by nature, so those get a number that differs between ranks.
    samples = [shard.local().flatten()[:4096].double().tolist() for shard in shards]
    digests = [hash(tuple(each)) if len(set(each)) > 1 else group.rank() for each in samples]
    by_shard = gather_numbers(group, shards[0].parameter.device, digests)
    for shard, held in zip(shards, by_shard, strict=True):
        if len(set(held)) == 1:
            raise Error(
                f"Stock DDP's constructor has overwritten every rank's slice of {shard.name} with "
                "rank 0's. Import bucketred before you build the wrapper, or use bucketred.DDP."
            )
