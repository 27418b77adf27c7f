"""A file system in memory that forgets what was not synced. It stands in for the module `os`.

A file's data is safe once the file is synced, and a name once its directory is. Of the other changes
to names any subset survives a power cut, and other data may be whole, torn, zero or gone.
"""

import errno
import io
import os
import posixpath
from types import SimpleNamespace
from typing import NamedTuple


class File(NamedTuple):
    data: bytes = b""
    synced: bytes = b""


class Directory(NamedTuple):
    entries: dict
    synced: dict
    unsynced: tuple = ()
    """Each is one atomic change: names to their new inodes, or to None."""


def applied(entries, changes):
    for change in changes:
        entries = entries | change
    return {name: inode for name, inode in entries.items() if inode is not None}


def failure(code, path):
    return OSError(code, os.strerror(code), path)


class Disk:
    """Nodes are never changed in place, so a copy is cheap. It serves one call at a time."""

    def __init__(self, nodes=None):
        self.nodes = list(nodes or [Directory({}, {})])
        self.descriptors = {}
        self.path = SimpleNamespace(realpath=posixpath.normpath, dirname=posixpath.dirname, isdir=self._isdir)

    def after_kill(self):
        """The page cache outlives a process."""
        return Disk(self.nodes)

    def after_power_cut(self, survives, tear):
        """`survives(n)` decides on the nth unsynced change to names, and `tear(file)` on unsynced data."""
        nodes, numbers = [], iter(range(self.unsynced_changes()))
        for node in self.nodes:
            if isinstance(node, File):
                data = node.data if node.data == node.synced else tear(node)
                nodes.append(File(data, data))
            else:
                entries = applied(node.synced, [one for one in node.unsynced if survives(next(numbers))])
                nodes.append(Directory(entries, entries))
        return Disk(nodes)

    def unsynced_changes(self):
        return sum(len(node.unsynced) for node in self.nodes if isinstance(node, Directory))

    def tree(self, inode=0, path=""):
        """Every path, with a file's bytes or None."""
        node = self.nodes[inode]
        if isinstance(node, File):
            return {path: node.data}
        found = {path: None}
        for name, child in node.entries.items():
            found |= self.tree(child, f"{path}/{name}")
        return found

    def _find(self, path):
        inode = 0
        for name in filter(None, path.split("/")):
            inode = self.nodes[inode].entries.get(name)
            if inode is None:
                raise failure(errno.ENOENT, path)
        return inode

    def _isdir(self, path):
        return self.access(path, os.F_OK) and isinstance(self.stat(path), Directory)

    def _change(self, inodes):
        (parent,) = {self._find(posixpath.dirname(path)) for path in inodes}
        change, node = {posixpath.basename(path): inode for path, inode in inodes.items()}, self.nodes[parent]
        self.nodes[parent] = Directory(applied(node.entries, [change]), node.synced, (*node.unsynced, change))

    def _name(self, path, inode):
        if self.access(path, os.F_OK):
            raise failure(errno.EEXIST, path)
        self._change({path: inode})

    def _create(self, path, node):
        self.nodes.append(node)
        self._name(path, len(self.nodes) - 1)

    def access(self, path, mode):
        try:
            self._find(path)
        except FileNotFoundError:
            return False
        return True

    def stat(self, path):
        return self.nodes[self._find(path)]

    def listdir(self, path):
        return list(self.stat(path).entries)

    def read(self, path, mode, buffering=-1):
        """Stands in for the builtin `open`."""
        assert mode == "rb"
        data = self.stat(path).data
        return _Reader(data)

    def mkdir(self, path):
        self._create(path, Directory({}, {}))

    def open(self, path, flags, mode=0o777):
        if flags & os.O_CREAT:
            assert flags & os.O_EXCL, "the model has no overwriting"
            self._create(path, File())
        descriptor = object()
        self.descriptors[descriptor] = self._find(path)
        return descriptor

    def writev(self, descriptor, parts):
        inode, data = self.descriptors[descriptor], b"".join(parts)
        self.nodes[inode] = self.nodes[inode]._replace(data=self.nodes[inode].data + data)
        return len(data)

    def fsync(self, descriptor):
        inode = self.descriptors[descriptor]
        node = self.nodes[inode]
        self.nodes[inode] = type(node)(node[0], node[0])

    def close(self, descriptor):
        del self.descriptors[descriptor]

    def link(self, source, target):
        self._name(target, self._find(source))

    def rename(self, source, target):
        self._change({source: None, target: self._find(source)})

    def unlink(self, path):
        self._find(path)
        self._change({path: None})


class _Reader(io.BytesIO):
    readall = io.BytesIO.read


def power_cuts(disk, random, subsets):
    """What may be left: nothing unsynced, all names, each change alone or alone lost, and some subsets."""

    def tear(file):
        end = random.randrange(len(file.synced), len(file.data))
        return random.choice([file.synced, file.data[:end], file.data[:end].ljust(len(file.data), b"\0")])

    def maybe_tear(file):
        return random.choice([file.data, tear(file)])

    yield disk.after_power_cut(lambda _: False, tear)
    yield disk.after_power_cut(lambda _: True, tear)
    for number in range(disk.unsynced_changes()):
        yield disk.after_power_cut(number.__eq__, tear)
        yield disk.after_power_cut(number.__ne__, tear)
    for _ in range(subsets):
        yield disk.after_power_cut(lambda _: random.random() < 0.5, maybe_tear)
