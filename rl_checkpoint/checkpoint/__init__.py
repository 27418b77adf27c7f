"""Checkpoints: the unfinished generations of all captures and the trainer's state, committed as one.

Start with `checkpointer.py`, which has the public class. Each of its operations has a file: `save.py`,
`restore.py`, `recover.py` and `catch_up.py`. They share the state in `run.py`.

These terms are used throughout the package:

- A *call* is one generation. A *capture* holds the calls of one engine, and writes them to a *sink* in
  batches. The *driver* is the process that has the `Checkpointer`.
- A call is stored as a *chain* of records, each with the tokens that were new since the record before.
- A *cut* makes a capture write all its unsaved tokens now. *Streaming* does so in the background. Either is
  one *pass* over the capture's calls, and one *round* of its save loop.
- A `ReceiptTable` lists calls and the batches that hold their chains, but no tokens. A capture's answer to a
  cut is such a table, and is called its *receipt*.
- A *manifest* is the file that commits a checkpoint. A *sweep* deletes the files that no checkpoint needs.
- A *source* is one opening of a capture, and an *epoch* is one opening of a store for writing. An epoch
  *fences* earlier writers: their next commit fails.
"""
