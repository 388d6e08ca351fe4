"""Which recipe wins at scale?"""
