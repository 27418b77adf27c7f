"""The commands that look inside a store: `ls`, `show`, `history`, `verify`, `export` and `gc`."""
