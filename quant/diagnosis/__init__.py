"""Why a model prints garbage. `examination.py` runs the checks in order.

Each check that finds a fault also mends it in memory where it can, so that later checks see past
it, and a repair is only a matter of writing the result out.
"""
