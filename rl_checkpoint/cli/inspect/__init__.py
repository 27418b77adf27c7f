"""The commands that look inside a store: `ls`, `show`, `verify`, `export` and `gc`."""
