"""A job's findings as data, text and HTML. It lays them out and words them, and computes none.

`types` declares the dicts that the jobs return, and `layout` fills them. The summaries and `html` render
those dicts, so they work on a stored report too.
"""
