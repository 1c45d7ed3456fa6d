"""The asv suite, and in ``benchmarks.peers`` the comparisons with other libraries.

asv imports every module that it finds here, in an environment with no framework. ``peers`` has no
``__init__.py``, so that asv does not find it.
"""
