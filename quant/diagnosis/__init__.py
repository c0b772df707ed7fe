"""Find out why a model prints garbage. `examine.py` runs the checks in order.

A check that finds a fault also repairs it in memory if it can. Later checks then see past that
fault, and `repair.py` only has to write the result.
"""
