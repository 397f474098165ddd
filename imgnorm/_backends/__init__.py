"""The back ends, which do all the work on pixels.

They trust their input, which the engine has checked, and they know nothing of the estimators.
"""
