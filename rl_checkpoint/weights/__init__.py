"""Finds out which weights each inference server holds, so that every token is stored with the right version.

The gateway and the engines that talk to a server both use it. Evidence flows in one direction:

1. A `Watcher` polls the servers and takes their fingerprints.
2. A `Tracker` turns that evidence into a version for each server, numbered by `Versions`.
3. A `View` is a snapshot of the tracker for the code that sends requests.
4. Each request holds a `Lease`, which says which of its tokens are known to be of the expected version.

`digest.py` is for models in this process, whose weights can simply be hashed.
"""
