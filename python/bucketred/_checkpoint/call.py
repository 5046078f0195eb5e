"""How a save and a load begin: the ranks check their arguments together."""

from pathlib import Path
from typing import Any

from bucketred._checkpoint import folder, optimizers
from bucketred._checkpoint.history import History
from bucketred._checkpoint.ranks import Ranks
from bucketred._checkpoint.weights import Weights, wrapper_of


class Call:
    """The parts of one save or load. Making one is collective."""

    def __init__(self, name: str, path: Any, model: Any, optimizer: Any, **options: Any) -> None:
        wrapper = wrapper_of(model)
        self.ranks = ranks = Ranks(wrapper, name)
        self.root: Path = ranks.run(lambda: folder.as_path(path))
        self.weights = ranks.run(lambda: Weights(wrapper))
        self.state = ranks.run(lambda: optimizers.state_of(optimizer, self.weights))
        ranks.require_same(lambda: {"The optimizer": str(self.state), **options})
        self.history = History(wrapper._reducer, self.state.optimizer if self.state else None)
        if self.state:
            self.state.collect()
