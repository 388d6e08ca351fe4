"""What loss will this run reach?"""
