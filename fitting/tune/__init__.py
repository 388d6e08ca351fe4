"""Which learning rate and batch size?"""
