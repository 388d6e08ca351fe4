"""Which size and how much data, for this budget or this loss?"""
