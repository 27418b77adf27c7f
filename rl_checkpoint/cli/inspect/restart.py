"""What a restart would get from a checkpoint, beyond what its save holds."""

from dataclasses import replace

from rl_checkpoint.checkpoint.load import Loaded, Wanted, load
from rl_checkpoint.format.manifest import Manifest
from rl_checkpoint.format.receipt import SAVED, Table
from rl_checkpoint.read import chains
from rl_checkpoint.read.damage import Damage
from rl_checkpoint.sinks.base import abilities_of
from rl_checkpoint.store.reader import Reader


def _load(reader: Reader, manifest: Manifest) -> Loaded | None:
    if not manifest.forward.rolls or (manifest.external and reader.outside is None):
        return None
    return load(reader, manifest, Wanted(manifest.step))


def as_restored(reader: Reader, manifest: Manifest) -> Manifest:
    """The checkpoint with every call that rolls forward, or that the same job would catch up with."""
    if (loaded := _load(reader, manifest)) is None:
        return manifest
    if loaded.damage:  # A job that has saved again may have swept what we searched.
        reader.check_still_kept(manifest.number)
    saved, calls = manifest.table, loaded.all_calls
    rows = [
        row
        for row, call_id in enumerate(calls.call_ids)
        if call_id not in saved.rows or calls.last_key(row) != saved.last_key(saved.rows[call_id])
    ]
    newer = calls.take(rows)
    newer.reasons[:] = SAVED
    return replace(manifest, table=saved.overlaid(newer))


def damage_after(reader: Reader, manifest: Manifest) -> list[Damage]:
    """What is wrong with the batches that follow the newest checkpoint, and with those of its lost steps."""
    if (loaded := _load(reader, manifest)) is None or loaded.hindrance:
        return []
    fetcher = reader.sink_of(manifest)
    lost = Table.join([entry.calls for entry in manifest.forward.steps.entries])
    batches = fetcher.map(lambda wanted: fetcher.batch(*wanted), zip(lost.keys, lost.digests, strict=True))
    found = [batch for batch in batches if isinstance(batch, Damage)]
    found += [batch for key in loaded.damage if isinstance(batch := chains.load(fetcher, key), Damage)]
    return [damage._replace(name=f"{abilities_of(fetcher.sink).location}/{damage.name}") for damage in found]
