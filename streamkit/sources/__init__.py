"""Users' data, as it is, seen as numbered samples.

`detect.py` decides what a source is, and `base.py` and `chunks.py` say what an upload needs of one. Each
family of formats has a folder.
"""
