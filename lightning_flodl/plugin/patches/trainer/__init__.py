"""Changes Lightning's objects, mostly by subclasses. `subclasses.py` lists which object gets which.

A name here that starts with an underscore is one of Lightning's, and tests/plugin/test_private_names.py checks it.
"""
