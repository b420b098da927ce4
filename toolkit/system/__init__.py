"""The private interfaces of Linux, CPython, numpy and torch, each behind a small function.

Importing a module here touches no private name. `interfaces.py` says how to add one.
"""
