"""What the model tests share: servers that record how each token was really drawn, and their faults."""

import itertools
import math
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from scripted_server import ScriptedServer
from waiting import until

HALF_UPDATED = -1
"""The weights that a failed update leaves."""


class Draw(NamedTuple):
    """How one token was drawn. Two equal draws are the same sample."""

    context: tuple
    noise: tuple
    weights: int
    token: int


class Witness:
    """The draws of all servers of one test. A token's log-prob is minus its draw's number."""

    def __init__(self):
        self.draws = [None]
        self.wanted = {0}
        """The weights that the trainer means the servers to have now: two while it updates them."""
        self.unwanted_draws = set()
        self.limits = {}
        """For a prompt's first id, the length at which its sequences are held."""
        self.longest = {}
        """For a prompt's first id, the longest sequence that was drawn."""

    def draws_of(self, prompt, tokens, logprobs, is_generated=None):
        """The draws of an answer. Each token must have been drawn from the tokens that stand before it."""
        draws = []
        for at, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True)):
            if is_generated is None or is_generated[at]:
                number = round(-logprob)
                draw = self.draws[number]
                assert (draw.context, draw.token) == ((*prompt, *tokens[:at]), token), (
                    f"token {at} is misplaced"
                )
                assert number not in self.unwanted_draws, f"token {at} is of stray weights {draw.weights}"
                draws.append(draw)
        return draws


class WitnessedServer(ScriptedServer):
    """A scripted server that tells a `Witness` of each token, and holds sequences at its limits."""

    def __init__(self, witness, kind):
        super().__init__(kind)
        self._witness = witness

    def _logprob(self, generation, answer, noise, weights):
        if generation.is_probe:
            return super()._logprob(generation, answer, noise, weights)
        witness, context = self._witness, (*generation.ids, *answer[:-1])
        number = len(witness.draws)
        witness.draws.append(Draw(context, noise, weights, answer[-1]))
        witness.longest[context[0]] = max(witness.longest.get(context[0], 0), len(context) + 1)
        if weights not in witness.wanted:
            witness.unwanted_draws.add(number)
        return -float(number)

    def _limit_for(self, generation):
        return self._witness.limits.get(generation.ids[0], math.inf)

    def limits_changed(self):
        self._wake()

    async def _update(self, path, body):
        if not (has_succeeded := await super()._update(path, body)):
            self.weights = HALF_UPDATED
        return has_succeeded


def left_by_a_kill(store):
    """Copies a store as it is at one moment, which is what a kill would leave. Returns the copy's path.

    A store's files appear whole and never change, so two equal listings in a row show one moment.
    """
    store = Path(store)
    names = (store.with_name(f"killed-{number}") for number in itertools.count())
    copy = next(name for name in names if not name.exists())

    def is_copied():
        shutil.rmtree(copy, ignore_errors=True)
        if (listing := list(os.walk(store))) != list(os.walk(store)):
            return False
        try:
            for folder, _, files in listing:
                (target := copy / Path(folder).relative_to(store)).mkdir()
                for name in files:
                    os.link(Path(folder, name), target / name)
        except FileNotFoundError:  # It was renamed or deleted meanwhile.
            return False
        return True

    until(is_copied)
    return str(copy)


def shuffled_faults(faults, times, wanted, seen, random):
    """Yields each fault `times` times, and then on until all that is `wanted` has been `seen`."""
    wanted = [*(fault.__name__ for fault in faults), *wanted]
    for deck in itertools.count():
        missing = [name for name in wanted if not seen[name]]
        if deck >= times and not missing:
            return
        assert deck < times + 30, f"these never happened: {missing}"
        # A deck of only the missing faults is mostly enough. If not, they need the others between them.
        due = [fault for fault in faults if deck != times or fault.__name__ in missing]
        yield from random.sample(due, len(due))
