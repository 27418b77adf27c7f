"""The checked prompts of a file of any length."""

import pickle
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from rl_checkpoint.cli.generate.prompts.formats import rows_of
from rl_checkpoint.cli.generate.prompts.prompt import Prompt
from rl_checkpoint.cli.generate.prompts.rows import Choices, RowReader
from rl_checkpoint.cli.generate.scratch import ScratchTable
from rl_checkpoint.errors import InvalidValueError


class PromptFile:
    """The prompts of a file, in order. The constructor reads them, and raises at the first bad row.

    The file is read once, into a table on disk. So memory does not grow with the file, the file may be a
    pipe, and an edit during a run cannot change prompts that were already checked.
    """

    def __init__(
        self, path: Path, choices: Choices, encoding: str | None, warn: Callable[[str], None]
    ) -> None:
        self._table = ScratchTable()
        self.has_text = False
        """Whether any prompt needs a tokenizer."""
        reader, digest = RowReader(choices), xxhash.xxh3_64()
        for where, row in rows_of(path, encoding, choices, warn):
            try:
                prompt = reader.prompt(row, where, len(self))
                self._add(prompt)
            except InvalidValueError as error:
                raise InvalidValueError(f"{where}: {error}") from None
            except RecursionError:
                raise InvalidValueError(f"{where}: nested too deeply") from None
            digest.update(prompt.digest().encode())
        if not len(self):
            raise InvalidValueError(f"{path} holds no prompts")
        self.digest = digest.hexdigest()
        for warning in reader.warnings(path):
            warn(warning)

    def _add(self, prompt: Prompt) -> None:
        self.has_text |= not isinstance(prompt.content, array) or bool(prompt.sampling.get("stop"))
        if not self._table.add(str(prompt.id), pickle.dumps(prompt)) and (
            earlier := self.get(str(prompt.id))
        ):
            hint = " (a prompt without an id gets its index)" if isinstance(earlier.id, int) else ""
            raise InvalidValueError(f"id {prompt.id!r} is already used at {earlier.where}{hint}")

    def get(self, prompt_id: str) -> Prompt | None:
        stored = self._table.get(prompt_id)
        return None if stored is None else pickle.loads(stored)

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[Prompt]:
        return map(pickle.loads, self._table.values())
