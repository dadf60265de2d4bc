"""What providers' requests and replies look like. Nothing here sends anything.

A format is one module with one `WireFormat`, and a line in `formats.py`. What the formats have in
common is in `contents.py`, `reply.py` and `refusals.py`.
"""
