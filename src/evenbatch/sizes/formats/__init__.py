"""The readers of file formats, one module for each. Private.

Each is a subclass of `Format` (in `sizes/_format.py`), and is listed in `sizes/_registry.py`.
`_lmdb`, `_sqlite` and `_pickles` hold what several readers share.
"""
