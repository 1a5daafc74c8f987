"""The code that runs in the domain. The host relies on none of it for its own safety.

Each import here lengthens every start, so these modules use few, and none for annotations.
"""
