"""Runs a block's own Python with its kernels put off, and plans fused ones from what it did.

    recorder.py   catches the block's operations, and decides when what waits has to run
    notebook.py   notes each known one, and hands out placeholders
    graph.py      turns that trace into values that no write can change
    planner.py    covers the graph with passes, products and attention, by `rows.py` and `heads.py`
    steps.py      runs them

It knows our layers, but no model and nothing of ComfyUI's.
"""
