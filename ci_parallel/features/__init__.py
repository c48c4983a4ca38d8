"""What only some plans use, in one folder each. `run/features.py` hands them to the layers."""
