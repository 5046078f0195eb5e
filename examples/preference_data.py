"""Preference pairs made from templates: a complaint, a helpful reply and a dismissive one.

The held-out pairs share no item, fault or reply with the training pairs.
"""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Pair:
    prompt: str
    chosen: str
    rejected: str


@dataclass(frozen=True)
class Templates:
    items: tuple[str, ...]
    faults: tuple[str, ...]
    helpful: tuple[str, ...]
    dismissive: tuple[str, ...]

    def draw(self, count: int, seed: int) -> list[Pair]:
        rng = random.Random(seed)
        return [
            Pair(
                prompt=f"Customer: My {rng.choice(self.items)} {rng.choice(self.faults)}.\nAgent:",
                chosen=f" {rng.choice(self.helpful)}",
                rejected=f" {rng.choice(self.dismissive)}",
            )
            for _ in range(count)
        ]


TRAINING = Templates(
    items=("phone", "lamp", "printer", "watch", "chair", "camera", "oven", "bike"),
    faults=("is broken", "stopped working", "never arrived", "is scratched", "fell apart"),
    helpful=(
        "Sorry, we will replace it today.",
        "Let me fix that for you.",
        "I will gladly send a new one.",
        "We can refund you right away.",
        "Thanks, I will look into it.",
        "Please let us repair it for free.",
        "Our team is happy to help.",
        "My apologies, help is on the way.",
    ),
    dismissive=(
        "That is not my problem at all.",
        "I really do not care.",
        "You probably broke it yourself.",
        "Go away and leave me alone.",
        "Too bad, deal with it.",
        "Stop wasting my time with this.",
        "No, we will not do anything.",
        "So what? Buy another one.",
    ),
)

HELD_OUT = Templates(
    items=("laptop", "radio", "desk", "heater"),
    faults=("is cracked", "came damaged", "keeps failing"),
    helpful=(
        "We will exchange it at once.",
        "Let us sort this out together.",
        "I apologize and will assist you.",
        "Thank you, a refund is coming.",
        "I can arrange a free repair.",
        "Our staff will gladly check it.",
    ),
    dismissive=(
        "Nobody here cares about that.",
        "That is your own fault.",
        "Just get over it already.",
        "Why are you telling me this?",
        "I have better things to do.",
        "Go bother someone else about it.",
    ),
)
